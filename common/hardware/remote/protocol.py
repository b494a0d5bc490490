"""The messages that a client and a worker exchange on the port that also carries TensorFlow's gRPC.

The client opens a control connection with GREETING. The worker replies with lines of JSON: a
challenge if it needs a key, and then an `Offer` or a refusal. The control connection stays open
while the client has the worker, and both ends send an empty line every few seconds as a heartbeat.

Each further connection starts with a line that gives its purpose and the offer's secret token. A
GRPC connection is passed on to TensorFlow. A CALLBACK connection waits until the worker's
TensorFlow needs something that only the client has, such as a script's lookup table.
"""

import dataclasses
import json
import os
import re
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from common.base.errors import UserError

GREETING = b"RECIPES-WORKER 1\n"
CLUSTER_GREETING = b"RECIPES-CLUSTER 1\n"
GRPC, CALLBACK = "GRPC", "CALLBACK"
READY = "worker ready"  # What a worker that was started over ssh prints on stdout.

SOCKET_FOLDER = "/tmp"  # Not $TMPDIR, because the path of a Unix socket must be short.

HEARTBEAT_SECONDS = 2
WORKER_TIMEOUT_SECONDS = 30
CLIENT_TIMEOUT_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Offer:
    tensorflow: str  # The worker's TensorFlow version.
    device: str  # "GPU:0" or "CPU:0".
    label: str  # The GPU's name, or "CPU".
    why_not_gpu: str
    cautions: Sequence[str] = ()  # What will be slow, or will fail, on this GPU.
    bfloat16: bool = False  # Whether the device supports bfloat16 natively.
    callback_port: int = 0  # The port on the worker's machine that leads back to the client.
    token: str = ""  # Identifies this client's further connections.


def opening(purpose: str, token: str) -> bytes:
    return f"RECIPES-{purpose} {token}\n".encode()


def encode(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def receive(connection: socket.socket) -> dict[str, str]:
    """Reads the next message, and skips heartbeats. Raises ValueError for anything else."""
    with connection.makefile("rb", buffering=0) as lines:
        while (line := lines.readline(10_000)) == b"\n":
            pass
    if not line.startswith(b"{"):
        raise ValueError("The reply is not a JSON object.")
    return json.loads(line)


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):(\d+)", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise UserError(
            f"The address {address} must be HOST:PORT, ssh://[USER@]HOST[:PORT] or the path of a "
            "Unix socket."
        )
    return match[1] or match[2], int(match[3])


def python_module(name: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run a module of this package, from any folder."""
    root = str(Path(__file__).parents[3])
    path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    return [sys.executable, "-P", "-m", f"{__package__}.{name}"], {**os.environ, "PYTHONPATH": path}
