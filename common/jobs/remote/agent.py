"""Serves the user's calls, one JSON line each, for as long as one login lasts.

~/.tf-recipes/environments/     shared by all jobs
~/.tf-recipes/pip/              the user's own pip, if this Python has none
~/.tf-recipes/jobs/ID/          one for each job, as `job_folder` describes
"""

import contextlib
import errno
import fcntl
import importlib.util
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from common.jobs.remote import environment, files, job_folder, schedulers, supervisor
from common.jobs.remote.files import Stamp
from common.jobs.remote.job_folder import Task

READY = "tf-recipes agent ready"
ACTIVE = ("starting", "queued", "running")
ENDED = ("finished", "failed", "stopped", "cut off")
MISSING = "missing"  # The job never started, or its folder was deleted.
_ASK_SCHEDULER_EVERY = 10  # Seconds.


class Host(TypedDict):
    home: str  # The absolute path of ~/.tf-recipes.
    rsync_home: str  # The same, but relative: versions of rsync disagree on spaces in a path.
    has_rsync: bool
    has_ensurepip: bool
    missing: list[str]  # Modules that this Python would need to run a job itself.


class Listing(TypedDict):
    changed: dict[str, Stamp]  # Since the last listing.
    gone: list[str]
    runs: dict[str, str]  # The ID of each run folder.


class JobState(TypedDict):
    state: str  # One of ACTIVE or ENDED, or MISSING.
    status: int | None
    detail: str  # What the scheduler says.
    input_taken: int  # In bytes, since the job began.
    log_size: int


class Update(TypedDict):
    job: JobState
    output: list[tuple[int, str]]
    offset: int  # Where in the log the next output begins.
    input_taken: int  # In bytes, during this call.


class Agent:
    def __init__(self) -> None:
        self._home = Path.home().resolve() / ".tf-recipes"
        self._listed: dict[str, dict[str, Stamp]] = {}
        self._asked: dict[str, tuple[float, str, str]] = {}  # The scheduler's last answers.

    def open(self, modules: Sequence[str]) -> Host:
        self._home.mkdir(mode=0o700, exist_ok=True)
        self._home.chmod(0o700)  # No other user of this host may read a job's files.
        relative, self._home = os.path.relpath(self._home), self._home.resolve()
        return Host(
            home=str(self._home),
            rsync_home=relative,
            has_rsync=bool(shutil.which("rsync")),
            has_ensurepip=environment.has_ensurepip(),
            missing=[module for module in modules if not importlib.util.find_spec(module)],
        )

    def _folder(self, job: str) -> Path:
        return self._home / "jobs" / job

    def _root(self, job: str) -> str:
        return f"{self._folder(job)}/files"

    def existing(self, paths: Sequence[str]) -> list[str]:
        """Returns the paths that exist on this host, outside any snapshot."""
        return [path for path in paths if os.path.exists(os.path.expanduser(path))]

    def build(
        self,
        job: str,
        folders: Sequence[str],
        links: Mapping[str, str],
        sources: Mapping[str, tuple[str, Stamp, bool]],
    ) -> list[str]:
        """Begins a snapshot. Returns the files that it could take from earlier jobs.

        `sources` gives each file's earlier job, its stamp there, and whether it may be shared.
        """
        root, reused = self._root(job), []
        for path in folders:
            os.makedirs(root + path, exist_ok=True)
        for path, text in links.items():
            os.symlink(text, root + path)
        others = {other for other, _, _ in sources.values()}
        ended = {other for other in others if (self._folder(other) / "status").exists()}
        for path, (other, expected, share) in sources.items():
            source = self._root(other) + path
            is_final = other in ended or files.is_read_only(source)
            if files.reuse(source, expected, root + path, share and is_final):
                reused.append(path)
        return reused

    def set_modes(self, job: str, modes: Mapping[str, int]) -> None:
        for path, mode in modes.items():
            os.chmod(self._root(job) + path, mode)

    def listing(self, job: str, whole: bool) -> Listing:
        root, before = self._root(job), {} if whole else self._listed[job]
        now = self._listed[job] = dict(files.listing(root))
        folders = [path.removesuffix("/run.json") for path in now if path.endswith("/run.json")]
        return Listing(
            changed={path: stamp for path, stamp in now.items() if before.get(path) != stamp},
            gone=list(before.keys() - now.keys()),
            runs={f: run for f in folders if (run := files.run_id(root + f)) is not None},
        )

    def shared(self, job: str, paths: Sequence[str]) -> list[str]:
        """Returns those of the job's files that it shares with other jobs."""
        root = self._root(job)
        return [p for p in paths if files.is_read_only(root + p) and os.stat(root + p).st_nlink > 1]

    def remove_files(self, job: str, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(self._root(job) + path)

    def remove(self, job: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._folder(job))

    def start(self, job: str, task: Task, loader: str) -> None:
        supervisor.start(self._folder(job), task, loader)

    def state(self, job: str) -> JobState:
        folder = self._folder(job)
        if not (folder / "output").exists():
            return JobState(state=MISSING, status=None, detail="", input_taken=0, log_size=0)
        state, detail = self._activity(job)  # This comes first, so that no status is missed.
        os.listdir(folder)  # A network disk then notices the files that another host has made.
        statuses = job_folder.numbers(folder / "status")
        if statuses or not state:
            if any(job_folder.numbers(folder / "signals")):
                state = "stopped"
            elif statuses:
                state = "finished" if statuses == [0] else "failed"
            else:
                state = "cut off"
        return JobState(
            state=state,
            status=statuses[0] if statuses else None,
            detail=detail,
            input_taken=sum(job_folder.numbers(folder / "taken")),
            log_size=(folder / "output").stat().st_size,
        )

    def _activity(self, job: str) -> tuple[str, str]:
        """Returns one of ACTIVE or an empty string, and what the scheduler says."""
        folder = self._folder(job)
        with open(folder / "alive") as alive:
            try:
                fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return "running" if (folder / "began").exists() else "starting", ""
        if not (folder / "queued").exists():
            return "", ""
        name, number = json.loads((folder / "queued").read_text())
        due, state, reason = self._asked.get(job, (0.0, "queued", ""))
        if time.monotonic() > due and not (folder / "status").exists():
            try:
                state, reason = schedulers.BY_NAME[name].state(number)
            except schedulers.Refused:  # Jobs keep running while the scheduler is down.
                reason = "the scheduler does not answer"
            self._asked[job] = (time.monotonic() + _ASK_SCHEDULER_EVERY, state, reason)
        if not state:
            with contextlib.suppress(OSError):
                reason = (folder / schedulers.LOG).read_text(errors="replace").strip()[-300:]
        return state, f"{name} job {number}" + (f": {reason}" if reason else "")

    def exchange(self, job: str, offset: int, signals: Sequence[int], typed: str) -> Update:
        """Forwards signals and input, and waits a moment for output."""
        taken = self._feed(job, typed.encode("latin-1")) if typed else 0
        for number in signals:
            self._signal(job, number)
        deadline = time.monotonic() + (0 if taken else 0.2)
        while True:
            state = self.state(job)  # This comes first, so that no last output is missed.
            output, end = self._read(job, offset)
            if output or state["state"] not in ACTIVE or time.monotonic() >= deadline:
                return Update(job=state, output=output, offset=end, input_taken=taken)
            time.sleep(0.05)

    def _signal(self, job: str, number: int) -> None:
        """A job that waits in a queue is cancelled. One that runs gets the time to save."""
        folder = self._folder(job)
        if (folder / "status").exists():
            return
        job_folder.append(folder / "signals", number)
        if number != job_folder.END_OF_INPUT and (folder / "queued").exists():
            name, queued = json.loads((folder / "queued").read_text())
            scheduler = schedulers.BY_NAME[name]
            state, _ = scheduler.state(queued)
            if state == "queued" or (state and number == signal.SIGKILL):
                scheduler.cancel(queued)
                self._asked.pop(job, None)

    def _feed(self, job: str, data: bytes) -> int:
        folder, taken = self._folder(job), 0
        with contextlib.suppress(OSError):  # The pipe is full, or the job has ended.
            with open(os.open(folder / "input", os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as pipe:
                taken = pipe.write(data) or 0
            (folder / "taken").write_text(str(sum(job_folder.numbers(folder / "taken")) + taken))
        return taken

    def _read(self, job: str, offset: int) -> tuple[list[tuple[int, str]], int]:
        records = []
        # A network disk shows another host's writes only when the file is opened again.
        with (
            contextlib.suppress(FileNotFoundError),
            open(self._folder(job) / "output", "rb") as log,
        ):
            log.seek(offset)
            for line in log.readlines(1 << 20):
                if line.endswith(b"\n"):  # Otherwise it is still being written.
                    offset += len(line)
                    with contextlib.suppress(ValueError):  # The offset was inside a line.
                        records.append(json.loads(line))
        return records, offset


def serve() -> None:
    agent = Agent()
    print(READY, flush=True)
    for line in sys.stdin.buffer:
        method, arguments = json.loads(line)
        try:
            answer = {"value": getattr(agent, method)(*arguments)}
        except schedulers.Refused as error:
            answer = {"error": str(error)}
        except OSError as error:
            answer = {"error": f"{error.strerror}: {error.filename or '~/.tf-recipes'}"}
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                answer = {"error": "The disk that holds ~/.tf-recipes is full. Free some space."}
        print(json.dumps(answer), flush=True)
