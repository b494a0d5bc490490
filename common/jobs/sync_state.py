"""Records the state of each file when it was last copied, which tells who has changed it since."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from common.base import atomic

Stamp = list[int] | None  # A file's size and modification time, or None if there is no such file.


class Entry(NamedTuple):
    local: Stamp
    remote: Stamp  # This is None while the file is being sent.
    fetched: bool = False  # Whether a job wrote the file.


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns]


def digest(*words: str) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]


def folder() -> Path:
    """The private folder on this machine where --run_on keeps its state."""
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "tf-recipes")
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    return path


def machine_id() -> str:
    """A random name for this machine. A laptop's host name changes with its network."""
    path = folder() / "id"
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            atomic.write(path, uuid.uuid4().hex)
    return path.read_text()


class SyncState:
    """The state of one mirror. Several commands may share it, so use it only while `locked`."""

    def __init__(self, token: str):
        self.folder = folder() / uuid.UUID(token).hex
        self.folder.mkdir(exist_ok=True)
        self._path = self.folder / "ledger.json"  # Existing mirrors depend on this name.
        self._lock = filelock.FileLock(self.folder / "lock")
        self.entries: dict[str, Entry] = {}
        self.roots: list[str] = []  # Only what a job writes in these paths is fetched.
        self.copies: dict[str, Stamp] = {}  # The job's versions of files that were edited here.
        self.sent_at = 0

    @contextlib.contextmanager
    def locked(self, while_waiting: Callable[[], None] | None = None) -> Iterator[None]:
        while not self._lock.is_locked:
            try:
                self._lock.acquire(timeout=0.1)
            except filelock.Timeout:
                if while_waiting:
                    while_waiting()
        try:
            if self._path.exists():
                entries, self.roots, self.copies, self.sent_at = json.loads(self._path.read_bytes())
                self.entries = {path: Entry(*entry) for path, entry in entries.items()}
            yield
        finally:
            self._lock.release()

    def save(self) -> None:
        atomic.write(self._path, json.dumps([self.entries, self.roots, self.copies, self.sent_at]))
