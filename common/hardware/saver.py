"""The saver, pinned to the local CPU.

TensorFlow's own saver puts its save ops beside the variables. On a GPU those ops have no kernel.
On a remote worker they write to the worker's disk, or must connect back to the client, which NAT
prevents. This saver copies the values into this process's memory, so no device sees a file name.
"""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from common.base.backend import keras, tf
from common.base.errors import UserError
from common.base.internals import local_cpu
from common.hardware import recurrent_state


class Saver:
    def __init__(self, groups: Mapping[str, Sequence["keras.Variable | tf.Variable"]]):
        """`groups` holds Keras or TensorFlow variables, as in {"model": model.variables}."""
        self._groups = list(groups)
        self._variables = {}
        seen: collections.Counter[str] = collections.Counter()
        for group, variables in groups.items():
            for variable in variables:
                # Keras numbers layers by how many the process has made, so we number them again.
                name = group + "/" + re.sub(r"_\d+(?=[/_]|$)", "", _path(variable))
                self._variables[f"{name}.{seen[name]}"] = variable
                seen[name] += 1
        self._fetch = tf.function(self._local_copies, autograph=False)

    def _local_copies(self) -> list[tf.Tensor]:
        """One graph fetches all values at once, where each eager read would take a round trip.

        Threads would not help, because reading a remote device from several can crash TensorFlow.
        """
        with tf.device(local_cpu()):
            return [tf.identity(tf.convert_to_tensor(v)) for v in self._variables.values()]

    def snapshot(self) -> dict[str, np.ndarray]:
        values = (np.asarray(copy.numpy()) for copy in self._fetch())
        return dict(zip(self._variables, values, strict=True))

    def misfit(self, values: Mapping[str, np.ndarray]) -> str:
        """Describes how `values` differ from the variables. It is empty if they fit."""
        differences = (self._difference(f"{group}/", values) for group in self._groups)
        return next(filter(None, differences), "")

    def _difference(self, prefix: str, values: Mapping[str, np.ndarray]) -> str:
        ours = {key: tuple(v.shape) for key, v in self._variables.items() if key.startswith(prefix)}
        saved = {key: value.shape for key, value in values.items() if key.startswith(prefix)}
        if ours == saved:
            return ""
        now, before = _optimizer_of(ours), _optimizer_of(saved)
        if now and before and now != before:
            return f"the optimizer is now {now}, but the checkpoint was trained with {before}"
        changed = [key for key in ours | saved if ours.get(key) != saved.get(key)]
        if not (changed := [key for key in changed if not _is_seed(key)]):
            return (
                "the number of layers that draw random numbers, such as Dropout, is now "
                f"{sum(map(_is_seed, ours))}, but it was {sum(map(_is_seed, saved))}"
            )
        key = changed[0]
        subject = self._subject(key, optimizer=now)
        if key not in ours:
            return f"{subject} is in the checkpoint, but no longer exists"
        if key in saved:
            return f"{subject} has shape {ours[key]}, but {saved[key]} in the checkpoint"
        replaced = next((other for other in changed if other not in ours), None)
        instead = f", which has {_path_in(replaced)} instead" if replaced else ""
        return f"{subject} is not in the checkpoint{instead}"

    def _subject(self, key: str, optimizer: str) -> str:
        path = _path(self._variables[key]) if key in self._variables else _path_in(key)
        if path == recurrent_state.VARIABLE_NAME:
            return "the recurrent state"
        layer, _, name = path.rpartition("/")
        if optimizer:
            return f"the {optimizer} optimizer's variable {name}"
        return f"the weight '{name}' of layer {layer}" if layer else f"the variable {name}"

    def restore(self, values: Mapping[str, np.ndarray]) -> None:
        """Sets all the variables. If `values` do not fit them, it sets none."""
        if misfit := self.misfit(values):
            raise UserError(
                f"The checkpoint does not fit this model: {misfit}.\n"
                "Undo the change to the model, or train it in another --model_dir."
            )
        for key, variable in self._variables.items():
            with tf.device(local_cpu()):
                value = tf.constant(values[key])
            variable.assign(value)


def _path(variable: "keras.Variable | tf.Variable") -> str:
    return getattr(variable, "path", None) or variable.name.partition(":")[0]


def _path_in(key: str) -> str:
    """`model/dense/kernel.1` gives `dense_1/kernel`, as Keras would name the second such layer."""
    path, _, index = key.partition("/")[2].rpartition(".")
    layer, _, name = path.rpartition("/")
    return f"{layer}_{index}/{name}" if layer and index != "0" else path


def _is_seed(key: str) -> bool:
    return "seed_generator_state" in key


def _optimizer_of(keys: Iterable[str]) -> str:
    """The name of the optimizer whose variables these are, if they are an optimizer's."""
    name = next((key.split("/")[-2] for key in keys if key.endswith("/iteration.0")), "")
    classes = {each.lower(): each for each in dir(keras.optimizers)}
    return classes.get(name.lower().replace("_", ""), name)
