"""The training loop of an Estimator: progress, signals, and recovery from a damaged checkpoint."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NoReturn

import numpy as np

from common.base import command, console
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.training import results, signals
from common.training.divergence import MAX_LOSS_RATIO, lower_rate
from common.training.estimator_probe import require_same_model as require_same_model
from common.training.folder import RunFolder, unused_name
from common.training.ordered_sums import OrderedSums
from common.training.progress import Progress
from common.training.run import Run

Input = Callable[[int], tf.data.Dataset]  # Returns the batches that start at a given step.


def _readable_checkpoints(model_dir: Path) -> tuple[list[str], int]:
    """Returns the checkpoints up to the newest readable one, and the step of that one."""
    state = tf.train.get_checkpoint_state(str(model_dir))
    paths = list(state.all_model_checkpoint_paths) if state else []
    while paths:
        try:
            reader = tf.train.load_checkpoint(paths[-1])
            values = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
            return paths, int(values["global_step"])
        except (tf.errors.OpError, ValueError, RuntimeError, IndexError):
            console.warn(f"{paths.pop()} is damaged. Falling back to the checkpoint before it.")
    raise UserError(
        f"{model_dir} holds no readable checkpoint. "
        "Restore a copy, or train a new run in another --model_dir."
    )


def sound_step(model_dir: Path) -> int:
    """Makes the newest readable checkpoint the one that the Estimator loads. Returns its step."""
    if (state := tf.train.get_checkpoint_state(str(model_dir))) is None:
        return 0
    paths, step = _readable_checkpoints(model_dir)
    if len(paths) < len(state.all_model_checkpoint_paths):
        names = [Path(path).name for path in paths]
        lines = [f'all_model_checkpoint_paths: "{name}"\n' for name in names]
        index = f'model_checkpoint_path: "{names[-1]}"\n' + "".join(lines)
        (model_dir / "checkpoint").write_text(index)
    return step


def warm_start(source: RunFolder) -> "tf.estimator.WarmStartSettings":
    """The settings that load the weights of the --init_from run."""
    if not (source.path / "estimator/checkpoint").exists():
        raise UserError(
            f"--init_from={source.path} is a run of {source.any_record().recipe}, which is "
            "not an Estimator. "
            "Name a run of this recipe, or leave the flag out."
        )
    paths, step = _readable_checkpoints(source.path / "estimator")
    console.say(f"Starting from step {step} of {source.path}.")
    # A list of patterns also loads the optimizers' slots, from which FTRL computes its weights.
    return tf.estimator.WarmStartSettings(paths[-1], [".*(weights|kernel|bias)"])


def predict(
    estimator: "tf.estimator.Estimator", features: Mapping[str, np.ndarray], key: str
) -> np.ndarray:
    """Returns the output called `key` for every row."""
    batches = estimator.predict(
        lambda: tf.data.Dataset.from_tensor_slices(features).batch(4096),
        predict_keys=[key],
        yield_single_examples=False,
    )
    return np.concatenate([batch[key] for batch in batches])


def begin(
    run: Run, estimator: "tf.estimator.Estimator", hooks: "list[tf.estimator.SessionRunHook]"
) -> "EstimatorLoop":
    """Writes the run folder. Call it last, so that no earlier error can damage an old run."""
    run.manifest.write()
    return EstimatorLoop(estimator, run.settings, hooks)


class EstimatorLoop:
    """Calls `Estimator.train` once per evaluation. Each call saves when it ends or is stopped."""

    def __init__(
        self,
        estimator: "tf.estimator.Estimator",
        settings: RunSettings,
        hooks: "list[tf.estimator.SessionRunHook]",
    ):
        self._estimator, self._settings, self._hooks = estimator, settings, hooks
        self.step = sound_step(Path(estimator.model_dir))
        self.train_loss: float | None = None
        self.out_of_time = False

    def stretches(self, input_from: Input, total: int, every: int) -> Iterator[int]:
        """Trains on `input_from(step)`, and yields the step whenever an evaluation is due."""
        if self.step:
            console.say(f"Resuming {self._settings.model_dir} from step {self.step}.")
        was_due = self.step and self.step % every == 0
        if self._settings.patience and was_due and self.step not in self._validation_losses():
            yield self.step  # The run was stopped between its checkpoint and its evaluation.
        with (
            signals.deferred(self._settings.max_minutes) as requests,
            contextlib.closing(Progress(self.step, total, "rows")) as bar,
        ):
            while self.step < total and not self._is_out_of_patience():
                goal = min(total, (self.step // every + 1) * every)
                self._train_to(input_from, goal, requests, bar)
                if self.step == goal:
                    yield goal
                if signals.must_stop({requests.take()}, self.step, self.step == total):
                    self.out_of_time = self.step < total
                    return

    def _validation_losses(self) -> dict[int, float]:
        """By step. They come from the Estimator's own event files, so they survive a resume."""
        losses: dict[int, float] = {}
        for path in sorted(Path(self._estimator.eval_dir()).glob("events.out.*")):
            with contextlib.suppress(tf.errors.DataLossError):  # A kill has cut the file short.
                for event in tf.compat.v1.train.summary_iterator(str(path)):
                    for value in event.summary.value:
                        if value.tag == "average_loss":
                            losses[event.step] = value.simple_value
        return {step: losses[step] for step in sorted(losses) if step <= self.step}

    def _is_out_of_patience(self) -> bool:
        patience = self._settings.patience
        losses = list(self._validation_losses().values()) if patience else []
        if not losses or len(losses) - 1 - np.argmin(losses) < patience:
            return False
        console.say(f"Stopping at step {self.step}: the validation loss no longer improves.")
        return True

    def finish(
        self, run: Run, scores: Mapping[str, results.Scores], devices: tuple[str, ...], then: str
    ) -> None:
        """Writes results.json with the `scores` of "validation" and "test", and shows them."""
        outcome = {"step": self.step, "best_step": self.step, "finished": not self.out_of_time}
        results.write(
            run.folder, {**outcome, "train": {"loss": self.train_loss}, **scores}, devices
        )
        results.show(run.folder, then=then)

    def _train_to(
        self, input_from: Input, goal: int, requests: signals.Requests, bar: Progress
    ) -> None:
        loop = self
        losses: list[float] = []

        class Watch(tf.estimator.SessionRunHook):
            def before_run(
                self, context: tf.estimator.SessionRunContext
            ) -> tf.estimator.SessionRunArgs:
                if not losses:
                    self.started = time.monotonic()
                # The Estimator adds its loss to the collection after those of the model.
                return tf.estimator.SessionRunArgs(tf.compat.v1.get_collection("losses")[-1])

            def after_run(
                self, context: tf.estimator.SessionRunContext, values: tf.estimator.SessionRunValues
            ) -> None:
                loop.step += 1
                losses.append(float(values.results))
                if losses[-1] > MAX_LOSS_RATIO:  # The first loss is about 1.
                    loop._diverged()
                if len(losses) % 200 == 0 or loop.step == goal or requests.pending():
                    loop.train_loss = sum(losses) / len(losses)
                    rows = len(losses) * loop._settings.batch_size
                    bar.update(loop.step, loop.train_loss, rows / (time.monotonic() - self.started))
                if requests.pending():
                    context.request_stop()

        try:
            hooks, first = [*self._hooks, OrderedSums(), Watch()], self.step
            self._estimator.train(lambda: input_from(first), hooks, max_steps=goal)
        except tf.estimator.NanLossDuringTrainingError:
            self._diverged()

    def _diverged(self) -> NoReturn:
        """The Estimator keeps only its last few checkpoints, and all of them may have diverged."""
        settings = self._settings
        rate = lower_rate(settings.learning_rate, type(settings).learning_rate)
        again = command.to_resume(learning_rate=rate, model_dir=unused_name(settings.model_dir))
        raise UserError(
            f"Training diverged by step {self.step}: the loss was huge or not finite.\n"
            f"To start over in another folder, at a lower rate: {again}"
        ) from None
