"""Translates paths for a job, which finds the user's files below the folder of its snapshot."""

import os

ROOT = "RECIPES_MIRROR"  # This variable holds that folder. Only a job has it.


def is_active() -> bool:
    """Whether this process is already the job that --run_on or --submit asks for."""
    return ROOT in os.environ


def original(path: str) -> str:
    """The path on the user's machine, which is the one to save."""
    root = os.environ.get(ROOT, "")
    return path.removeprefix(root) if path.startswith(root + "/") else path


def copy_of(path: str) -> str:
    """Where a saved path is found on this machine."""
    copy = os.environ.get(ROOT, "") + path
    return copy if os.path.isabs(path) and os.path.exists(copy) else path
