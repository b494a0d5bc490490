"""The saver, pinned to the local CPU.

TensorFlow's own puts its save ops beside the variables. On a GPU they have no kernel; on a remote
worker they write to the worker's disk, or must call the client back, which NAT forbids. This one
pulls the values into this process's memory, and no device ever sees a file name.
"""

import collections
import re
from collections.abc import Mapping, Sequence

import numpy as np

from common.base.backend import keras, tf
from common.base.errors import UserError
from common.base.internals import local_cpu


class Saver:
    def __init__(self, groups: Mapping[str, Sequence["keras.Variable | tf.Variable"]]):
        """`groups` holds Keras or TensorFlow variables, as in {"model": model.variables}."""
        self._groups = tuple(f"{group}/" for group in groups)
        self._variables = {}
        seen: collections.Counter[str] = collections.Counter()
        for group, variables in groups.items():
            for variable in variables:
                # Keras numbers layers by how many the process has made; count them afresh.
                path = getattr(variable, "path", None) or variable.name.partition(":")[0]
                name = group + "/" + re.sub(r"_\d+(?=[/_]|$)", "", path)
                self._variables[f"{name}.{seen[name]}"] = variable
                seen[name] += 1
        self._pull = tf.function(self._local_copies, autograph=False)

    def _local_copies(self) -> list[tf.Tensor]:
        """One graph fetches all values side by side, where eager reads would each wait for a round
        trip. Threads are no cure: reading a remote device from several can crash TensorFlow."""
        with tf.device(local_cpu()):
            return [tf.identity(tf.convert_to_tensor(v)) for v in self._variables.values()]

    def snapshot(self) -> dict[str, np.ndarray]:
        values = (np.asarray(copy.numpy()) for copy in self._pull())
        return dict(zip(self._variables, values, strict=True))

    def misfit(self, values: Mapping[str, np.ndarray]) -> str:
        """How `values` fail to fit the variables, or nothing if they do fit."""
        ours = {name: tuple(variable.shape) for name, variable in self._variables.items()}
        saved = {name: v.shape for name, v in values.items() if name.startswith(self._groups)}
        for name in sorted(ours.keys() | saved.keys()):
            if ours.get(name) != saved.get(name):
                there, here = saved.get(name, "absent"), ours.get(name, "absent")
                return f"{name} is {there} there and {here} here"
        return ""

    def restore(self, values: Mapping[str, np.ndarray]) -> None:
        """Sets all the variables or, if `values` does not fit them, none."""
        if misfit := self.misfit(values):
            raise UserError(
                f"The checkpoint does not fit this model: {misfit}.\n"
                "Undo the change to the model, or train it in another --model_dir."
            )
        for name, variable in self._variables.items():
            with tf.device(local_cpu()):
                value = tf.constant(values[name])
            variable.assign(value)
