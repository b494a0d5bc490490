"""Inside a job, replaces a file that jobs share with a copy, just before it may be written."""

import functools
import os
import re
import shutil
import stat
import sys
import uuid

from common.base import atomic, command, mirrored
from common.jobs.remote.files import is_read_only


@functools.cache
def install() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple) -> None:
    if event == "os.truncate" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        if not isinstance(arguments[0], int):
            _unshare(os.fsdecode(arguments[0]))
    elif event == "os.system":
        _unshare_named([arguments[0]], "")
    elif event == "subprocess.Popen" and not _is_a_sweep():
        _unshare_named(arguments[1], os.fsdecode(arguments[2] or ""))


def _is_a_sweep() -> bool:
    """A sweep names the data in the command of each run, which only reads it."""
    return command.program() == ["-m", "common.sweep"]


def _unshare_named(words: list[str | bytes], folder: str) -> None:
    """Another program may write to any file that its command names."""
    for word in map(os.fsdecode, words):
        for name in {word, *re.split(r"""[\s<>|&;='"]+""", word)}:
            if not name.endswith(".py"):
                _unshare(os.path.join(folder, name))


def _unshare(path: str) -> None:
    if not (os.path.isfile(path) and is_read_only(path)):
        return
    real = os.path.realpath(path)
    if mirrored.original(real) != real:
        copy = shutil.copy2(real, f"{os.path.dirname(real)}/.{uuid.uuid4().hex}{atomic.PARTIAL}")
        os.chmod(copy, os.stat(real).st_mode | stat.S_IWUSR)
        os.replace(copy, real)
