"""What a client and a worker say to each other, beside TensorFlow's own gRPC on the same port.

The client opens a connection with GREETING, and the worker answers with one line of JSON: an
`Offer`, or {"busy": ...}. The connection then stays open for as long as the client has the worker,
and each end sends an empty line every few seconds to show that it is alive.
"""

import dataclasses
import re
import socket

from common.base.errors import UserError

GREETING = b"RECIPES-WORKER 1\n"
GRPC_PREFACE = b"PRI * HTTP/2.0\r\n"
READY = "worker ready"  # What a worker started over ssh prints on stdout.

HEARTBEAT_SECONDS = 2
WORKER_SILENCE_SECONDS = 30
CLIENT_SILENCE_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Offer:
    tensorflow: str  # Its version.
    device: str  # "GPU:0" or "CPU:0".
    label: str  # The card's name.
    why_not_gpu: str


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):(\d+)", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise UserError(f"--remote={address} must be HOST:PORT or ssh://[USER@]HOST[:PORT].")
    return match[1] or match[2], int(match[3])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]
