"""Claims on GPUs, so that jobs that start together do not all take the same idle one.

A claim is an flock on an empty file. The kernel drops it when its process ends, however that
happens. The files are opened only for reading and are never removed, so all users of a machine can
share them. `filelock` needs write access to its files, so it would need world-writable ones.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from common.base.errors import UserError

_held: dict[str, int] = {}  # UUID -> file descriptor.


def _path(name: str) -> Path:
    # Not $TMPDIR: schedulers give each job its own.
    folder = Path(os.environ.get("RECIPES_LOCK_DIR", "/tmp"))
    return folder / f"gpu-claim-{re.sub(r'[^A-Za-z0-9-]', '_', name)}.lock"


def _lock(name: str) -> int | None:
    """Returns the locked descriptor, or None if another process holds the lock."""
    path = _path(name)
    reading = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    umask = os.umask(0)
    try:
        try:
            descriptor = os.open(path, reading | os.O_CREAT | os.O_EXCL, 0o444)
        except FileExistsError:  # In /tmp, O_CREAT alone fails on another user's file.
            descriptor = os.open(path, reading)
    except OSError as error:
        raise UserError(
            f"Cannot claim a GPU through {path}: {error.strerror}.\n"
            "Set RECIPES_LOCK_DIR to a local folder that all users can write, or pass --share_gpus."
        ) from None
    finally:
        os.umask(umask)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Lets one process at a time choose and claim. It stops waiting for one that is stuck."""
    deadline = time.monotonic() + 5
    while (descriptor := _lock("turn")) is None and time.monotonic() < deadline:
        time.sleep(0.005)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def holders(uuids: Iterable[str]) -> dict[str, str]:
    """Who holds each of these GPUs, for those that another process holds."""
    found = {}
    for uuid in set(uuids) - _held.keys():
        if (descriptor := _lock(uuid)) is None:
            found[uuid] = _holder(_path(uuid))
        else:
            os.close(descriptor)
    return found


def _holder(path: Path) -> str:
    with contextlib.suppress(OSError, KeyError):
        pattern = rf"FLOCK +\S+ +WRITE +(\d+) +\w+:\w+:{path.stat().st_ino} "
        if match := re.search(pattern, Path("/proc/locks").read_text()):
            return f"process {match[1]} of {Path('/proc', match[1]).owner()}"
    return "another process"


def claim(uuids: Iterable[str]) -> bool:
    """Claims all of these GPUs or none, so that two requests never wait for each other."""
    taken = {uuid: _lock(uuid) for uuid in set(uuids) - _held.keys()}
    locked = {uuid: descriptor for uuid, descriptor in taken.items() if descriptor is not None}
    _held.update(locked)
    if len(locked) < len(taken):
        release(locked)
    return len(locked) == len(taken)


def release(uuids: Iterable[str]) -> None:
    for uuid in set(uuids) & _held.keys():
        os.close(_held.pop(uuid))


@contextlib.contextmanager
def for_checks(uuids: Collection[str]) -> Iterator[None]:
    """The doctor's claim. It is short, so a job that starts meanwhile waits for it to end."""
    names = {name for uuid in uuids for name in (uuid, f"doctor-{uuid}")} - _held.keys()
    claim(names)
    try:
        yield
    finally:
        release(names)


def being_checked(uuids: Iterable[str]) -> bool:
    return bool(holders(f"doctor-{uuid}" for uuid in uuids))


def keep_across_exec() -> None:
    for descriptor in _held.values():
        os.set_inheritable(descriptor, True)
