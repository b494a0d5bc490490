"""Turns signals and the time limit into requests to save, which a loop handles between steps."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

from common.base import command, console

# Grid Engine sends this before it suspends a job: save, and continue.
SUSPENSION = signal.SIGUSR1
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
OUT_OF_TIME, SAVE_DUE = -1, -2  # Requests that are not signals.


class Requests:
    """The signal or the time limit that the loop has yet to handle."""

    def __init__(self, max_minutes: float):
        self._signal = 0
        self._deadline = time.monotonic() + (60 * max_minutes or math.inf)

    def pending(self) -> int:
        """The most urgent request, or 0."""
        late = self._signal not in STOPS and time.monotonic() > self._deadline
        return OUT_OF_TIME if late else self._signal

    def take(self) -> int:
        """Like `pending`, but it clears a suspension warning, which needs only one save."""
        request = self.pending()
        if request == SUSPENSION == self._signal:
            self._signal = 0
        return request

    def note(self, number: int, frame: object) -> None:
        if self._signal not in STOPS:
            self._signal = number


def survive_suspension_warnings() -> None:
    """Outside the loop there is nothing to save, but by default the signal ends the process."""
    signal.signal(SUSPENSION, lambda number, frame: None)


@contextlib.contextmanager
def handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = {SUSPENSION, *STOPS} if on_main_thread else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
        numbers.discard(signal.SIGHUP)
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextlib.contextmanager
def deferred(max_minutes: float) -> Iterator[Requests]:
    requests = Requests(max_minutes)
    with handled_by(requests.note):
        yield requests


def must_stop(requests: set[int], step: int, finished: bool) -> bool:
    """Call this once `step` is saved. A signal to stop exits, with 128 plus its number."""
    for number in requests.intersection(STOPS):
        name = signal.Signals(number).name
        console.say(f"Saved step {step} on {name}. To resume: {command.to_resume()}")
        raise SystemExit(128 + number)
    if SUSPENSION in requests:
        console.say(f"Saved step {step} on {SUSPENSION.name}, and continuing.")
    if OUT_OF_TIME in requests and not finished:
        console.say(f"Saved step {step} at --max_minutes. To resume: {command.to_resume()}")
    return OUT_OF_TIME in requests
