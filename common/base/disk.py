"""Says whether a file is locked, and names the folder that a full disk has stopped."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from common.base.errors import UserError

_CAUSES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_CAUSES += ["Not enough disk space"]  # TFDS checks before it writes.


@contextlib.contextmanager
def reporting_full(folder: str | Path, fix: str) -> Iterator[None]:
    """TensorFlow and safetensors raise errors of their own, which only quote the system's."""
    try:
        yield
    except Exception as error:
        if cause := next((cause for cause in _CAUSES if cause in str(error)), None):
            raise UserError(f"Cannot write to {folder}: {cause}.\n{fix}") from None
        raise


def is_locked(path: str | Path) -> bool:
    """Whether a process holds this lock file, as training does in its run folder."""
    try:
        with open(path, "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
