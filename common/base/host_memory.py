"""Refuses work that would not fit in this machine's memory, before the kernel kills it."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from common.base.errors import UserError

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# By controller, for cgroup v2 and v1: the limit, the usage, and the usage that is only file cache.
_CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def require(size: float, what: str, fix: str) -> None:
    """Raises an error unless this process can have `size` more bytes. `what` begins the message."""
    if size > (free := available()):
        raise UserError(
            f"{what} needs about {spelled(size)} of memory, and only {spelled(free)} is available "
            f"on this machine.\n{fix}"
        )


def available() -> int:
    """Returns the bytes left, within the limits of a container, a scheduler's job and ulimit."""
    room = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room.append(limit - psutil.Process().memory_info().vms)
    return max(min(room), 0)


def used() -> int:
    return psutil.Process().memory_info().rss


def spelled(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def _room_in_cgroups() -> Iterator[int]:
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_NAMES:
            continue
        limit, usage, cache = _CGROUP_NAMES[controller]
        own = Path(path.lstrip("/"))
        for folder in (CGROUPS / controller / each for each in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # This level has no limit.
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = map(str.split, (folder / "memory.stat").read_text().splitlines())
                yield room + sum(int(count) for name, count in counts if name in cache)
