"""Runs a job detached from any login. It communicates through files in the job's folder.

alive     locked while the job runs, so that no process id needs to be trusted
output    a JSON line, [stream, text], for each chunk that the job wrote
input     a named pipe, which is its stdin
signals   a line for each signal to send it; 0 ends its input
status    its exit status
"""

import contextlib
import json
import os
import select
import signal
import sys
import termios
import traceback
import tty
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

END_OF_INPUT = 0
_CHUNK = 1 << 16


def detach(folder: Path, terminals: Sequence[list[int] | None], job: Callable[[], None]) -> None:
    """Calls `job` in a process of its own. It gets a terminal for each stream that has a size."""
    for name in ("output", "signals"):
        (folder / name).touch()
    os.mkfifo(folder / "input")
    reader = os.open(folder / "input", os.O_RDONLY | os.O_NONBLOCK)
    writer = os.open(folder / "input", os.O_WRONLY)  # Keeps the input open between two logins.
    if os.fork():
        os.close(reader)
        os.close(writer)
        return
    try:
        os.setsid()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        _supervise(folder, terminals, job, reader, writer)
    finally:
        os._exit(0)


def _supervise(
    folder: Path,
    terminals: Sequence[list[int] | None],
    job: Callable[[], None],
    reader: int,
    writer: int,
) -> None:
    os.set_blocking(reader, True)
    keyboard, stdin = _keyboard() if terminals[0] else (None, reader)
    (out, stdout), (err, stderr) = _screen(terminals[1]), _screen(terminals[2])
    if not (pid := os.fork()):
        os.close(writer)
        _become(job, (stdin, stdout, stderr))
    with contextlib.suppress(OSError):  # Both set the group, so that no early signal is lost.
        os.setpgid(pid, pid)
    sources = [out, err] if keyboard is None else [out, err, reader]
    ended, status = 0, 0
    with open(folder / "output", "ab", buffering=0) as log, open(folder / "signals") as signals:

        def relay(seconds: float) -> bool:
            ready, _, _ = select.select(sources, [], [], seconds)
            for source in ready:
                chunk = os.read(source, _CHUNK)
                with contextlib.suppress(OSError):  # A full disk must not keep the job from saving.
                    if source == reader and keyboard is not None:
                        os.write(keyboard, chunk)
                    else:
                        record = [1 if source == out else 2, chunk.decode("latin-1")]
                        log.write(json.dumps(record).encode() + b"\n")
            return bool(ready)

        while not ended:
            numbers = [int(line) for line in signals.readlines()]
            relay(0.1)
            for number in numbers:
                with contextlib.suppress(OSError):
                    if number != END_OF_INPUT:
                        os.killpg(pid, number)
                    elif keyboard is None:
                        os.close(writer)
                    else:
                        os.write(keyboard, b"\x04")  # Ctrl-D.
            ended, status = os.waitpid(pid, os.WNOHANG)
        for _ in range(64):  # Drains the pipes. A child that lives on could write forever.
            if not relay(0.02):
                break
    (folder / "status.partial").write_text(str(os.waitstatus_to_exitcode(status)))
    (folder / "status.partial").replace(folder / "status")


def _keyboard() -> tuple[int, int]:
    controller, terminal = os.openpty()
    modes = termios.tcgetattr(terminal)
    modes[3] &= ~termios.ECHO  # The user's own terminal has shown what was typed.
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    os.set_blocking(controller, False)
    return controller, terminal


def _screen(size: list[int] | None) -> tuple[int, int]:
    if size is None:
        return os.pipe()
    controller, terminal = os.openpty()
    tty.setraw(terminal)
    termios.tcsetwinsize(terminal, (size[0], size[1]))
    return controller, terminal


def _become(job: Callable[[], None], streams: Sequence[int]) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        for stream, descriptor in enumerate(streams):
            os.dup2(descriptor, stream)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        job()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except SystemExit as stop:
        print(stop.code, file=sys.stderr, flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
