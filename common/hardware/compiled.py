"""XLA's compilation cache for the CPU, which lets a second run start sooner.

Only its owner can read it, because a compiled step may hold constants from private data.

TensorFlow runs an entry's machine code without checking it. So each process gives TensorFlow a
folder of its own, with links to the entries that match the checksums in their names. When the
process ends, its new entries get their checksums and join the others.
"""

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import time
import zlib
from pathlib import Path

from common.base import command
from common.base.backend import tf

MAX_BYTES = 500 << 20
_ABANDONED_SECONDS = 7 * 24 * 3600  # A process that is killed leaves its folder behind.
_DIRECTORY = "--tf_xla_persistent_cache_directory="


def keep_on_disk(threads: int) -> None:
    """Call this before TensorFlow starts. RECIPES_CACHE_DIR moves the cache, or "" disables it."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tf-recipes")
    root, flags = os.environ.get("RECIPES_CACHE_DIR", usual), os.environ.get("TF_XLA_FLAGS", "")
    if not root or _DIRECTORY in flags:
        return
    with contextlib.suppress(OSError):  # Without a private folder, every run compiles.
        root = Path(root, "xla").expanduser().absolute()
        folder = root / _kind_of_run(threads)
        _make_private(root)
        _make_private(folder)
        _trim(root)
        if shutil.disk_usage(folder).free > MAX_BYTES and not re.search(r"\s", str(folder)):
            own = Path(tempfile.mkdtemp(prefix="process-", dir=folder))
            atexit.register(_store_new_entries, own)
            _link_intact_entries(own)
            ours = f"{_DIRECTORY}{own} --tf_xla_persistent_cache_device_types=CPU"
            os.environ["TF_XLA_FLAGS"] = f"{ours} {flags}".strip()


def _checksum(entry: Path) -> str:
    return f"{zlib.crc32(entry.read_bytes()):08x}"


def _link_intact_entries(own: Path) -> None:
    for entry in own.parent.glob("*.pb"):
        checksum, _, name = entry.name.partition("-")
        with contextlib.suppress(OSError):  # Another process may have removed it.
            if _checksum(entry) == checksum:
                (own / name).symlink_to(entry)
            else:
                entry.unlink()


def _store_new_entries(own: Path) -> None:
    with contextlib.suppress(OSError):
        for entry in own.glob("*.pb"):
            if not entry.is_symlink():
                entry.replace(own.parent / f"{_checksum(entry)}-{entry.name}")
    shutil.rmtree(own, ignore_errors=True)


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    folder.chmod(0o700)
    if folder.stat().st_mode & 0o077:
        raise PermissionError(f"the file system of {folder} ignores permissions")


def _kind_of_run(threads: int) -> str:
    """TensorFlow's cache key leaves out the machine, but different nodes may share a home folder.

    Each program has its own folder too, so that it has fewer entries to verify.
    """
    features = re.search(r"(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    machine = (features and features[0], threads, tf.__version__, os.environ.get("XLA_FLAGS"))
    return hashlib.sha256(repr((machine, command.program())).encode()).hexdigest()[:16]


def _trim(root: Path) -> None:
    for folder in root.glob("*/process-*"):
        if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
    entries = [(path.stat(), path) for path in root.glob("*/*.pb")]
    size = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        size += status.st_size
        if size > MAX_BYTES:
            path.unlink(missing_ok=True)
