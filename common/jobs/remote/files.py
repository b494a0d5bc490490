"""A job's snapshot of the files: builds it from those of earlier jobs, and lists it."""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator

# A file's size and modification time, the text of a link, FOLDER, or None if nothing is there.
Stamp = list[int] | str | None
FOLDER = [0]  # The stamp of an empty folder.
NOT_FETCHED = {".git", "__pycache__", ".lock"}


def stamp(path: str, follow_links: bool = True) -> Stamp:
    try:
        found = os.stat(path, follow_symlinks=follow_links)
        if stat.S_ISLNK(found.st_mode):
            return os.readlink(path)
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns] if stat.S_ISREG(found.st_mode) else None


def listing(root: str, folder: str = "") -> Iterator[tuple[str, Stamp]]:
    """Yields each file, link and empty folder, by its path below `root`."""
    with contextlib.suppress(OSError):  # The job has just removed it.
        names = set(os.listdir(root + folder)) - NOT_FETCHED
        if not names:
            yield folder, FOLDER
        for name in names:
            path = f"{folder}/{name}"
            if found := stamp(root + path, follow_links=False):
                yield path, found
            else:
                yield from listing(root, path)


def run_id(folder: str) -> str | None:
    """Returns None if this is not a run folder, and "" for a run that is older than IDs."""
    with contextlib.suppress(OSError, ValueError, TypeError), open(f"{folder}/run.json") as file:
        record = json.load(file)
        if {"recipe", "format"} <= set(record) or {"script", "id"} <= set(record):
            return str(dict(record).get("id") or "")
    return None


def reuse(source: str, expected: Stamp, target: str, share: bool) -> bool:
    """Links or copies an earlier job's file, if it is still as `expected`."""
    if stamp(source, follow_links=False) != expected:
        return False
    with contextlib.suppress(OSError):  # Some disks have no hard links.
        if share:
            os.link(source, target)
            return True
    shutil.copy2(source, target)
    return stamp(source) == expected


def is_read_only(path: str) -> bool:
    with contextlib.suppress(OSError):
        return not os.stat(path).st_mode & stat.S_IWUSR
    return False
