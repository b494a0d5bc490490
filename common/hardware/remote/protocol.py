"""What a client and a worker say to each other, beside TensorFlow's own gRPC on the same port.

The client opens a connection with GREETING, and the worker answers with one line of JSON: an
`Offer`, or {"busy": ...}. The connection then stays open for as long as the client has the worker,
and each end sends an empty line every few seconds to show that it is alive.

A script's steps may need what only the client has, such as a lookup table. Its client therefore
opens a SPARE_LINE, on which the worker sends an empty line when its TensorFlow calls back.
"""

import dataclasses
import os
import re
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from common.base.errors import UserError

GREETING = b"RECIPES-WORKER 1\n"
SPARE_LINE = b"RECIPES-SPARE-LINE 1\n"
GRPC_PREFACE = b"PRI * HTTP/2.0\r\n"
READY = "worker ready"  # What a worker started over ssh prints on stdout.

SOCKETS = "/tmp"  # Not $TMPDIR: the path of a Unix socket must be short.

HEARTBEAT_SECONDS = 2
WORKER_SILENCE_SECONDS = 30
CLIENT_SILENCE_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Offer:
    tensorflow: str  # Its version.
    device: str  # "GPU:0" or "CPU:0".
    label: str  # The card's name.
    why_not_gpu: str
    call_back_port: int = 0  # Where its TensorFlow dials, on its own machine, to reach the client.
    cautions: Sequence[str] = ()  # What will be slow, or fail, on its card.
    bfloat16: bool = False  # Its device multiplies in that natively.


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):(\d+)", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise UserError(f"--remote={address} must be HOST:PORT or ssh://[USER@]HOST[:PORT].")
    return match[1] or match[2], int(match[3])


def python_module(name: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run a module of this package, from any folder."""
    root = str(Path(__file__).parents[3])
    path = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    return [sys.executable, "-P", "-m", f"{__package__}.{name}"], {**os.environ, "PYTHONPATH": path}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]
