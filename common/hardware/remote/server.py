"""The worker's TensorFlow process, which serves one client and is then replaced.

Its argument is the path of the socket to listen on. It prints one line of JSON when it is ready,
and it ends when its stdin is closed.
"""

import json
import os
import signal
import sys

from common.base.backend import quiet, tf
from common.hardware.gpus.cores import usable_cores
from common.hardware.remote import private


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        inter_op_parallelism_threads=max(usable_cores(), 2),
        intra_op_parallelism_threads=usable_cores(),
        gpu_options={"allow_growth": True},
    )
    with quiet():
        gpus = tf.config.list_physical_devices("GPU")
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    found = {"gpus": len(gpus), "capabilities": [d.get("compute_capability") for d in details]}
    servers = []

    def start(port: int) -> None:
        with quiet():
            cluster = {"worker": [f"127.0.0.1:{port}"]}
            servers.append(tf.distribute.Server(cluster, "worker", 0, config=config))

    address = private.listen(start, sys.argv[1])
    print(json.dumps({"address": address, "tensorflow": tf.__version__, **found}), flush=True)
    os.dup2(2, 1)  # Nobody reads that pipe any more.
    sys.stdin.read()
    os._exit(0)  # TensorFlow's server has no way to stop.


if __name__ == "__main__":
    main()
