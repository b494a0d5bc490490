"""Keeps what XLA compiles for this processor on disk, so that a second run need not wait for it."""

import contextlib
import hashlib
import os
import re
import shutil
from pathlib import Path

from common.base.backend import tf

MOST_BYTES = 500 << 20
_DIRECTORY = "--tf_xla_persistent_cache_directory="
_untried: list[Path] = []  # The folder in use, until it has been emptied.


def keep_on_disk(threads: int) -> None:
    """Call it before TensorFlow starts. $RECIPES_CACHE_DIR moves the cache; empty, it is off."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tf-recipes")
    root, flags = os.environ.get("RECIPES_CACHE_DIR", usual), os.environ.get("TF_XLA_FLAGS", "")
    if not root or _DIRECTORY in flags:
        return
    with contextlib.suppress(OSError):  # With no place for it, every run compiles.
        root = Path(root, "xla").expanduser().absolute()
        folder = root / _kind_of_machine(threads)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim(root)
        has_room = os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > MOST_BYTES
        if has_room and not re.search(r"\s", str(folder)):
            ours = f"{_DIRECTORY}{folder} --tf_xla_persistent_cache_device_types=CPU"
            os.environ["TF_XLA_FLAGS"] = f"{ours} {flags}".strip()
            _untried[:] = [folder]


def _kind_of_machine(threads: int) -> str:
    """TensorFlow's key leaves these out, and a cluster's unlike nodes share a home folder."""
    features = re.search(r"(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    facts = (features and features[0], threads, tf.__version__, os.environ.get("XLA_FLAGS"))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _trim(root: Path) -> None:
    entries = [(path.stat(), path) for path in root.glob("*/xla_compile_cache_*")]
    size = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        size += status.st_size
        if size > MOST_BYTES:
            path.unlink(missing_ok=True)


def drop_damaged(error: tf.errors.OpError) -> bool:
    """Empties the cache if a damaged entry may have caused `error`, which never names one.

    Returns whether to try again, which is once at most.
    """
    unreadable = isinstance(error, tf.errors.OutOfRangeError | tf.errors.DataLossError)
    if not (_untried and (unreadable or "AotCompilationResult" in error.message)):
        return False
    for path in _untried.pop().glob("xla_compile_cache_*"):
        path.unlink(missing_ok=True)
    return True
