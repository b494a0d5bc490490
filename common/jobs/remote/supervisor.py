"""Starts a job apart from any login, and passes the user's input and signals to it."""

import contextlib
import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
import termios
from collections.abc import Callable
from pathlib import Path

from common.jobs.remote import batch, environment, job_folder, schedulers
from common.jobs.remote.job_folder import Recorder, Task


def start(folder: Path, task: Task, loader: str) -> None:
    """`loader` is source code that loads this package under the name `package`."""
    task["variables"].setdefault("HOME", str(Path.home()))  # Grid Engine would reset it.
    job_folder.create(folder, task, f"{loader}\npackage.supervisor.main()\n")
    with open(folder / "alive", "w") as alive:
        fcntl.flock(alive, fcntl.LOCK_EX)
        (folder / "output").touch()
        subprocess.Popen(
            _command(sys.executable, folder, "supervise"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[alive.fileno()],  # The job inherits the lock, in case its supervisor dies.
            start_new_session=True,
        )


def main() -> None:
    folder, role = Path(sys.argv[0]).parent, sys.argv[1]
    task = json.loads((folder / "job.json").read_text())
    if role == "supervise":
        _supervise(folder, task)
    elif role == "begin":
        _begin(folder, task)
    else:
        sys.exit(batch.run(folder, task, schedulers.BY_NAME[role]))


def _command(python: str, folder: Path, role: str) -> list[str]:
    return [python, "-P", str(folder / "program.py"), role]


def _supervise(folder: Path, task: Task) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # The job must not inherit an ignored signal.
        signal.signal(number, lambda *_: None)
    recorder = Recorder(folder)
    stdin, end_input = _input(folder, recorder, is_terminal=bool(task["terminals"][0]))
    process = subprocess.Popen(
        _command(sys.executable, folder, "begin"),
        stdin=stdin if task["has_input"] else subprocess.DEVNULL,
        stdout=recorder.stream(1, task["terminals"][1]),
        stderr=recorder.stream(2, task["terminals"][2]),
        close_fds=False,
        process_group=0,
    )
    for numbers in recorder.follow(process):
        for sent in numbers:
            with contextlib.suppress(OSError):
                if sent == job_folder.END_OF_INPUT:
                    end_input()
                else:
                    os.killpg(process.pid, sent)
    if not (folder / "queued").exists():
        recorder.finish(process.returncode)


def _input(folder: Path, recorder: Recorder, is_terminal: bool) -> tuple[int, Callable[[], object]]:
    """Returns the job's stdin, and a function that ends it."""
    reader = os.open(folder / "input", os.O_RDONLY | os.O_NONBLOCK)
    writer = open(folder / "input", "wb")  # noqa: SIM115 (It keeps the pipe open between logins.)
    if not is_terminal:
        os.set_blocking(reader, True)
        return reader, writer.close
    keyboard, terminal = os.openpty()
    modes = termios.tcgetattr(terminal)
    modes[3] &= ~termios.ECHO  # The user's own terminal has shown what was typed.
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    os.set_blocking(keyboard, False)
    recorder.readers[reader] = lambda typed: os.write(keyboard, typed)
    return terminal, lambda: os.write(writer.fileno(), b"\x04")  # Ctrl-D.


def _begin(folder: Path, task: Task) -> None:
    """Prepares the environment, and then becomes the job or queues it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    options, gpus, python = task["submit_options"], task["gpus"], sys.executable
    os.chdir(folder)
    try:
        scheduler = None if options is None else schedulers.find()
        if gpus is None:
            gpus = 1 if scheduler and scheduler.gpu_resource() else 0
        if task["requirements"] is not None:  # It is built here, as a node may have no network.
            python = environment.prepare(folder.parents[1], task["requirements"], gpus > 0)
        if not scheduler:
            Path("began").touch()
            os.chdir(task["folder"])
            os.execve(python, [python, *task["words"]], job_folder.environ(python, task))
        command = shlex.join(_command(python, folder, scheduler.name))
        # A scheduler's warning may come before Python has started.
        Path(schedulers.SCRIPT).write_text(f"#!/bin/sh\ntrap '' USR1 USR2\nexec {command}\n")
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # It would look like the scheduler's grant.
        job = scheduler.submit(task["name"], gpus, options or ())
    except schedulers.Refused as error:
        sys.exit(f"Error: The job was not queued on {os.uname().nodename}.\n{error}")
    Path("queued.partial").write_text(json.dumps([scheduler.name, job]))
    os.replace("queued.partial", "queued")
