"""The running command, spelled so that the user can paste it."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def name() -> str:
    """The recipe's name, which is that of its file."""
    return Path(sys.argv[0]).stem


def python() -> str:
    """`python` if that is this interpreter, else a path to it."""
    found = shutil.which("python")
    if found and Path(found).parent == Path(sys.executable).parent:
        return "python"
    return min(sys.executable, os.path.relpath(sys.executable), key=len)


def with_flags(*flags: str) -> str:
    """The running program with other flags."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return shlex.join([python(), *(["-m", spec.name] if spec else [sys.argv[0]]), *flags])


def to_resume() -> str:
    """The running command, less any request to start over."""
    flags = [word for word in sys.argv[1:] if word.lstrip("-").split("=")[0] != "clean"]
    return with_flags(*flags)
