"""Reports a full disk in the same way, whichever library was writing to it."""

import contextlib
import errno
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
