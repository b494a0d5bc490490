"""The user's network key, and a handshake in which both ends prove that they have it.

The key never crosses the network. Each end sends a random challenge, and the other end replies with
an HMAC of both challenges. The traffic after the handshake is not encrypted.
"""

import asyncio
import contextlib
import hmac
import os
import re
import secrets
import socket
import tempfile
from pathlib import Path

from common.base import errors
from common.base.errors import UserError
from common.hardware.remote import protocol
from common.hardware.remote.streams import Stream

VARIABLE = "RECIPES_NETWORK_KEY"
HANDSHAKE_SECONDS = 30
_NEW_KEY = f"export {VARIABLE}=$(openssl rand -hex 16)"


class WrongKey(ConnectionError):
    """The two ends do not have the same key."""


def key_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "tf-recipes", "network_key")


def load() -> str:
    """The key in $RECIPES_NETWORK_KEY, or else in the key file, which is created on first use."""
    key, source = os.environ.get(VARIABLE), f"${VARIABLE}"
    if not key:
        key, source = _from_file(key_file()), str(key_file())
    if not re.fullmatch(r"[!-~]{16,}", key):
        raise UserError(
            f"The key in {source} must be 16 or more ASCII characters, with no spaces.\n"
            f"To make one, run: {_NEW_KEY}"
        )
    return key


def _from_file(path: Path) -> str:
    try:
        if not path.exists():
            _create(path)
        status, key = path.stat(), path.read_text(errors="replace").strip()
    except OSError as error:
        raise UserError(
            f"Cannot use the network key file ({errors.describe(error)}).\n"
            f"Give every machine the same key in its environment instead: {_NEW_KEY}"
        ) from None
    if status.st_mode & 0o077 or status.st_uid != os.geteuid():
        raise UserError(
            f"Other users have access to the network key in {path}.\n"
            f"Delete that file to get a new key, or set {VARIABLE}."
        )
    return key


def _create(path: Path) -> None:
    """Hosts that share a home folder may all get here at once. The first link wins."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Its mode is 0600.
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


async def verify(stream: Stream, key: str, scope: str = "") -> bool:
    """The listening end of the handshake. Both ends must give the same `scope`."""
    ours = secrets.token_hex(16)
    stream.writer.write(protocol.encode(challenge=ours))
    line = await asyncio.wait_for(stream.reader.readline(), HANDSHAKE_SECONDS)
    theirs, _, proof = line.decode(errors="replace").strip().partition(" ")
    is_right = _matches(proof, _proof(key, "client", scope, ours, theirs))
    answer = _proof(key, "server", scope, ours, theirs) if is_right else ""
    stream.writer.write(protocol.encode(proof=answer))
    return is_right


def prove(connection: socket.socket, challenge: str, key: str, scope: str = "") -> None:
    """The connecting end of the handshake, once it has received the listening end's challenge."""
    ours = secrets.token_hex(16)
    connection.sendall(f"{ours} {_proof(key, 'client', scope, challenge, ours)}\n".encode())
    proof = str(protocol.receive(connection).get("proof"))
    if not _matches(proof, _proof(key, "server", scope, challenge, ours)):
        raise WrongKey


def _proof(key: str, *parts: str) -> str:
    return hmac.new(key.encode(), protocol.encode(parts=parts), "sha256").hexdigest()


def _matches(received: str, expected: str) -> bool:
    return hmac.compare_digest(received.encode(errors="replace"), expected.encode())
