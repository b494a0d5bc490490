"""What --data may name: a path, a pattern such as shards/*.tfrecord, or a URL such as gs://."""

import glob
import os
import re

from common.base.flags import InMemory


def is_url(value: str) -> bool:
    return bool(re.match(r"\w+://", value))


def local_paths(value: str) -> list[str]:
    """The path itself if it exists, or else the paths that match it as a pattern."""
    path = os.path.expanduser(value)
    return [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))


def is_missing(value: str) -> bool:
    """Only the recipe can tell whether a URL exists."""
    return not (isinstance(value, InMemory) or is_url(value) or local_paths(value))


def absolute(value: str) -> str:
    """A value that finds the same data from any working directory."""
    is_local = not is_url(value) and local_paths(value)
    return os.path.abspath(os.path.expanduser(value)) if is_local else str(value)
