"""Paths as a job under --run_on sees them: the user's own, below the root of a mirror."""

import os

ROOT = "RECIPES_MIRROR"  # The variable that holds that root. Only such a job has it.


def is_active() -> bool:
    """Whether this process is already on the machine that --run_on names."""
    return ROOT in os.environ


def original(path: str) -> str:
    """The path on the user's machine, which is the one to save."""
    root = os.environ.get(ROOT, "")
    return path.removeprefix(root) if path.startswith(root + "/") else path


def copy_of(path: str) -> str:
    """Where to find, on this machine, a path that was saved."""
    copy = os.environ.get(ROOT, "") + path
    return copy if os.path.isabs(path) and os.path.exists(copy) else path
