"""Serves the local machine's calls, one JSON line each, for as long as one login lasts.

~/.tf-recipes/environments/     shared by all jobs
~/.tf-recipes/work/NAME/        one for each working folder of each of the user's machines
    files/                      the mirror: /home/me/a.py is files/home/me/a.py
    pip/                        the local machine's pip, if this Python has none
    jobs/KEY/                   one for each command, until its results are fetched
"""

import contextlib
import fcntl
import importlib.util
import json
import os
import shutil
import stat
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from common.jobs.remote import environment, supervisor

READY = "tf-recipes agent ready"
NOT_FETCHED = {".git", "__pycache__", ".lock"}
_SCROLLBACK = 1 << 15  # Bytes of earlier output to show on a terminal. A file gets all of it.


class Workspace(TypedDict):
    folder: str  # Relative to the home folder, for rsync.
    root: str  # The absolute path of the mirror.
    token: str  # This changes if the mirror is deleted.
    has_rsync: bool
    has_ensurepip: bool
    missing: list[str]  # Modules that this Python would need to run a job itself.


class Listing(TypedDict):
    changed: dict[str, list[int]]  # The size and time of each file changed since the last listing.
    gone: list[str]
    running: list[int]  # When each job began that still runs.
    has_jobs: bool  # Whether there is a job whose results have not all been fetched.


class Update(TypedDict):
    output: list[tuple[int, str]]
    input_taken: int  # In bytes, during this call.
    ended: bool
    status: int | None  # This is None if the job was cut off.


class JobState(TypedDict):
    began: int
    running: bool
    input_taken: int  # In bytes, since the job began.


class Agent:
    def open(self, name: str, modules: Sequence[str]) -> Workspace:
        self._home = Path.home() / ".tf-recipes"
        self._home.mkdir(mode=0o700, exist_ok=True)
        self._home.chmod(0o700)  # No other user of this host may read the mirror.
        self._workspace = self._home / "work" / name
        self._listed: dict[str, list[int]] = {}
        token = self._workspace / "files/.token"
        for folder in ("files", "pip", "jobs"):
            (self._workspace / folder).mkdir(parents=True, exist_ok=True)
        if not token.exists():
            token.write_text(uuid.uuid4().hex)
        self._root = os.path.realpath(self._workspace / "files")
        return Workspace(
            folder=os.path.relpath(self._workspace),  # Versions of rsync disagree on spaces in it.
            root=self._root,
            token=token.read_text(),
            has_rsync=bool(shutil.which("rsync")),
            has_ensurepip=environment.has_ensurepip(),
            missing=[module for module in modules if not importlib.util.find_spec(module)],
        )

    def existing(self, paths: Sequence[str]) -> list[str]:
        """Returns the paths that exist on this host outside the mirror."""
        return [path for path in paths if os.path.exists(os.path.expanduser(path))]

    def listing(self) -> Listing:
        jobs = [found for job in self._workspace.glob("jobs/*") if (found := _state(job))]
        before, self._listed = self._listed, dict(self._files())
        return Listing(
            changed={path: now for path, now in self._listed.items() if before.get(path) != now},
            gone=list(before.keys() - self._listed.keys()),
            running=[job["began"] for job in jobs if job["running"]],
            has_jobs=bool(jobs),
        )

    def _files(self) -> Iterator[tuple[str, list[int]]]:
        for folder, folders, names in os.walk(self._root):
            folders[:] = set(folders) - NOT_FETCHED
            for name in set(names) - NOT_FETCHED:
                path = os.path.join(folder, name)
                if os.path.islink(path) and not os.path.realpath(path).startswith(self._root):
                    continue
                with contextlib.suppress(OSError):
                    found = os.stat(path)
                    if stat.S_ISREG(found.st_mode) and path != f"{self._root}/.token":
                        yield path.removeprefix(self._root), [found.st_size, found.st_mtime_ns]

    def arrange(self, remove: Sequence[str], prune: Sequence[str], make: Sequence[str]) -> None:
        """Removes files from the mirror, then folders if they are empty, then makes folders."""
        for path in remove:
            Path(self._root + path).unlink(missing_ok=True)
        for path in sorted(prune, reverse=True):
            with contextlib.suppress(OSError):
                Path(self._root + path, ".lock").unlink(missing_ok=True)
                os.rmdir(self._root + path)
        for path in make:
            os.makedirs(self._root + path, exist_ok=True)

    def find(self, key: str) -> JobState | None:
        return _state(self._workspace / "jobs" / key)

    def start(
        self,
        key: str,
        words: list[str],
        folder: str,
        variables: Mapping[str, str],
        requirements: Mapping[str, str] | None,
        terminals: Sequence[list[int] | None],
    ) -> None:
        """With no `requirements`, the job runs on the Python that runs this."""
        job = self._workspace / "jobs" / key
        shutil.rmtree(job, ignore_errors=True)
        job.mkdir()

        def become_job() -> None:
            python = sys.executable
            if requirements is not None:
                spare_pip = self._workspace / "pip"
                python = environment.prepare(self._home / "environments", requirements, spare_pip)
            environ = {**os.environ, **variables}
            environ["PATH"] = f"{os.path.dirname(python)}:{os.environ.get('PATH', os.defpath)}"
            paths = (variables["PYTHONPATH"], os.getenv("PYTHONPATH"))
            environ["PYTHONPATH"] = ":".join(filter(None, paths))
            environ["PWD"] = self._root + folder
            os.chdir(environ["PWD"])
            os.execve(python, [python, *words], environ)

        with open(job / "alive", "w") as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
            os.set_inheritable(alive.fileno(), True)  # The lock outlives a killed supervisor.
            supervisor.detach(job, terminals, become_job)

    def attach(self, key: str, terminals: Sequence[int]) -> None:
        """The streams in `terminals` get only the end of what the job has written so far."""
        self._job = self._workspace / "jobs" / key
        self._output = (self._job / "output").open("rb")
        self._terminals = terminals
        self._recent = os.fstat(self._output.fileno()).st_size - _SCROLLBACK

    def exchange(self, signals: Sequence[int], typed: str) -> Update:
        """Forwards signals and input, and waits a moment for output."""
        taken = self._feed(typed.encode("latin-1")) if typed else 0
        if signals:
            with (
                contextlib.suppress(FileNotFoundError),
                open(self._job / "signals", "a") as file,
            ):
                file.writelines(f"{number}\n" for number in signals)
        deadline = time.monotonic() + (0 if taken else 0.2)
        while True:
            running = _is_running(self._job)  # Checked first, so that no last output is missed.
            output = self._read()
            if output or not running or time.monotonic() >= deadline:
                ended = not (running or output)
                return Update(
                    output=output, input_taken=taken, ended=ended, status=_status(self._job)
                )
            time.sleep(0.02)

    def _feed(self, data: bytes) -> int:
        try:
            pipe = os.open(self._job / "input", os.O_WRONLY | os.O_NONBLOCK)
            try:
                taken = os.write(pipe, data)
            finally:
                os.close(pipe)
        except OSError:  # The pipe is full, or the job has ended.
            return 0
        (self._job / "taken").write_text(str(_number(self._job / "taken") + taken))
        return taken

    def _read(self) -> list[tuple[int, str]]:
        records, size = [], 0
        while size < 1 << 20 and (line := self._output.readline()):
            if not line.endswith(b"\n"):  # It is being written.
                self._output.seek(-len(line), os.SEEK_CUR)
                break
            with contextlib.suppress(ValueError):  # A full disk cut it short.
                stream, text = json.loads(line)
                if stream not in self._terminals or self._output.tell() > self._recent:
                    records.append((stream, text))
                    size += len(text)
        return records

    def forget(self) -> None:
        """From now on the same command starts a new job."""
        (self._job / "output").unlink(missing_ok=True)


def _state(job: Path) -> JobState | None:
    if not (job / "output").exists():
        return None
    began = (job / "alive").stat().st_mtime_ns
    return JobState(began=began, running=_is_running(job), input_taken=_number(job / "taken"))


def _is_running(job: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), open(job / "alive") as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return not (job / "status").exists()
    return False


def _status(job: Path) -> int | None:
    return _number(job / "status") if (job / "status").exists() else None


def _number(path: Path) -> int:
    try:
        return int(path.read_text())
    except (FileNotFoundError, ValueError):
        return 0


def serve() -> None:
    agent = Agent()
    print(READY, flush=True)
    for line in sys.stdin.buffer:
        method, arguments = json.loads(line)
        try:
            answer = {"value": getattr(agent, method)(*arguments)}
        except OSError as error:
            answer = {"error": f"{error.strerror}: {error.filename}"}
        print(json.dumps(answer), flush=True)
