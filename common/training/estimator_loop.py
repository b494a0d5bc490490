"""What `loop` does for the other recipes, for an Estimator: progress, signals and fallback."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common.base import console
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.training import signals
from common.training.progress import Progress


def sound_step(model_dir: Path) -> int:
    """The step of the newest checkpoint that can be read, which becomes the one to resume from."""
    state = tf.train.get_checkpoint_state(str(model_dir))
    if state is None:
        return 0
    paths = list(state.all_model_checkpoint_paths)
    for path in reversed(paths):
        try:
            reader = tf.train.load_checkpoint(path)
            values = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        except (tf.errors.OpError, ValueError, RuntimeError, IndexError):
            console.warn(f"{path} is damaged. Falling back to the checkpoint before it.")
            continue
        if path != paths[-1]:
            names = [Path(kept).name for kept in paths[: paths.index(path) + 1]]
            lines = [f'all_model_checkpoint_paths: "{name}"\n' for name in names]
            index = f'model_checkpoint_path: "{names[-1]}"\n' + "".join(lines)
            (model_dir / "checkpoint").write_text(index)
        return int(values["global_step"])
    raise UserError(f"{model_dir} holds no sound checkpoint. Restore a copy, or pass --clean.")


class EstimatorLoop:
    """Calls `Estimator.train` in stretches. It saves at the end of each, so a stop is a save."""

    def __init__(self, estimator: Any, settings: RunSettings, hooks: list[Any]):
        self._estimator, self._settings, self._hooks = estimator, settings, hooks
        self.step = sound_step(Path(estimator.model_dir))
        self.train_loss: float | None = None
        self.out_of_time = False

    def stretches(self, input_from: Callable[[int], Any], total: int, every: int) -> Iterator[int]:
        """Trains on `input_from(step)`, and yields the step whenever an evaluation is due."""
        if self.step:
            console.say(f"Resuming {self._settings.model_dir} from step {self.step}.")
        with (
            signals.deferred(self._settings.max_minutes) as requests,
            contextlib.closing(Progress(self.step, total, "rows")) as bar,
        ):
            while self.step < total:
                goal = min(total, (self.step // every + 1) * every)
                self._train(input_from, goal, requests, bar)
                if self.step == goal:
                    yield goal
                if signals.must_stop({requests.take()}, self.step, self.step == total):
                    self.out_of_time = self.step < total
                    return

    def _train(self, input_from: Any, goal: int, requests: signals.Requests, bar: Progress) -> None:
        loop = self
        losses: list[float] = []

        class Watch(tf.estimator.SessionRunHook):
            def before_run(self, context: Any) -> Any:
                if not losses:
                    self.started = time.monotonic()
                # Estimator files its loss last, after any that the model has added.
                return tf.estimator.SessionRunArgs(tf.compat.v1.get_collection("losses")[-1])

            def after_run(self, context: Any, values: Any) -> None:
                loop.step += 1
                losses.append(float(values.results))
                if len(losses) % 200 == 0 or loop.step == goal or requests.pending():
                    loop.train_loss = sum(losses) / len(losses)
                    rows = len(losses) * loop._settings.batch_size
                    bar.update(loop.step, loop.train_loss, rows / (time.monotonic() - self.started))
                if requests.pending():
                    context.request_stop()

        try:
            hooks, first = [*self._hooks, Watch()], self.step
            self._estimator.train(lambda: input_from(first), hooks, max_steps=goal)
        except tf.estimator.NanLossDuringTrainingError:
            raise UserError(
                f"The loss was NaN at step {self.step}. Earlier checkpoints are unharmed.\n"
                "Run again with a lower --learning_rate."
            ) from None
