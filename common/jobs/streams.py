"""Connects this terminal to a job: its output, its input and its signals."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator

from common.base import console
from common.jobs.connection import Connection
from common.jobs.records import Record
from common.jobs.remote.agent import ACTIVE, Agent, JobState
from common.jobs.remote.job_folder import END_OF_INPUT

_STDIN, _STDOUT, _STDERR = range(3)
_STOPS = (signal.SIGINT, signal.SIGTERM)  # Not SIGHUP: a closed terminal leaves the job running.
_SCROLLBACK = 1 << 15  # Bytes of earlier output to show on a terminal. A file gets all of it.


def terminal_sizes() -> list[list[int] | None]:
    """The rows and columns of each standard stream that is a terminal."""
    return [list(os.get_terminal_size(s))[::-1] if os.isatty(s) else None for s in range(3)]


def print_log(connection: Connection, record: Record) -> None:
    """Prints all that the job has written so far, on either stream, to stdout."""
    root = os.fsencode(connection.root(record.id) + "/")
    offset, size = 0, connection.call(Agent.state, record.id)["log_size"]
    while offset < size:
        update = connection.call(Agent.exchange, record.id, offset, [], "")
        for stream, text in update["output"]:
            data = text.encode("latin-1")
            sys.stdout.buffer.write(data if stream == _STDOUT else data.replace(root, b"/"))
        offset = update["offset"] if update["offset"] > offset else size


class Streams:
    def __init__(self, connection: Connection, record: Record, job: JobState, has_input: bool):
        self._connection, self._record, self.job = connection, record, job
        self._root = os.fsencode(connection.root(record.id) + "/")
        self._signals: list[int] = []
        self._forwarded = 0
        self._offset = max(job["log_size"] - _SCROLLBACK, 0) if os.isatty(_STDOUT) else 0
        self._typed, self._has_input = b"", has_input
        # A file or a pipe offers again what the job has already read.
        self._to_skip = 0 if os.isatty(_STDIN) else job["input_taken"]
        self.ended = False  # Whether the job has ended, and all its output has been printed.
        self.wants_to_leave = False

    @property
    def stop_is_pending(self) -> bool:
        return self._forwarded < len(self._signals)

    @contextlib.contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._on_signal) for number in _STOPS}
        before[signal.SIGQUIT] = signal.signal(signal.SIGQUIT, self._on_quit)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signals.append(number)
        if len(self._signals) > 3 or (self.ended and len(self._signals) > 1):
            raise KeyboardInterrupt

    def _on_quit(self, number: int, frame: object) -> None:
        self.wants_to_leave = True

    def skip_earlier_output(self) -> None:
        self._offset = self.job["log_size"]

    def send(self, number: int) -> None:
        """Sends a signal at the next exchange. The third signal kills the job."""
        self._signals.append(number)

    def exchange(self) -> None:
        """Forwards signals and input, and prints new output. This takes a fraction of a second."""
        signals = self._signals[self._forwarded :]
        signals_to_send: list[int] = (
            [signal.SIGKILL] if signals and len(self._signals) > 2 else list(signals[:1])
        )
        if signals and not self._forwarded and not self.ended:
            console.say(f"\nStopping job {self._record.name}. Two more Ctrl-C kill it.")
        if self._read_input():
            signals_to_send.append(END_OF_INPUT)
        typed = self._typed.decode("latin-1")
        update = self._connection.call(
            Agent.exchange, self._record.id, self._offset, signals_to_send, typed
        )
        self._forwarded += len(signals)
        self._typed = self._typed[update["input_taken"] :]
        self.ended = update["job"]["state"] not in ACTIVE and update["offset"] == self._offset
        self.job, self._offset = update["job"], update["offset"]
        for stream, text in update["output"]:
            data = text.encode("latin-1")
            if stream == _STDOUT:
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            else:
                with console.unless_gone():  # Tracebacks and advice should name local files.
                    sys.stderr.buffer.write(data.replace(self._root, b"/"))
                    sys.stderr.flush()

    def _read_input(self) -> bool:
        """Returns True once, at the end of the input."""
        while self._has_input and not self._typed:
            try:
                if os.isatty(_STDIN) and os.tcgetpgrp(_STDIN) != os.getpgrp():
                    break  # Reading would suspend a command that runs in the background.
                if not select.select([_STDIN], [], [], 0)[0]:
                    break
                data = os.read(_STDIN, 1 << 16)
            except OSError:  # nohup makes stdin unreadable.
                data = b""
            self._typed, self._to_skip = data[self._to_skip :], max(self._to_skip - len(data), 0)
            if not data:
                self._has_input = False
                return True
        return False
