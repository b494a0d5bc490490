"""Keeps what we write as private as the files that it was made from.

This narrows the umask, which also covers the files that TensorFlow and other libraries write.
"""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from common.base import locations

_OWNER_ONLY = stat.S_IRWXG | stat.S_IRWXO  # The umask that leaves access to the owner alone.


@contextlib.contextmanager
def as_private_as(sources: Iterable[str | Path], *into: str | Path) -> Iterator[int]:
    """Files made in the block can be read only by users who can read all the `sources`.

    `into` are the folders that will hold the files, which decide their group. This yields the
    permission bits that are withheld.
    """
    mask = mask_for(sources, *into)
    before = os.umask(current_mask() | mask)
    try:
        yield mask
    finally:
        os.umask(before)


def current_mask() -> int:
    mask = os.umask(_OWNER_ONLY)  # The umask can be read only by setting it.
    os.umask(mask)
    return mask


def mask_for(sources: Iterable[str | Path], *into: str | Path) -> int:
    """The permission bits to withhold. Sources that do not exist are ignored."""
    groups = {_group_of_new_files(Path(each).expanduser().absolute()) for each in into or (".",)}
    mask = 0
    for found in (each for source in sources for each in locations.local_paths(str(source))):
        for path in _paths_to_read(Path(found)):
            with contextlib.suppress(OSError):
                mask |= _withheld(path.stat(), groups)
            if mask == _OWNER_ONLY:
                return mask
    return mask


def restrict(paths: Iterable[Path], mask: int) -> None:
    """Takes the permissions in `mask` away from files that exist already."""
    for path in paths:
        with contextlib.suppress(OSError):  # It is missing, or the disk has no permissions.
            if (mode := stat.S_IMODE(path.stat().st_mode)) & mask:
                path.chmod(mode & ~mask)


def _paths_to_read(source: Path) -> Iterator[Path]:
    """A file or a whole folder, and the folders that lead to it."""
    if os.path.isfile(source) or os.path.isdir(source):
        yield from (source, *source.resolve().parents)
        for folder, folders, files in os.walk(source):
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (Path(folder, name) for name in folders + files if not name.startswith("."))


def _withheld(status: os.stat_result, our_groups: set[int]) -> int:
    is_folder = stat.S_ISDIR(status.st_mode)
    group_may = status.st_mode & (stat.S_IXGRP if is_folder else stat.S_IRGRP)
    others_may = status.st_mode & (stat.S_IXOTH if is_folder else stat.S_IROTH)
    if group_may and others_may:
        return 0
    return stat.S_IRWXO if group_may and {status.st_gid} == our_groups else _OWNER_ONLY


def _group_of_new_files(folder: Path) -> int:
    status = next(path for path in (folder, *folder.parents) if os.path.isdir(path)).stat()
    return status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
