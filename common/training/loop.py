"""All that happens between two training steps: feeding, reporting, saving and stopping."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from common.base import console
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.hardware.prefetch import prefetched
from common.hardware.saver import Saver
from common.hardware.step import Placed, TrainStep
from common.training import signals
from common.training.checkpoints import Checkpoint
from common.training.folder import RunFolder
from common.training.meter import Meter
from common.training.summaries import Summaries

Metrics = dict[str, float]


@dataclasses.dataclass
class State:
    """What a checkpoint holds besides variables."""

    step: int = 0
    train_loss: float | None = None  # The mean over the steps between the last two evaluations.
    train_totals: tuple[float, float] = (0.0, 0.0)  # The sum and the count of the losses since.
    validation: Metrics | None = None  # The latest.
    best_loss: float | None = None
    best_step: int = 0


class Loop:
    def __init__(
        self, settings: RunSettings, folder: RunFolder, step: TrainStep, summaries: Summaries
    ):
        self._settings, self._folder, self._step = settings, folder, step
        self._summaries, self._hosts = summaries, step.hardware.hosts
        self._saver = Saver(step.variables)
        self.state = State()
        self.evaluation_due = self.finished = False
        self.timings: Metrics = {}
        if folder.checkpoints.paths():
            checkpoint = folder.checkpoints.latest()
            self._saver.restore(checkpoint.values)
            self.state = State(**checkpoint.progress)

    def batches(
        self,
        batch_at: Callable[[int], Any],
        total_steps: int,
        evaluate_every: int,
        unit: str,
        until: Callable[[Metrics], bool] | None,
    ) -> Iterator[Placed]:
        state, settings = self.state, self._settings

        def is_done() -> bool:
            reached = until and state.validation and until(state.validation)
            return state.step >= total_steps or bool(until and self._hosts.gather(bool(reached))[0])

        self.finished = is_done()
        if self.finished:
            console.say(f"This run ended at step {state.step}. Raise --train_steps to go on.")
            return
        if state.step:
            console.say(f"Resuming {settings.model_dir} from step {state.step}.")

        steps = range(state.step, total_steps)
        feed = prefetched(lambda i: self._step.place(batch_at(i), settings.seed, i), steps)
        meter = Meter(self._step, self._summaries, steps, unit)
        saved_at = time.monotonic()
        with (
            signals.deferred(settings.max_minutes) as asked,
            contextlib.closing(feed),
            contextlib.closing(meter),
            contextlib.ExitStack() as profiling,
        ):
            while not self.finished:
                with meter.timing("input"):
                    batch = next(feed)
                state.step += 1
                self.evaluation_due = state.step % evaluate_every == 0 or state.step == total_steps
                if settings.profile:
                    self._profile(profiling, steps)
                yield batch._replace(wait=self.evaluation_due)

                request = asked.take()
                if not request and time.monotonic() - saved_at >= settings.checkpoint_secs:
                    request = signals.SAVE_DUE
                requests = set(self._hosts.gather(request)) - {0}  # One host's goes for all.
                if requests or self.evaluation_due or meter.is_due(state.step):
                    self._count(meter.read(state.step))
                if requests or self.evaluation_due:
                    with meter.timing("saving"):
                        self._save()
                    saved_at = time.monotonic()
                self.finished = self.evaluation_due and is_done()
                self.timings = meter.timings()
                if signals.must_stop(requests, state.step, self.finished):
                    break
        self.evaluation_due = False

    def _profile(self, profiling: contextlib.ExitStack, steps: range) -> None:
        first = steps.start + min(10, len(steps) // 2) + 1  # After compilation.
        if self.state.step == first:
            profiling.enter_context(tf.profiler.experimental.Profile(str(self._folder.events)))
        elif self.state.step == first + 10:
            profiling.close()

    def _count(self, totals: np.ndarray) -> None:
        state = self.state
        total, count = np.add(state.train_totals, totals).tolist()
        if not math.isfinite(total):
            raise self._diverged()
        state.train_totals = (total, count)
        if self.evaluation_due:
            state.train_loss, state.train_totals = total / max(count, 1), (0.0, 0.0)

    def _save(self) -> None:
        state, values = self.state, self._saver.snapshot()
        if not all(np.isfinite(value).all() for value in values.values()):
            raise self._diverged()
        self._summaries.flush()
        checkpoint = Checkpoint(values, dataclasses.asdict(state))
        self._folder.checkpoints.save(checkpoint, best=state.best_step == state.step)

    def record_validation(self, metrics: Metrics) -> None:
        state = self.state
        if not math.isfinite(metrics["loss"]):
            raise self._diverged()
        state.validation = metrics
        if state.best_loss is None or metrics["loss"] < state.best_loss:
            state.best_loss, state.best_step = metrics["loss"], state.step

    def _diverged(self) -> UserError:
        return UserError(
            f"The loss or the weights were not finite (NaN) by step {self.state.step}. Earlier "
            f"checkpoints are unharmed.\nRun again with a --learning_rate below "
            f"{self._settings.learning_rate:g}."
        )
