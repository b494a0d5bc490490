"""A recipe's view of its run. In training it calls `start`, `batches`, `report` and `finish`."""

import contextlib
import math
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, overload

import numpy as np

from common.base import console, flags
from common.base.backend import Nest, keras, tf
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.data import splits
from common.data.splits import Loader, Splits
from common.hardware import precision
from common.hardware.hardware import Hardware
from common.hardware.shards import Placed
from common.hardware.step import TrainStep
from common.training import held_out, results, source
from common.training.checkpoints import Checkpoint, Metrics
from common.training.folder import RunFolder
from common.training.loop import Loop
from common.training.manifest import Manifest, data_flag, read_asset, require_same_data
from common.training.pipeline import Pipeline
from common.training.results import Scores
from common.training.summaries import Summaries
from common.training.variables import Mismatch, Variables, restore_model

T = TypeVar("T")
S = TypeVar("S", bound=RunSettings)


class Run:
    def __init__(
        self,
        settings: RunSettings,
        folder: RunFolder,
        hardware: Hardware,
        source: RunFolder | None = None,  # The --init_from folder, until the first resume.
    ):
        self.settings, self.folder, self.source = settings, folder, source
        self._hardware = hardware
        self._summaries = Summaries(folder.events)
        self._variables = Variables()
        self._manifest: Manifest | None = None
        self._loops: list[Loop] = []
        self._reports: dict[Path, bytes | None] = {}  # As they were before this command.
        self._total_steps = self._best_step = 0
        self._batches: Callable[[], Generator[Placed, None, None] | None] = lambda: None
        # The save after a `break` cannot raise its error, so `_end_loop` raises it later.
        self._failure: Exception | None = None
        self._assets_grew = self._is_finished = False
        self._note, self._held_out = "", Splits.held_out
        # The examples that were used by the runs that this one started from.
        if source:
            self._inherited = held_out.used_by(source)
        else:
            self._inherited = [] if settings.clean else held_out.used_by(folder)[1:]

    def start(self, data: Splits[T]) -> None:
        """Names the run's data, so that a resume on other data is refused, and seeds all draws."""
        self._manifest = self._manifest_of(data)
        self._note, self._held_out = data.note, data.held_out
        keras.utils.set_random_seed(self.settings.seed)

    @property
    def manifest(self) -> Manifest:
        """For a recipe that never calls `start`, the name of --data stands for its contents."""
        if not self._manifest:
            self._manifest = self._manifest_of(Splits(Path(self.settings.data).name, "", ""))
        return self._manifest

    def _manifest_of(self, data: Splits[T]) -> Manifest:
        return Manifest(self.settings, self.folder, self._hardware.hosts, data, self._inherited)

    def resolve(self, settings: S) -> S:
        """Stores the values that the recipe has chosen for automatic flags, and returns them."""
        self.manifest.resolve(self.settings, settings)
        self.settings = settings
        return settings

    def test_split(self, load: Callable[..., Splits[T]]) -> T:
        """What --mode=eval scores: the run's test split, or the new examples of another file."""
        if isinstance(load, Loader):
            return held_out.to_score(load, self.settings, self.folder)
        data = load(self.settings)
        if data_flag(data, self.settings.data) == self.folder.read_record().settings["data"]:
            require_same_data(self.folder, data, self.settings)
        return data.test

    @overload
    def asset(
        self,
        name: str,
        make: Callable[[], bytes] | None = None,
        *,
        extend: Callable[[bytes], bytes] | None = None,
    ) -> bytes: ...

    @overload
    def asset(
        self,
        name: str,
        make: Callable[[], bytes] | None = None,
        *,
        parse: Callable[[bytes], T],
        extend: Callable[[bytes], bytes] | None = None,
    ) -> T: ...

    def asset(
        self,
        name: str,
        make: Callable[[], bytes] | None = None,
        *,
        parse: Callable[[bytes], object] = bytes,
        extend: Callable[[bytes], bytes] | None = None,
    ) -> object:
        """A file that belongs with the weights, such as a vocabulary, after `parse`.

        A new run calls `make`. With --init_from it takes the source's file, and `extend` may add
        to its end: weights then grow to match, and keep their values for the old entries.
        """
        training = self.settings.mode == "train"
        if self._manifest and (made := self._manifest.new_asset(name)) is not None:
            return parse(made)
        if not (make and training and self.manifest.is_new):
            return read_asset(self.folder, name, parse, make if training else None)
        if self.source and name in self.source.any_record().assets:
            read_asset(self.source, name, parse)
            old = read_asset(self.source, name, bytes)
            new = self.manifest.add_asset(name, lambda: extend(old) if extend else old)
            self._assets_grew |= new != old
        return parse(self.manifest.add_asset(name, make))

    def restore(self, model: keras.Model, *others: keras.Model) -> int:
        """Loads the weights that did best in validation, or the --checkpoint. Returns the step."""
        checkpoint = self._chosen_checkpoint()
        for each in (model, *others):
            restore_model(each, checkpoint)
        return checkpoint.progress["step"]

    def _chosen_checkpoint(self) -> Checkpoint:
        return self.folder.checkpoints.chosen(best=self.settings.checkpoint == "best")

    def batches(
        self,
        batch_at: Callable[[int], Nest] | tf.data.Dataset,
        step: TrainStep,
        total_steps: int | None = None,
        *,
        unit: str = "rows",
        evaluate_every: int = 0,
        until: Callable[[Metrics], bool] | None = None,
    ) -> Iterator[Placed]:
        """Yields the batches that remain to be trained. Call `step`, and any other steps, on each.

        Between steps this resumes, reports, saves, and stops on a signal. A batch is arrays of
        [rows, ...], from a `tf.data.Dataset`, or from a function of the step and the seed alone.
        Evaluation is due ten times a run unless `evaluate_every` says otherwise. A `break` ends
        training early, and so does `until(validation)`. Afterwards the models hold their best
        weights.
        """
        self._end_loop()
        total = self._steps_for(batch_at) if total_steps is None else total_steps
        if self._loops and total <= self._total_steps:
            raise ValueError(
                "A second `run.batches` continues the step count, so its `total_steps` must be "
                f"above {self._total_steps}. For epochs, give one call the steps of them all."
            )
        self._total_steps = total
        feed = batch_at
        if isinstance(batch_at, tf.data.Dataset):
            feed = Pipeline(batch_at, self.settings.data)
        if not callable(feed):
            raise TypeError("`run.batches` takes a tf.data.Dataset, or a function of the step.")
        every = evaluate_every or max(math.ceil(total / 10), 20)
        batches = self._train(step, feed, total, every, unit, until)
        self._batches = weakref.ref(batches)  # Weak, so that a `break` closes it at once.
        return batches

    def _steps_for(self, batches: Callable[[int], Nest] | tf.data.Dataset) -> int:
        per_epoch = int(batches.cardinality()) if isinstance(batches, tf.data.Dataset) else -1
        if per_epoch >= 0:
            return self.settings.total_steps(max(per_epoch, 1))
        if not self.settings.train_steps:
            raise UserError("The length of an epoch is unknown here. Set --train_steps.")
        return self.settings.train_steps

    def _train(
        self,
        step: TrainStep,
        feed: Callable[[int], Nest],
        total_steps: int,
        evaluate_every: int,
        unit: str,
        until: Callable[[Metrics], bool] | None,
    ) -> Generator[Placed, None, None]:
        if self._loops and not self._loop.finished:  # It stopped at --max_minutes.
            return
        loop = self._open_loop(step, feed)
        self._hardware.listeners.append(self._variables.add)
        try:
            yield from loop.batches(feed, total_steps, evaluate_every, unit, until)
        except GeneratorExit:
            if loop.finished:
                self._restore_best()
        except Exception as error:
            if not loop.was_left:
                raise
            self._failure = error
        else:
            self._restore_best()
        finally:
            self._hardware.listeners.remove(self._variables.add)

    def _open_loop(self, step: TrainStep, feed: Callable[[int], Nest]) -> Loop:
        settings, variables = self.settings, self._variables
        for each in (step, *self._hardware.steps):
            variables.add(each)
        if self.source and self.manifest.is_new:
            best = settings.checkpoint == "best"
            source.load_weights(self.source, variables.models, best, self._assets_grew)
        if self.manifest.is_new or settings.asked_precision != "auto":
            taken = self._hardware.precision
            self.manifest.note_precision(taken, not precision.is_native(self._hardware, taken))
        if self.manifest.is_new:
            self.manifest.write()
        elif not self._loops:
            self._reports = self.folder.read_reports()
        loop = Loop(settings, self.folder, step, self._summaries, variables, len(self._loops))
        loop.require_same_data(feed, may_change=self._changes_own_flags())
        self._loops.append(loop)
        if loop.state.step >= self._total_steps:  # `finish` still checks the scores.
            return loop
        self.manifest.write()
        weights = {id(w): w for each in variables.steps for w in each.model.trainable_variables}
        size = sum(math.prod(weight.shape) for weight in weights.values())
        steps = console.count(self._total_steps, "step")
        console.say(f"Training {size:,} weights for {steps} in {self.folder.path}.")
        flagfile = (self.folder.path / "flags.txt").read_text(errors="replace")
        self._summaries.text("train", loop.state.step, "settings", flagfile)
        return loop

    def _changes_own_flags(self) -> bool:
        """A flag that the recipe declares, and does not fix, may change batches and scores."""
        return bool(self.manifest.changed_flags() - flags.specs(RunSettings).keys())

    def _restore_best(self) -> None:
        if self.folder.checkpoints.paths():
            checkpoint = self._chosen_checkpoint()
            self._variables.load_weights(checkpoint.values)
            self._best_step = checkpoint.progress["step"]

    def _end_loop(self) -> None:
        if batches := self._batches():
            batches.close()
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure from None

    @property
    def _loop(self) -> Loop:
        if not self._loops:
            raise ValueError("Training has not begun. Loop over `run.batches` first.")
        return self._loops[-1]

    @property
    def step(self) -> int:
        """The number of the current batch. It starts at 1, and continues after a resume."""
        return self._loop.state.step

    @property
    def evaluation_due(self) -> bool:
        return self._loop.evaluation_due

    def report(
        self,
        validation: Mapping[str, float | None],
        *,
        sample: str = "",
        images: Mapping[str, np.ndarray] | None = None,
        pr_curve: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        """Records an evaluation. Its "loss", if any, decides which checkpoint is the best."""
        if images is not None and not isinstance(images, Mapping):
            raise TypeError('Give each picture a name, as in images={"samples": pixels}.')
        scores = {name: float(value) for name, value in validation.items() if value is not None}
        self._loop.record_validation(scores)
        split = "validation" if "validation" in self._held_out else results.TRAINED
        if scores:
            words = "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
            console.say(f"step {self.step}  {split.replace('_', ' ')}  {words}")
        self._summaries.scalars(split, self.step, scores)
        if sample:
            self._summaries.text("validation", self.step, "sample", sample)
        for name, pixels in (images or {}).items():
            self._summaries.image("validation", self.step, name, pixels)
        if pr_curve:
            self._summaries.pr_curve("validation", self.step, *pr_curve)

    def finish(
        self,
        validation: Scores | None = None,
        test: Scores | None = None,
        sample: str = "",
        then: str = "",
        *,
        baseline: Scores | None = None,
        more: Mapping[str, object] | None = None,
    ) -> None:
        """Writes results.json, and shows the scores, a sample and the flags to try next.

        `validation` defaults to the scores that were reported for the weights that are used.
        `baseline` is what a trivial guess scores on the test split. `more` adds keys to the file.
        """
        self._end_loop()
        loop, state = self._loop, self._loop.state
        total, count = state.train_totals
        self._summaries.flush()
        if validation is None and self.folder.checkpoints.paths():
            validation = self._chosen_checkpoint().progress["validation"]
        outcome = {
            "step": state.step,
            "best_step": self._best_step,
            "finished": loop.finished,
            "train": {"loss": total / count if count else state.train_loss},
            "precision": self._hardware.precision,
            "timings": loop.timings,
            **results.by_split(validation or {}, test or {}, self._held_out),
            **({"baseline": baseline} if baseline else {}),
            **(more or {}),
            **({"note": self._note} if self._note else {}),
        }
        only_scored = all(each.first_step == each.state.step for each in self._loops)
        change = only_scored and results.change_in_loss(self.folder, outcome, self._hardware.names)
        if change and not self._changes_own_flags():
            self.folder.restore_reports(self._reports)  # Predictions depend on them.
            raise Mismatch(f"The saved weights no longer give their recorded score: {change}.")
        self.manifest.write(flags_too=not only_scored or self._changes_own_flags())
        results.write(self.folder, outcome, self._hardware.names)
        if self._hardware.hosts.is_chief:
            results.show(self.folder, sample, then)
        self._is_finished = True

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Wraps the call of a mode. It calls `finish` if the mode did not, and closes the files."""
        try:
            with splits.excluding(self._inherited):
                yield
            self._end_loop()
            if self._loops and not self._is_finished:
                self.finish()
        except BaseException:
            with contextlib.suppress(Exception):
                self._end_loop()
            if self._loops and self._loop.provisional and not self._is_finished:
                self._loop.provisional.unlink(missing_ok=True)  # It may hold a partial step.
            raise
        finally:
            with contextlib.suppress(tf.errors.OpError):  # A full disk has been reported.
                self._summaries.close()
