"""The worker's TensorFlow process, which serves one client and is then replaced.

It prints one line of JSON once it listens, and ends when its standard input does.
"""

import json
import os
import signal
import sys

from common.base.backend import quiet, tf
from common.hardware.gpus.cores import usable_cores
from common.hardware.remote import loopback, protocol


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    port = protocol.free_port()
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        inter_op_parallelism_threads=max(usable_cores(), 2),
        intra_op_parallelism_threads=usable_cores(),
        gpu_options={"allow_growth": True},
    )
    with quiet():
        gpus = len(tf.config.list_physical_devices("GPU"))
        cluster = {"worker": [f"127.0.0.1:{port}"]}
        _server = tf.distribute.Server(cluster, "worker", 0, config=config)
    loopback.close_ports_to_other_hosts()
    print(json.dumps({"port": port, "tensorflow": tf.__version__, "gpus": gpus}), flush=True)
    sys.stdin.read()
    os._exit(0)  # TensorFlow's server has no way to stop.


if __name__ == "__main__":
    main()
