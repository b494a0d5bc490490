"""Saves a `fit` between its steps, and continues it from the newest checkpoint.

A resumed script runs from its first line. A fit that had finished trains no step: it only restores
its last checkpoint. So the code between two fits sees what it saw in the first run.
"""

from __future__ import annotations  # Keras 2 lacks some of these types.

import contextlib
import copy
import multiprocessing.context
import time
from collections.abc import Callable

from common.base import console
from common.base.backend import Nest
from common.hardware.saver import Saver
from common.launch.fits import identity, randomness, results, state
from common.launch.fits.callbacks import Callbacks
from common.launch.fits.fit import Fit
from common.launch.fits.performance import Meter
from common.launch.fits.position import Position, skip_in_keras_2
from common.launch.script_run import ScriptRun
from common.training import signals
from common.training.checkpoints import Checkpoint, Checkpoints

# After this many fits, one that is quick is not saved. Otherwise a loop would fill the disk.
MANY_FITS, QUICK_SECONDS = 100, 2

# A PyDataset's workers inherit our signal handlers. So they outlive a scheduler's SIGTERM to the
# whole job, which lets the current step finish. Their pool then needs SIGKILL to end them.
multiprocessing.context.ForkProcess.terminate = multiprocessing.context.ForkProcess.kill  # type: ignore[method-assign]


class Resumable:
    def __init__(
        self, fit: Fit, run: ScriptRun, requests: signals.Requests, warn: Callable[[str], None]
    ):
        """Create it before Keras's `fit` starts, because it changes `initial_epoch`."""
        self._fit, self._run, self._requests, self._warn = fit, run, requests, warn
        self._name = f"fit {run.fits}"
        self._checkpoints = Checkpoints(run.checkpoints / f"fit-{run.fits}")
        self._settings = identity.settings_of(fit)
        self._saver: Saver | None = None
        self._position: Position | None = None
        self._epoch, self._batch = 0, -1  # The last batch that is done, or -1 between epochs.
        self._logs: dict[str, Nest] = {}  # Of that batch, or of the last epoch.
        self._saved: dict[str, Nest] = {}  # The checkpoint that is being resumed.
        if self._checkpoints.paths():
            self._values = self._checkpoints.latest().values
            self._saved = state.unpacked(self._values)
            if change := identity.change_in(self._settings, self._saved["settings"]):
                raise run.refusal(f"in {self._name}, {change}")
            is_finished, epoch = self._saved["is_finished"], self._saved["epoch"]
            fit.arguments["initial_epoch"] = fit.arguments["epochs"] if is_finished else epoch

    def begin(self, begin_callbacks: Callable[[], None], meter: Meter) -> None:
        fit, self._meter = self._fit, meter
        for backup in fit.callbacks_of("BackupAndRestore"):  # It would restore older weights.
            fit.callbacks.callbacks.remove(backup)
            self._warn("--resume takes the place of the script's BackupAndRestore callback.")
        self._position = position = Position(fit) if fit.epoch_iterator else None
        self._data = identity.Data(fit, position.first_batch if position else None)
        if self._saved and (what := self._data.change_from(self._saved["data"], self._run.started)):
            raise self._run.refusal(
                f"in {self._name}, {what} has changed",
                "give the script the same data in the same order (sort any set or list of files)",
            )
        begin_callbacks()
        self._callbacks = Callbacks(fit)
        if not position:
            self._may_differ("the random state of Keras 2 cannot be saved")
        elif position.doubt:
            self._may_differ(position.doubt)
        if custom := self._callbacks.custom():
            self._may_differ(
                f"a custom callback ({', '.join(custom)}) gets back only its attributes that hold "
                "numbers, text or arrays"
            )
        if position:
            position.install()
        if self._saved:
            self._restore()
        fit.after("on_epoch_begin", self._begin_epoch)
        fit.before("on_train_batch_end", self._find_variables)
        fit.after("on_train_batch_end", self._end_step)
        fit.before("on_epoch_end", self._add_saved_logs)
        fit.after("on_epoch_end", self._end_epoch)
        self._saved_at = time.monotonic()
        if not self._saved.get("is_finished"):
            self._signals = fit.cleanup.enter_context(contextlib.ExitStack())
            self._signals.enter_context(signals.handled_by(self._requests.note))

    def _may_differ(self, reason: str) -> None:
        self._warn(f"a resumed run may not be exact, because {reason}.")

    def _find_variables(self, batch: int = 0, logs: Nest = None) -> None:
        if not self._saver:
            self._saver = state.saver_of(self._fit)
            if any(randomness.draws_from_tf_random(trace.graph) for trace in self._fit.traces):
                self._may_differ(
                    "the model draws from tf.random (keras.random with a SeedGenerator resumes "
                    "exactly)"
                )

    def _restore(self) -> None:
        fit, saved = self._fit, self._saved
        where = "had finished" if saved["is_finished"] else f"is in epoch {saved['epoch'] + 1}"
        console.say(f"Resuming {self._name} from step {saved['step']}: it {where}.")
        with self._meter.compiling():
            self._build()
        self._find_variables()
        assert self._saver
        if misfit := self._saver.misfit(self._values):
            raise self._run.refusal(f"the model of {self._name} has changed: {misfit}")
        self._restore_variables()
        fit.step, fit.epoch_logs[:], self._logs = saved["step"], saved["epoch_logs"], saved["logs"]
        fit.model.stop_training = saved["stop_training"]
        next_epoch = None if saved["is_finished"] else saved["epoch"]
        self._callbacks.restore_files(saved["callbacks"], next_epoch)
        if self._position:
            self._position.restore(saved["position"], is_inside_epoch=saved["batch"] >= 0)
        if saved["is_finished"]:
            end = fit.callbacks.on_train_end
            fit.replace("on_train_end", lambda logs=None: end(self._logs))

    def _build(self) -> None:
        """Runs one step, because only that creates all the variables. Its result is overwritten."""
        model, arguments = self._fit.model, self._fit.arguments
        if self._position:
            self._position.preview(model.train_function)
            return
        names = ("x", "y", "sample_weight", "class_weight", "batch_size")
        history, data = model.history, {name: arguments[name] for name in names}
        self._fit.keras.Model.fit(model, **data, steps_per_epoch=1, verbose=0)
        model.history = history

    def _restore_variables(self) -> None:
        assert self._saver
        self._saver.restore(self._values)
        self._callbacks.restore(copy.deepcopy(self._saved["callbacks"]))

    def _begin_epoch(self, epoch: int, logs: Nest = None) -> None:
        self._epoch = epoch
        if self._saved.get("batch", -1) >= 0:
            # Keras has just reset the metrics, and the callbacks have begun this epoch once more.
            self._restore_variables()
            self._meter.restart(self._saved["batch"])
            if not self._position:
                skip_in_keras_2(self._fit, self._saved["batch"], self._logs)
            elif (metrics := self._fit.model.get_metrics_result()).keys() == self._logs.keys():
                self._logs = metrics  # As Keras prefers them, for the epoch's logs.
        self._saved, self._values = {}, {}

    def _end_step(self, batch: int, logs: Nest = None) -> None:
        self._batch, self._logs = batch, logs
        if not self._fit.model.stop_training:  # Otherwise the end of the epoch follows.
            self._save_if_due(is_finished=False)

    def _add_saved_logs(self, epoch: int, logs: dict[str, Nest]) -> None:
        """If the checkpoint was made after an epoch's last step, Keras has no training metrics."""
        if self._batch < 0:
            validation = dict(logs)
            logs.clear()
            logs.update(self._logs | validation)

    def _end_epoch(self, epoch: int, logs: Nest = None) -> None:
        self._epoch, self._batch, self._logs = epoch + 1, -1, logs
        is_finished = self._fit.model.stop_training or self._epoch >= self._fit.arguments["epochs"]
        if self._saver:  # Otherwise there was no data.
            self._save_if_due(bool(is_finished))

    def _save_if_due(self, is_finished: bool) -> None:
        request = self._requests.take()
        seconds = time.monotonic() - self._saved_at
        if not (request or seconds >= self._run.settings.checkpoint_secs or is_finished):
            return
        is_quick = seconds < QUICK_SECONDS and not (request or self._checkpoints.paths())
        if is_finished and is_quick and self._run.fits > MANY_FITS:
            self._warn(f"after {MANY_FITS} calls of fit, a quick one is not saved, but run again.")
            return
        self._save(is_finished)
        if not is_finished:
            self._run.write_results(results.of(self._fit))
        self._saved_at = time.monotonic()
        self._meter.restart(self._batch)
        if is_finished:
            self._signals.close()
        try:
            requests = {request, self._requests.take()}  # One may have come during the save.
            if signals.must_stop(requests, self._fit.step, is_finished) and not is_finished:
                raise SystemExit(0)
        except SystemExit as stop:
            self._run.stop = stop
            raise

    def _save(self, is_finished: bool) -> None:
        fit = self._fit
        assert self._saver
        progress = {
            "step": fit.step,
            "epoch": self._epoch,
            "batch": self._batch,
            "is_finished": is_finished,
        }
        rest = {
            "stop_training": bool(fit.model.stop_training),
            "logs": {name: _as_logged(value) for name, value in (self._logs or {}).items()},
            "epoch_logs": fit.epoch_logs,
            "settings": self._settings,
            "data": self._data.record,
            "callbacks": self._callbacks.save(),
            "position": self._position and self._position.save(is_finished),
        }
        values = {name: state.storable(each) for name, each in self._saver.snapshot().items()}
        checkpoint = Checkpoint(values | state.packed(progress | rest), progress)
        newest = self._checkpoints.save(checkpoint, best=False)
        if is_finished:
            for path in set(self._checkpoints.paths()) - {newest}:
                path.unlink()


def _as_logged(value: Nest) -> Nest:
    """Keras gives callbacks each metric that is one number as a float."""
    if isinstance(value, dict):
        return {name: _as_logged(each) for name, each in value.items()}
    return float(value) if getattr(value, "shape", None) == () else value
