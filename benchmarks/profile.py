"""Where a recipe's step spends its time on a CPU, op by op.

python -m benchmarks.profile char_rnn lstm
python -m benchmarks.profile seq2seq build/benchmarks/pairs.npz
"""

import collections
import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import ours
from common.base.backend import tf


def seconds_by_op(trace: Path) -> collections.Counter[str]:
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    seconds: collections.Counter[str] = collections.Counter()
    for plane in XSpace.FromString(trace.read_bytes()).planes:
        for event in (event for line in plane.lines for event in line.events):
            stats = {plane.stat_metadata[stat.metadata_id].name for stat in event.stats}
            name = plane.event_metadata[event.metadata_id].name
            if "hlo_op" in stats and not name.startswith(("while", "call")):  # They hold others.
                seconds[re.sub(r"[._]\d+", "", name)] += event.duration_ps / 1e12
    return seconds


if __name__ == "__main__":
    work = getattr(ours, sys.argv[1])(*sys.argv[2:])
    work()
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            started = time.perf_counter()
            work()
            wall = time.perf_counter() - started
        seconds = seconds_by_op(next(Path(folder).rglob("*.xplane.pb")))
    print(f"Shares of {wall:.2f} s. Ops can overlap. ynn_fusion is a matrix product.")
    for name, spent in seconds.most_common(8):
        print(f"{spent / wall:6.1%}  {name}")
    matmuls = seconds["ynn_fusion"] + seconds["MatMul"]
    print(f"{(seconds.total() - matmuls) / wall:6.1%}  all ops but the matmuls")
