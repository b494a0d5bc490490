"""How training is going: the loss, the pace, and where the time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator

import numpy as np

from common.base import console
from common.hardware.step import TrainStep
from common.training.progress import Progress
from common.training.summaries import Summaries

PROOF_STEPS = 10
STARVED = 0.2  # Above this share of time spent waiting for input, say what to do.


class Meter:
    """Reads the loss only about once a second, since each reading waits for the device."""

    def __init__(self, step: TrainStep, summaries: Summaries, steps: range, unit: str):
        self._step, self._summaries, self._steps, self._unit = step, summaries, steps, unit
        self._progress = Progress(steps.start, steps.stop, unit)
        self._interval = 4.0 if step.hardware.remote else 1.0
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._read_at = self._started = time.monotonic()
        self._busy = self._items = self._first_step = 0.0
        self._proved = False

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - started

    def is_due(self, step: int) -> bool:
        early = step - self._steps.start in (1, 1 + PROOF_STEPS)
        return early or time.monotonic() - self._read_at >= self._interval

    def read(self, step: int) -> np.ndarray:
        """Shows the steps since the last reading. Returns their losses' sum and number."""
        total, count = totals = self._step.collect()
        before, self._busy = self._busy, self._step.seconds + self._seconds["input"]
        loss, pace = total / max(count, 1), count / (self._busy - before)
        scalars = {"loss": loss, f"{self._unit}_per_second": pace}
        if step == self._steps.start + 1:  # That one compiled the graph: leave it out.
            self._first_step, self._seconds["input"] = self._step.seconds, 0.0
            self._busy = self._step.seconds
            scalars = {"loss": loss}
        else:
            self._items += count
        with self.timing("saving"):
            scalars["learning_rate"] = self._step.learning_rate
            self._summaries.scalars("train", step, scalars)
        self._progress.update(step, loss, pace)
        if not self._proved and step >= min(self._steps.start + 1 + PROOF_STEPS, self._steps.stop):
            self._prove()
        self._read_at = time.monotonic()
        return totals

    def timings(self) -> dict[str, float]:
        """For this process's steps. The pace leaves out the first step, evaluation and saving."""
        busy = max(self._busy - self._first_step, 1e-9)
        seconds = time.monotonic() - self._started
        return {
            "seconds": seconds,
            "first_step_seconds": self._first_step,
            f"{self._unit}_per_second": self._items / busy,
            "input_share": min(self._seconds["input"] / busy, 1.0),
            "saving_share": self._seconds["saving"] / seconds,
        }

    def _prove(self) -> None:
        """Reports what TensorFlow really did, which need not be what it was asked to do."""
        self._proved = True
        weights = self._step.model.trainable_variables[0].value
        copies = self._step.hardware.strategy.experimental_local_results(weights)
        waiting = self.timings()["input_share"]
        console.say(
            f"Weights on {', '.join(_short(copy.device) for copy in copies)}; step on "
            f"{_short(self._step.device)}{' and its mirrors' if len(copies) > 1 else ''}; "
            f"{waiting:.0%} of the time spent waiting for input."
        )
        if waiting > STARVED:
            console.warn(
                "the device is starved of input. Move work out of the batch function, to before "
                "training or into the model, or give this job more cores."
            )

    def close(self) -> None:
        self._progress.close()


def _short(device: str) -> str:
    return device.removeprefix("/job:localhost/replica:0/task:0/device:").replace("/replica:0", "")
