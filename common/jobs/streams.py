"""Connects this terminal to a job on the remote host: its output, its input and its signals."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator

from common.base import console
from common.jobs.connection import Connection
from common.jobs.remote.agent import Agent
from common.jobs.remote.supervisor import END_OF_INPUT

_STDIN, _STDOUT, _STDERR = range(3)
_STOPS = (signal.SIGINT, signal.SIGTERM)  # Not SIGHUP: a closed terminal leaves the job running.


def terminal_sizes() -> list[list[int] | None]:
    """The rows and columns of each standard stream that is a terminal."""
    return [list(os.get_terminal_size(s))[::-1] if os.isatty(s) else None for s in range(3)]


class Streams:
    def __init__(self, connection: Connection, mirror: str):
        self._connection, self._mirror = connection, os.fsencode(mirror + "/")
        self._signals: list[int] = []
        self._forwarded = 0
        self._typed, self._to_skip, self._has_input = b"", 0, True
        self.ended = False
        self.status: int | None = None

    @property
    def stop_is_pending(self) -> bool:
        return self._forwarded < len(self._signals)

    @contextlib.contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._on_signal) for number in _STOPS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signals.append(number)
        if len(self._signals) > 3 or (self.ended and len(self._signals) > 1):
            raise KeyboardInterrupt

    def attach(self, key: str, taken: int) -> None:
        """The job has read `taken` bytes of input. A file or a pipe offers those again."""
        self._connection.call(Agent.attach, key, [s for s in (_STDOUT, _STDERR) if os.isatty(s)])
        self._to_skip = 0 if os.isatty(_STDIN) else taken

    def exchange(self) -> None:
        """Forwards signals and input, and prints new output. This takes a fraction of a second."""
        signals = self._signals[self._forwarded :]
        signals_to_send: list[int] = (
            [signal.SIGKILL] if signals and len(self._signals) > 2 else list(signals[:1])
        )
        if signals and not self._forwarded and not self.ended:
            console.say(
                f"\nStopping the job on {self._connection.host.name}. Two more Ctrl-C kill it."
            )
        if self._read_input():
            signals_to_send.append(END_OF_INPUT)
        update = self._connection.call(
            Agent.exchange, signals_to_send, self._typed.decode("latin-1")
        )
        self._forwarded += len(signals)
        self._typed = self._typed[update["input_taken"] :]
        self.ended, self.status = update["ended"], update["status"]
        for stream, text in update["output"]:
            data = text.encode("latin-1")
            if stream == _STDOUT:
                sys.stdout.buffer.write(data)
                sys.stdout.flush()
            else:
                with console.unless_gone():  # Tracebacks and advice should name local files.
                    sys.stderr.buffer.write(data.replace(self._mirror, b"/"))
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
