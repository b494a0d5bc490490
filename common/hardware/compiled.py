"""XLA's compilation cache for the CPU, which lets a second run start sooner.

Only its owner can read it, because a compiled step may hold constants from private data.
"""

import contextlib
import hashlib
import os
import re
import shutil
from pathlib import Path

from common.base.backend import tf

MAX_BYTES = 500 << 20
_DIRECTORY = "--tf_xla_persistent_cache_directory="
_untried: list[Path] = []  # The folder in use, until it has been emptied.


def keep_on_disk(threads: int) -> None:
    """Call this before TensorFlow starts. RECIPES_CACHE_DIR moves the cache, or "" disables it."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tf-recipes")
    root, flags = os.environ.get("RECIPES_CACHE_DIR", usual), os.environ.get("TF_XLA_FLAGS", "")
    if not root or _DIRECTORY in flags:
        return
    with contextlib.suppress(OSError):  # Without a private folder, every run compiles.
        root = Path(root, "xla").expanduser().absolute()
        folder = root / _kind_of_machine(threads)
        _make_private(root)
        _make_private(folder)
        _trim(root)
        has_room = os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > MAX_BYTES
        if has_room and not re.search(r"\s", str(folder)):
            ours = f"{_DIRECTORY}{folder} --tf_xla_persistent_cache_device_types=CPU"
            os.environ["TF_XLA_FLAGS"] = f"{ours} {flags}".strip()
            _untried[:] = [folder]


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    folder.chmod(0o700)
    if folder.stat().st_mode & 0o077:
        raise PermissionError(f"the file system of {folder} ignores permissions")


def _kind_of_machine(threads: int) -> str:
    """TensorFlow's cache key leaves these out, but different nodes may share a home folder."""
    features = re.search(r"(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    facts = (features and features[0], threads, tf.__version__, os.environ.get("XLA_FLAGS"))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _trim(root: Path) -> None:
    entries = [(path.stat(), path) for path in root.glob("*/xla_compile_cache_*")]
    size = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        size += status.st_size
        if size > MAX_BYTES:
            path.unlink(missing_ok=True)


def drop_damaged(error: tf.errors.OpError) -> bool:
    """Empties the cache if a damaged entry may have caused `error`, which never names the entry.

    Returns whether to try again. That is true at most once.
    """
    unreadable = isinstance(error, tf.errors.OutOfRangeError | tf.errors.DataLossError)
    if not (_untried and (unreadable or "AotCompilationResult" in error.message)):
        return False
    for path in _untried.pop().glob("xla_compile_cache_*"):
        path.unlink(missing_ok=True)
    return True
