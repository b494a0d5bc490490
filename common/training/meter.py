"""Measures and reports the training loss, the throughput, and the time spent on input."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence

import numpy as np

from common.base import console
from common.hardware.remote.step import RemoteTrainStep
from common.hardware.step import TrainStep
from common.training.progress import Progress
from common.training.summaries import Summaries

PLACEMENT_STEPS = 10  # After this many steps, report where TensorFlow put the weights and the step.
MAX_INPUT_SHARE = 0.2  # Waiting for input for more of the time than this gives a warning.


class Meter:
    """Reads the loss only every few seconds, since each reading waits for the device."""

    def __init__(
        self,
        step: TrainStep,
        summaries: Summaries,
        steps: range,
        unit: str,
        all_steps: Sequence[TrainStep],  # It includes `step`. The recipe may add more later.
    ):
        self._step, self._summaries, self._steps, self._unit = step, summaries, steps, unit
        self._all_steps = all_steps
        self._progress = Progress(steps.start, steps.stop, unit)
        self._interval = 4.0 if isinstance(step, RemoteTrainStep) or step.hardware.on_gpu else 1.0
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._read_at = self._started = time.monotonic()
        self._busy_seconds = self._items = self._first_step_seconds = 0.0
        self._rows, self._earlier_seconds = step.rows, sum(each.seconds for each in self._all_steps)
        self._has_shown_placement = False

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - started

    def is_due(self, step: int) -> bool:
        early = step - self._steps.start in (1, 1 + PLACEMENT_STEPS)
        return early or time.monotonic() - self._read_at >= self._interval

    def read(self, step: int) -> np.ndarray:
        """Shows the steps since the last reading. Returns the sum and the count of losses."""
        totals = self._step.collect()
        others = [each for each in self._all_steps if each is not self._step]
        for each in others:
            each.collect()
        rows, self._rows = self._step.rows - self._rows, self._step.rows
        items = rows if self._unit == "rows" else totals[1]
        stepping = sum(each.seconds for each in self._all_steps) - self._earlier_seconds
        before, self._busy_seconds = self._busy_seconds, stepping + self._seconds["input"]
        loss = totals[0] / max(totals[1], 1)
        throughput = items / max(self._busy_seconds - before, 1e-9)
        scalars = dict(self._step.means)
        for each in others:
            scalars |= {f"{name}/{each.model.name}": mean for name, mean in each.means.items()}
        if step == self._steps.start + 1:  # The first step includes compilation.
            self._first_step_seconds = self._busy_seconds = stepping
            self._seconds["input"] = 0.0
        else:
            scalars[f"{self._unit}_per_second"] = throughput
            self._items += items
        with self.timing("saving"):
            self._summaries.scalars("train", step, scalars)
        self._progress.update(step, loss, throughput)
        placement_step = min(self._steps.start + 1 + PLACEMENT_STEPS, self._steps.stop)
        if step >= placement_step and not self._has_shown_placement:
            self._show_placement()
        self._read_at = time.monotonic()
        return totals

    def timings(self) -> dict[str, float]:
        """This process's timings. The throughput omits the first step, evaluation and saving."""
        busy = max(self._busy_seconds - self._first_step_seconds, 1e-9)
        seconds = time.monotonic() - self._started
        return {
            "seconds": seconds,
            "first_step_seconds": self._first_step_seconds,
            f"{self._unit}_per_second": self._items / busy,
            "input_share": min(self._seconds["input"] / busy, 1.0),
            "saving_share": self._seconds["saving"] / seconds,
        }

    def _show_placement(self) -> None:
        """Reports what TensorFlow really did, which need not be what it was asked to do."""
        self._has_shown_placement = True
        weights = self._step.model.trainable_variables[0].value
        copies = self._step.hardware.strategy.experimental_local_results(weights)
        waiting = self.timings()["input_share"]
        console.say(
            f"Weights on {', '.join(_short_name(copy.device) for copy in copies)}; step on "
            f"{_short_name(self._step.device)}{' and its mirrors' if len(copies) > 1 else ''}; "
            f"{waiting:.0%} of the time spent waiting for input."
        )
        if any(each.gradients.draws_freely for each in self._all_steps):
            console.warn(
                "the loss draws from tf.random, so resuming the run will change its results. "
                "Use common.nn's normal_noise and Dropout for exact resumes."
            )
        if waiting > MAX_INPUT_SHARE:
            console.warn(
                "the device is waiting for input. Preprocess the data before training or in the "
                "model, not in the batch function or pipeline. Or give this job more cores."
            )

    def close(self) -> None:
        self._progress.close()


def _short_name(device: str) -> str:
    return device.removeprefix("/job:localhost/replica:0/task:0/device:").replace("/replica:0", "")
