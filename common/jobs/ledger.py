"""What both machines held when each file was last copied, which tells who has changed it since."""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from common.base import atomic

Stamp = list[int] | None  # A file's size and time. None if there is no such file, or it is unknown.


class Entry(NamedTuple):
    here: Stamp
    there: Stamp  # None while it is being sent.
    fetched: bool = False  # A job wrote it.


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns]


def _folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "tf-recipes")


def machine_id() -> str:
    """Not the host name, which a laptop changes from one network to the next."""
    path = _folder() / "id"
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            atomic.write(path, uuid.uuid4().hex)
    return path.read_text()


class Ledger:
    def __init__(self, token: str):
        self.folder = _folder() / uuid.UUID(token).hex
        self.folder.mkdir(exist_ok=True)
        self._path = self.folder / "ledger.json"
        self._lock = filelock.FileLock(self.folder / "lock")
        self.entries: dict[str, Entry] = {}
        self.roots: list[str] = []  # Only what a job writes in these comes back.
        self.copies: dict[str, Stamp] = {}  # The job's versions of files that were edited here.
        self.sent_at = 0

    @contextlib.contextmanager
    def held(self, meanwhile: Callable[[], None] | None = None) -> Iterator[None]:
        """Several commands may share a mirror, and take turns."""
        while not self._lock.is_locked:
            try:
                self._lock.acquire(timeout=0.1)
            except filelock.Timeout:
                if meanwhile:
                    meanwhile()
        try:
            if self._path.exists():
                entries, self.roots, self.copies, self.sent_at = json.loads(self._path.read_bytes())
                self.entries = {path: Entry(*entry) for path, entry in entries.items()}
            yield
        finally:
            self._lock.release()

    def save(self) -> None:
        atomic.write(self._path, json.dumps([self.entries, self.roots, self.copies, self.sent_at]))
