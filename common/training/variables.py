"""The variables of all a run's steps, as groups in a checkpoint.

The step that `Run.batches` was given has `model/`, `optimizer/` and `step/`. The others have
`model.2/` and so on, in the order they were made. `averaged/` marks a step with `use_ema` whose
`model/` holds the averages, and whose `optimizer/` holds the weights that are being trained.
"""

import re
from collections.abc import Mapping

import numpy as np

from common.base.backend import Nest, keras
from common.base.errors import UserError
from common.hardware import models
from common.hardware.saver import Saver
from common.hardware.step import TrainStep
from common.training import migrations, probes
from common.training.checkpoints import Checkpoint
from common.training.probes import Probe

Values = Mapping[str, np.ndarray]


class Mismatch(UserError):
    """The saved weights belong to another model, or to another reading of the data."""


class Variables:
    def __init__(self) -> None:
        self.steps: list[TrainStep] = []
        self.models: dict[str, keras.Model] = {}  # By group.
        self._savers: dict[str, Saver] = {}  # By the suffix of each step's groups.
        self._probes: dict[str, Probe] = {}  # By group.
        self._unclaimed: dict[str, np.ndarray] = {}  # Saved by steps that are not made yet.
        # How many values of each variable were not finite before training, as in a mask of -inf.
        self._not_finite: dict[str, int] = {}

    def add(self, step: TrainStep) -> None:
        """Registers the step, and restores it if the checkpoint that was loaded has its values."""
        if step in self.steps:
            return
        self.steps.append(step)
        suffix = f".{len(self.steps)}" if len(self.steps) > 1 else ""
        groups = {kind + suffix: variables for kind, variables in step.variables.items()}
        if any(step.model is model for model in self.models.values()):
            del groups[f"model{suffix}"]
        else:
            self.models[f"model{suffix}"] = step.model
        self._savers[suffix] = Saver(groups)
        self._not_finite |= _count_not_finite(self._savers[suffix].snapshot())
        self._claim(step, suffix)

    def load(self, values: Values) -> list[TrainStep]:
        """Restores the steps. Returns those that `values` have nothing for."""
        state = [each for each in self.steps[0].variables["step"] if each.shape.rank]
        parts = [(each.shape[-1], each.dtype.as_numpy_dtype) for each in state]
        self._unclaimed = dict(migrations.with_state_unpacked(values, parts))
        pairs = zip(self.steps, self._savers, strict=True)
        return [step for step, suffix in pairs if not self._claim(step, suffix)]

    def _claim(self, step: TrainStep, suffix: str) -> bool:
        group = f"model{suffix}"
        prefixes = (f"{group}/", f"optimizer{suffix}/", f"step{suffix}/", f"{probes.GROUP}{group}/")
        names = [name for name in self._unclaimed if name.startswith(prefixes)]
        values = {name: self._unclaimed.pop(name) for name in names}
        if values:
            _restore(self._savers[suffix], values)
            step.average.is_in_model = bool(self._unclaimed.pop(f"averaged/step{suffix}", False))
            step.average.is_valid = step.average.is_in_model
        if group in self.models and (probe := _verified(self.models[group], group, values)):
            self._probes[group] = probe
        return bool(values)

    def snapshot(self) -> dict[str, np.ndarray]:
        values = {n: v for n, v in self._unclaimed.items() if not n.startswith(probes.GROUP)}
        self.steps[0].settle()
        for step, (suffix, saver) in zip(self.steps, self._savers.items(), strict=True):
            values |= saver.snapshot()
            if step.average.is_in_model:
                values[f"averaged/step{suffix}"] = np.array(True)
        return values

    def have_diverged(self, values: Values) -> bool:
        """Whether training has made any value infinite or NaN."""
        now = _count_not_finite({n: v for n, v in values.items() if n not in self._unclaimed})
        return any(count > self._not_finite.get(name, 0) for name, count in now.items())

    def probed(self, batch: Nest) -> dict[str, np.ndarray]:
        """Records what each model computes with its current weights."""
        values = {n: v for n, v in self._unclaimed.items() if n.startswith(probes.GROUP)}
        for group, model in self.models.items():
            if group not in self._probes:
                step = next(step for step in self.steps if step.model is model)
                self._probes[group] = Probe.capture(step, batch)
            values |= self._probes[group].record(group)
        return values

    def names(self) -> dict[str, str]:
        return {group: _given_name(model) for group, model in self.models.items()}

    def load_weights(self, values: Values) -> None:
        """Restores the models alone."""
        for group, model in self.models.items():
            if any(name.startswith(f"{group}/") for name in values):
                _restore(Saver({group: model.variables}), values)


def restore_model(model: keras.Model, checkpoint: Checkpoint) -> None:
    """Loads a model from the group that fits it. If several fit, its name chooses one."""
    values, names = checkpoint.values, checkpoint.progress.get("models") or {"model": ""}
    savers = {group: Saver({group: model.variables}) for group in names}
    fitting = [group for group, saver in savers.items() if not saver.misfit(values)]
    if len(fitting) > 1:
        fitting = [group for group in fitting if names[group] == _given_name(model)]
        if len(fitting) != 1:
            raise ValueError(
                "Several of this run's models have this one's shape. Give each its own `name=`."
            )
    group = fitting[0] if fitting else "model"
    _restore(savers[group], values)
    models.answer_in_float32(model)
    _verified(model, group, values)


def _count_not_finite(values: Values) -> dict[str, int]:
    numbers = {name: value for name, value in values.items() if value.dtype.kind not in "OSU"}
    return {name: int(np.sum(~np.isfinite(v))) for name, v in numbers.items()}


def _restore(saver: Saver, values: Values) -> None:
    values = migrations.weights(values, saver.misfit)
    if misfit := saver.misfit(values):
        raise Mismatch(f"The checkpoint does not fit this model: {misfit}.")
    saver.restore(values)


def _verified(model: keras.Model, group: str, values: Values) -> Probe:
    probe = Probe.stored(model, group, values)
    if mismatch := probe.mismatch(group, values):
        raise Mismatch(f"The model has changed since it was trained: {mismatch}.")
    return probe


def _given_name(model: keras.Model) -> str:
    """The name that the user gave, or "". Keras numbers its own names anew in each process."""
    stem = re.sub(r"_\d+$", "", model.name).replace("_", "")
    return "" if stem == type(model).__name__.lower() else model.name
