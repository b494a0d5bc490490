"""All that happens between two training steps: feeding, reporting, saving and stopping."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from common.base import console
from common.base.backend import Nest, tf
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.hardware import precision
from common.hardware.shards import Placed
from common.hardware.step import TrainStep
from common.training import pipeline, probes, signals
from common.training.checkpoints import Checkpoint, Metrics, State
from common.training.divergence import Watch
from common.training.folder import RunFolder
from common.training.meter import Meter
from common.training.summaries import Summaries
from common.training.variables import Mismatch, Variables


class Loop:
    """One call of `Run.batches`. It resumes from the newest checkpoint."""

    def __init__(
        self,
        settings: RunSettings,
        folder: RunFolder,
        step: TrainStep,
        summaries: Summaries,
        variables: Variables,  # Those of all the run's steps, including `step`.
        number: int,  # How many loops the run has had before.
    ):
        self._settings, self._folder, self._step = settings, folder, step
        self._summaries, self._hosts = summaries, step.hardware.hosts
        self._variables, self._number = variables, number
        self.state = State()
        self.evaluation_due = self.finished = self.was_left = False
        self.timings: Metrics = {}
        # The checkpoint of `_leave`, if it is valid only after a `break` and not an exception.
        self.provisional: Path | None = None
        self._pipeline: pipeline.Pipeline | None = None
        self._position: dict[str, np.ndarray] | None = None
        if folder.checkpoints.paths():
            self._resume(folder.checkpoints.latest())
        self._watch = Watch(self.state)
        self._saved_step = self._reported_step = self.state.step
        self._calls_before = 0
        self._has_diverged = False
        self._some_batch: Nest = None  # For the probes.
        self.first_step = self.state.step

    def _resume(self, checkpoint: Checkpoint) -> None:
        values = dict(checkpoint.values)
        position = {n: values.pop(n) for n in checkpoint.values if n.startswith(pipeline.GROUP)}
        self.state = State(**checkpoint.progress)
        unsaved = self._variables.load(values)
        if self.state.loop < self._number:
            self.state.loop, self.state.sources, self.state.stale = self._number, "", 0
            self.state.first_loss = self.state.first_batch = None
            return
        self._position = position
        for step in unsaved:
            console.warn(f"the checkpoint lacks {step.model.name}, so it starts untrained.")

    def require_same_data(self, batch_at: Callable[[int], Nest], may_change: bool) -> None:
        """Compares a pipeline's files and arrays, or a function's first batch, with the run's."""
        state = self.state
        if state.loop != self._number:
            return
        if isinstance(batch_at, pipeline.Pipeline):
            recorded, state.sources = state.sources, batch_at.sources
            if recorded and recorded != state.sources and not may_change:
                raise Mismatch("The files or arrays of the tf.data pipeline have changed.")
        elif state.first_batch:
            first, before = probes.digest(batch_at(0)), np.array(state.first_batch)
            if may_change:
                state.first_batch = first.tolist()
            elif not probes.agree(first, before, 1e-5):
                is_repeatable = np.array_equal(first, probes.digest(batch_at(0)))
                if is_repeatable:
                    raise Mismatch("The data is no longer read or encoded as it was in training.")

    def _placed(self, batch_at: Callable[[int], Nest], step: int) -> Placed:
        batch = batch_at(step)
        placed = self._step.place(batch, self._settings.seed, step)
        if self._some_batch is None:
            self._some_batch = batch
        if step == 0 and not self._pipeline:
            self.state.first_batch = probes.digest(batch).tolist()
        return placed

    def batches(
        self,
        batch_at: Callable[[int], Nest],
        total_steps: int,
        evaluate_every: int,
        unit: str,
        until: Callable[[Metrics], bool] | None,
    ) -> Iterator[Placed]:
        state, settings = self.state, self._settings

        def is_done() -> bool:
            """The chief decides on an early stop, so that all hosts stop at the same step."""
            reached = self._is_out_of_patience or (
                until and state.validation and until(state.validation)
            )
            may_stop = until or settings.patience
            return state.step >= total_steps or bool(
                may_stop and self._hosts.gather(bool(reached))[0]
            )

        self.finished = state.loop > self._number or is_done()
        if self.finished:
            if state.loop == self._number:
                limit = "patience" if self._is_out_of_patience else "train_steps"
                console.say(f"This run ended at step {state.step}. Raise --{limit} to continue it.")
            return
        self._resume_input(batch_at)

        steps = range(state.step, total_steps)
        feed = pipeline.prefetched(lambda step: self._placed(batch_at, step), steps)
        meter = Meter(self._step, self._summaries, steps, unit, self._variables.steps)
        saved_at = self._clock()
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
                self._calls_before = self._calls()
                try:
                    yield batch._replace(wait=self.evaluation_due)
                except GeneratorExit:
                    self._leave(meter)
                    raise

                is_first = not self._calls_before
                if is_first and any(s.gradients.uses_bfloat16 for s in self._variables.steps):
                    precision.announce(self._step.hardware)
                if self.evaluation_due and not self._calls():
                    console.warn("nothing is being trained. Call `step(batch)` in the loop.")
                request = asked.take()
                if not request and self._clock() - saved_at >= settings.checkpoint_secs:
                    request = signals.SAVE_DUE
                requests = set(self._hosts.gather(request)) - {0}  # A request applies to all hosts.
                if requests or self.evaluation_due or meter.is_due(state.step):
                    self._record_losses(meter.read(state.step))
                if requests or self.evaluation_due:
                    with meter.timing("saving"):
                        self._save()
                    saved_at = self._clock()
                self.finished = self.evaluation_due and is_done()
                self.timings = meter.timings()
                if signals.must_stop(requests, state.step, self.finished):
                    break
        self.evaluation_due = False
        if self._is_out_of_patience and state.step < total_steps:
            console.say(
                f"Stopping at step {state.step}: the validation loss has not improved for "
                f"{console.count(state.stale, 'evaluation')}."
            )

    @property
    def _is_out_of_patience(self) -> bool:
        return 0 < self._settings.patience <= self.state.stale

    def _resume_input(self, batch_at: Callable[[int], Nest]) -> None:
        self._pipeline = batch_at if isinstance(batch_at, pipeline.Pipeline) else None
        if self._position is not None:
            console.say(f"Resuming {self._settings.model_dir} from step {self.state.step}.")
            if self._pipeline:
                self._pipeline.resume(self._position, self.state.step)
            self._position = None

    def _clock(self) -> float:
        """This clock pauses while a step compiles, because there is nothing new to save."""
        return time.monotonic() - sum(step.compiling_seconds for step in self._variables.steps)

    def _calls(self) -> int:
        return sum(step.calls for step in self._variables.steps)

    def _leave(self, meter: Meter) -> None:
        """Saves on a `break`. An exception in the recipe's loop looks just the same from here."""
        state, steps, self.was_left = self.state, self._variables.steps, True
        if self._has_diverged or any(step.failed for step in steps):
            return
        unreported = self.evaluation_due and self._reported_step < state.step
        if self._calls() == self._calls_before:
            state.step -= 1
        self.evaluation_due = False
        if state.step > self._saved_step:
            self._record_losses(meter.read(state.step))
            path = self._save()
            self.provisional = path if unreported or len(steps) > 1 else None
        self.finished, self.timings = True, meter.timings()

    def _profile(self, profiling: contextlib.ExitStack, steps: range) -> None:
        first = steps.start + min(10, len(steps) // 2) + 1  # After compilation.
        if self.state.step == first:
            profiling.enter_context(tf.profiler.experimental.Profile(str(self._folder.events)))
        elif self.state.step == first + 10:
            profiling.close()

    def _record_losses(self, totals: np.ndarray) -> None:
        """`totals` is the sum and the count of the training losses since the last call."""
        state = self.state
        if totals[1] and self._watch.has_diverged(float(totals[0] / totals[1]), state.step):
            raise self._diverged()
        total, count = np.add(state.train_totals, totals).tolist()
        state.train_totals = (total, count)
        if self.evaluation_due:
            state.train_loss, state.train_totals = total / max(count, 1), (0.0, 0.0)

    def _save(self) -> Path:
        state, values = self.state, self._variables.snapshot()
        if self._variables.have_diverged(values):
            raise self._diverged()
        values |= self._variables.probed(self._some_batch)
        if self._pipeline:
            values |= self._pipeline.position(state.step)
        self._summaries.flush()
        state.models |= self._variables.names()
        self._saved_step = state.step
        checkpoint = Checkpoint(values, dataclasses.asdict(state))
        return self._folder.checkpoints.save(checkpoint, best=state.best_step == state.step)

    def record_validation(self, metrics: Metrics) -> None:
        state, loss = self.state, metrics.get("loss")
        is_new = self._reported_step < state.step
        if loss is None and is_new and self.evaluation_due and self._settings.patience:
            raise UserError(
                "--patience needs a validation loss, which this recipe does not report."
            )
        state.validation, self._reported_step = metrics, state.step
        if loss is None:
            return
        if not math.isfinite(loss):
            raise self._diverged()
        if state.best_loss is None or loss < state.best_loss:
            state.best_loss, state.best_step, state.stale = loss, state.step, 0
        else:
            state.stale += is_new

    def _diverged(self) -> UserError:
        self._has_diverged = True
        rate, usual = self._settings.learning_rate, type(self._settings).learning_rate
        return self._watch.roll_back(self._folder.checkpoints, self.state.step, rate, usual)
