"""What this machine remembers of the jobs that were started from it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import filelock

from common.base import atomic
from common.base.errors import UserError
from common.jobs.paths import folders_above, is_inside
from common.jobs.remote.files import Stamp, stamp

Waiting = Callable[[], object] | None  # Something to call again and again during a long wait.


def folder() -> Path:
    """The private folder on this machine where jobs are recorded."""
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "tf-recipes")
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    return path


def digest(*words: object) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]


@contextlib.contextmanager
def locked(name: str, while_waiting: Waiting = None) -> Iterator[None]:
    """Keeps the user's other commands out of a block with the same name."""
    (folder() / "locks").mkdir(exist_ok=True)
    lock = filelock.FileLock(folder() / "locks" / name)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.1)
        except filelock.Timeout:
            if while_waiting:
                while_waiting()
    try:
        yield
    finally:
        lock.release()


class Entry(NamedTuple):
    """The state of a file when it was last copied, which tells who has changed it since."""

    local: Stamp
    remote: Stamp
    fetched: bool = False  # Whether the job wrote the file.

    def is_current(self, path: str) -> bool:
        """Whether the local file at `path` is as it was then."""
        follow_links = not isinstance(self.local, str)
        return self.local is not None and self.local == stamp(path, follow_links)


@dataclass
class SyncState:
    """The files of one job, by their absolute paths on this machine."""

    entries: dict[str, Entry] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)  # Only files in these paths are fetched.
    moved: dict[str, str] = field(default_factory=dict)  # Where a conflict put a file or a folder.
    sent_at: int = field(default_factory=time.time_ns)

    def target(self, path: str) -> str:
        """Where the job's version of this path belongs."""
        moved = next((each for each in (path, *folders_above(path)) if each in self.moved), None)
        return self.moved[moved] + path.removeprefix(moved) if moved else path

    def forget(self, folder: str) -> None:
        """Makes the next fetch copy everything that the job has at this path again."""
        self.entries = {p: entry for p, entry in self.entries.items() if not is_inside(p, folder)}


@dataclass
class Record:
    host: str  # As --run_on gave it. It is empty for a job that was queued from this machine.
    folder: str  # The working folder.
    key: str  # Two commands with the same key are the same job.
    command: str  # The command that starts the job again, without the values of --env.
    python: str  # The value of --remote_python.
    python_version: str  # The version to look for without it.
    model_dir: str = ""
    name: str = ""  # It is empty until the job's files have been sent.
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    started: float = field(default_factory=time.time)
    state: str = ""  # How the job ended. It is empty until that is known.
    status: int | None = None
    fetched: bool = False  # Whether the job has ended, and the user has its files.

    @property
    def _folder(self) -> Path:
        return folder() / "jobs" / self.id

    def command_to(self, action: str) -> str:
        """The command that applies an action, such as `stop`, to this job."""
        return f"python -m common.jobs {action} {self.name or self.id}"

    def save(self) -> None:
        atomic.write(self._folder / "job.json", json.dumps(dataclasses.asdict(self), indent=2))

    def update(self, **changes: object) -> None:
        """Changes only these fields, because another command may have changed others."""
        with locked("records"), contextlib.suppress(FileNotFoundError):
            vars(self).update(json.loads((self._folder / "job.json").read_bytes()), **changes)
            self.save()

    def delete(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def sync_state(self) -> SyncState:
        try:
            sync_state = SyncState(**json.loads((self._folder / "files.json").read_bytes()))
        except FileNotFoundError:
            return SyncState()
        sync_state.entries = {path: Entry(*entry) for path, entry in sync_state.entries.items()}
        return sync_state

    def save_sync_state(self, sync_state: SyncState) -> None:
        atomic.write(self._folder / "files.json", json.dumps(vars(sync_state)))


def every() -> list[Record]:
    """Returns all the records, the oldest first."""
    found = []
    for path in folder().glob("jobs/*/job.json"):
        with contextlib.suppress(FileNotFoundError):  # Another command has just removed it.
            found.append(Record(**json.loads(path.read_bytes())))
    return sorted(found, key=lambda record: record.started)


def named(name: str) -> Record:
    records = every()
    if found := [record for record in records if name and name in (record.name, record.id)]:
        return found[-1]
    latest = ", ".join(record.name for record in records[-8:] if record.name) or "none"
    raise UserError(f"No job is named {name}. The latest jobs from this machine: {latest}.")


def unused_name(prefix: str) -> str:
    """The prefix with a higher number than any in use. Call it while `records` is locked."""
    numbers = (
        record.name.removeprefix(prefix) for record in every() if record.name.startswith(prefix)
    )
    return f"{prefix}{max((int(n) for n in numbers if n.isdecimal()), default=0) + 1}"
