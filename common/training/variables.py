"""The variables of all a run's steps, as groups in a checkpoint.

The step that `Run.batches` was given has `model/`, `optimizer/` and `step/`. The others have
`model.2/` and so on, in the order they were made.
"""

import re
from collections.abc import Mapping

import numpy as np

from common.base.backend import keras
from common.hardware import models
from common.hardware.saver import Saver
from common.hardware.step import TrainStep
from common.training import migrations
from common.training.checkpoints import Checkpoint

Values = Mapping[str, np.ndarray]


class Variables:
    def __init__(self) -> None:
        self.steps: list[TrainStep] = []
        self.models: dict[str, keras.Model] = {}  # By group.
        self._savers: dict[str, Saver] = {}  # By the group that each step is sure to have.
        self._unclaimed: dict[str, np.ndarray] = {}  # Saved by steps that are yet to be made.

    def add(self, step: TrainStep) -> None:
        """Takes the step on, and restores it if the checkpoint that was loaded has its values."""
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
        self._claim(suffix)

    def load(self, values: Values) -> list[TrainStep]:
        """Restores the steps. Returns those that `values` have nothing for."""
        lead = self.steps[0].variables["step"]
        self._unclaimed = migrations.with_state_unpacked(values, lead)
        pairs = zip(self.steps, self._savers, strict=True)
        return [step for step, suffix in pairs if not self._claim(suffix)]

    def _claim(self, suffix: str) -> bool:
        groups = tuple(f"{kind}{suffix}/" for kind in ("model", "optimizer", "step"))
        names = [name for name in self._unclaimed if name.startswith(groups)]
        if names:
            self._savers[suffix].restore({name: self._unclaimed.pop(name) for name in names})
        return bool(names)

    def snapshot(self) -> dict[str, np.ndarray]:
        values = dict(self._unclaimed)
        for saver in self._savers.values():
            values |= saver.snapshot()
        return values

    def names(self) -> dict[str, str]:
        return {group: _given_name(model) for group, model in self.models.items()}

    def load_weights(self, values: Values) -> None:
        """Restores the models alone."""
        for group, model in self.models.items():
            if any(name.startswith(f"{group}/") for name in values):
                Saver({group: model.variables}).restore(values)


def restore_model(model: keras.Model, checkpoint: Checkpoint) -> None:
    """Loads a model from the group that fits it, or of several such, the one with its name."""
    values, names = checkpoint.values, checkpoint.progress.get("models") or {"model": ""}
    savers = {group: Saver({group: model.variables}) for group in names}
    fitting = [group for group, saver in savers.items() if not saver.misfit(values)]
    if len(fitting) > 1:
        fitting = [group for group in fitting if names[group] == _given_name(model)]
        if len(fitting) != 1:
            raise ValueError(
                "Several of this run's models have this one's shape. Give each its own `name=`."
            )
    savers[fitting[0] if fitting else "model"].restore(values)
    models.answer_in_float32(model)


def _given_name(model: keras.Model) -> str:
    """Nothing for a name that Keras made up, as its number varies from process to process."""
    stem = re.sub(r"_\d+$", "", model.name).replace("_", "")
    return "" if stem == type(model).__name__.lower() else model.name
