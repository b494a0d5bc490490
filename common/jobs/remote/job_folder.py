"""A job's folder, through which it communicates with any number of logins.

files/        the snapshot: /home/me/a.py is files/home/me/a.py
job.json      the `Task`
program.py    this package as one program, which runs `supervisor.main`
alive         locked while the job runs on this host, so that no process ID needs to be trusted
began         present once the environment is ready
queued        the scheduler's name, and its ID for the job
output        a JSON line, [stream, text], for each chunk that the job wrote
input         a named pipe, which is the job's stdin
taken         the number of bytes that were written to that pipe
signals       a line for each signal that the user sends; 0 ends the input
attempts      the job's exit status each time that the scheduler ended it
status        the job's final exit status
reserve       space that is freed when the job ends, so that a full disk has room for its error
"""

import contextlib
import json
import os
import select
import shutil
import subprocess
import termios
import tty
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

END_OF_INPUT = 0
_RESERVE = 1 << 20  # In bytes.
_CHUNK = 1 << 15


class Task(TypedDict):
    name: str
    words: list[str]  # What follows `python`.
    folder: str  # The working folder, in the snapshot.
    variables: dict[str, str]
    requirements: dict[str, str] | None  # With None, the job runs on the agent's own Python.
    terminals: list[list[int] | None]  # The size of each standard stream that is a terminal.
    has_input: bool
    submit_options: list[str] | None  # With None, the job is not queued.
    gpus: int | None  # The number to ask the scheduler for. None is one, if the cluster has any.
    afterwards: list[str]  # What follows `python` in a command to run when a queued job ends.


def create(folder: Path, task: Task, program: str) -> None:
    (folder / "job.json").write_text(json.dumps(task))
    (folder / "program.py").write_text(program)
    (folder / "reserve").write_bytes(os.urandom(_RESERVE))  # A disk may compress zeros.
    for name in ("signals", "attempts"):  # Each gets its disk block while there is one.
        (folder / name).write_text("\n")
    os.mkfifo(folder / "input")


def environ(python: str, task: Task) -> dict[str, str]:
    variables = {**os.environ, **task["variables"], "PWD": task["folder"]}
    variables["PATH"] = f"{os.path.dirname(python)}:{variables.get('PATH', os.defpath)}"
    paths = (task["variables"]["PYTHONPATH"], os.getenv("PYTHONPATH"))
    return variables | {"PYTHONPATH": ":".join(filter(None, paths))}


def numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except FileNotFoundError:
        return []


def append(path: Path, number: int) -> None:
    with path.open("a") as file:
        file.write(f"{number}\n")


class Recorder:
    """Writes what a process prints to the log. A full disk never stops that process."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._log = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
        self._unwritten: list[bytes] = []
        self._has_failed = False
        self._seen = 0  # The number of lines of `signals` that have been passed on.
        self.readers: dict[int, Callable[[bytes], object]] = {}  # What to do with each input.

    def stream(self, number: int, size: list[int] | None = None) -> int:
        """Returns a descriptor to use as stdout or stderr. With a size, it is a terminal."""
        ours, theirs = os.openpty() if size else os.pipe()
        if size:
            tty.setraw(theirs)
            termios.tcsetwinsize(theirs, (size[0], size[1]))
        self.readers[ours] = lambda chunk: self._record(number, chunk)
        return theirs

    def say(self, message: str) -> None:
        self._record(2, os.fsencode(message + "\n"))

    def follow(self, process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
        """Yields the user's new signals, several times a second, until the process ends."""
        while process.poll() is None:
            new = numbers(self._folder / "signals")[self._seen :]
            self._seen += len(new)
            self._relay(0.2)
            yield new
        for _ in range(128):  # Drains the pipes. A child that lives on could write forever.
            if not self._relay(0.02):
                break

    def finish(self, status: int) -> None:
        is_full = self._has_failed or shutil.disk_usage(self._folder).free < _RESERVE
        (self._folder / "reserve").unlink(missing_ok=True)
        (self._folder / "status.partial").write_text(str(status))
        self._flush()
        if is_full:
            self.say(
                f"The disk that holds {self._folder.parents[1]} on {os.uname().nodename} filled up "
                "while the job ran. Free some space there. `python -m common.jobs remove NAME` "
                "deletes an old job's files."
            )
        (self._folder / "status.partial").replace(self._folder / "status")

    def _relay(self, seconds: float) -> bool:
        ready, _, _ = select.select(list(self.readers), [], [], seconds)
        for source in ready:
            with contextlib.suppress(BlockingIOError):
                if chunk := os.read(source, _CHUNK):
                    self.readers[source](chunk)
        return bool(ready)

    def _record(self, stream: int, chunk: bytes) -> None:
        self._unwritten.append(json.dumps([stream, chunk.decode("latin-1")]).encode() + b"\n")
        self._flush()
        while sum(map(len, self._unwritten[1:])) > _RESERVE // 2:  # The end matters most.
            del self._unwritten[1]  # The first one may be half written.

    def _flush(self) -> None:
        try:
            while self._unwritten:
                written = os.write(self._log, self._unwritten[0])
                self._unwritten[:1] = filter(None, [self._unwritten[0][written:]])
        except OSError:
            self._has_failed = True
