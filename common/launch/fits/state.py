"""The state of a `fit`'s variables and callbacks, and its form in a checkpoint."""

from __future__ import annotations  # Keras 2 lacks some of these types.

import json
import weakref
from collections.abc import Mapping

import numpy as np

from common.base.backend import Nest, keras, tf
from common.hardware.saver import Saver
from common.launch import internals
from common.launch.fits.fit import Fit

_PLAIN = (type(None), bool, int, float, str, np.number, np.bool_, np.ndarray)
# Keras sets these again. It negates `min_delta` in a new callback's first epoch.
_NOT_SAVED = ("params", "min_delta")
# What each model's train function uses. A later fit may run it without tracing it again.
_step_variables: weakref.WeakKeyDictionary[keras.Model, dict[int, tf.Variable]] = (
    weakref.WeakKeyDictionary()
)


def saver_of(fit: Fit) -> Saver:
    """Call this after a step, which builds the model, the optimizers and the metrics."""
    model = fit.model
    optimizers = [v for v in vars(model).values() if isinstance(v, fit.keras.optimizers.Optimizer)]
    groups = {
        "model": list(model.variables),
        "optimizer": [variable for optimizer in optimizers for variable in optimizer.variables],
        "metrics": [variable for metric in model.metrics for variable in metric.variables],
    }
    if model.run_eagerly and fit.epoch_iterator:
        groups["seed"] = [internals.GLOBAL_SEED_GENERATOR.get()().state]
    # A custom train_step may use any other variable, such as those of a global optimizer.
    used, extended = _step_variables.setdefault(model, {}), model.distribute_strategy.extended
    for variable in (each for trace in fit.traces for each in trace.graph.variables):
        whole = extended.value_container(variable)
        used[id(whole)] = whole
    known = {id(getattr(each, "value", None)) for group in groups.values() for each in group}
    known |= {id(each) for group in groups.values() for each in group}
    return Saver(groups | {"step": [v for key, v in used.items() if key not in known]})


class Callbacks:
    """Saves each attribute of a callback that changes in training, if it is numbers or arrays."""

    def __init__(self, fit: Fit):
        """Create it after `on_train_begin`."""
        self._logs = fit.callbacks_of("CSVLogger")
        self._boards = fit.callbacks_of("TensorBoard")
        stateless = fit.callbacks_of("ProgbarLogger") + self._logs
        self._callbacks = [each for each in fit.callbacks.callbacks if each not in stateless]
        self._initial = list(map(self._leaves, self._callbacks))
        self._fit = fit

    def custom(self) -> list[str]:
        """The names of those that may have other state."""
        kinds = {type(callback) for callback in self._fit.callbacks.callbacks}
        return sorted(
            kind.__name__
            for kind in kinds
            if kind.__name__ == "LambdaCallback"
            or kind is not getattr(self._fit.keras.callbacks, kind.__name__, None)
        )

    def _leaves(self, callback: Nest) -> dict[str, list[object]]:
        leaves = {n: _plain_leaves(v) for n, v in vars(callback).items() if n not in _NOT_SAVED}
        if callback in self._boards:  # Its other attributes describe this process's profiler.
            leaves = {n: each for n, each in leaves.items() if type(vars(callback)[n]) is int}
        return {name: each for name, each in leaves.items() if each is not None}

    def save(self) -> dict[str, Nest]:
        attributes = [
            {
                name: getattr(callback, name)
                for name, leaves in self._leaves(callback).items()
                if name not in initial or list(map(id, leaves)) != list(map(id, initial[name]))
            }
            for callback, initial in zip(self._callbacks, self._initial, strict=True)
        ]
        return {"attributes": attributes, "logs": [_read(log.filename) for log in self._logs]}

    def restore(self, state: dict[str, Nest]) -> None:
        for callback, attributes in zip(self._callbacks, state["attributes"], strict=True):
            vars(callback).update(attributes)

    def restore_logs(self, state: dict[str, Nest], next_epoch: int | None) -> None:
        """Puts each CSV log back as it was. `next_epoch` is None if the fit had finished."""
        for log, saved in zip(self._logs, state["logs"], strict=True):
            now, next_row = _read(log.filename), f"{next_epoch}{log.sep}".encode()
            later = now[len(saved) :] if saved else now.partition(b"\n")[2]
            # Another run may have appended its own rows since.
            if not (log.append and now.startswith(saved)) or later.startswith(next_row):
                with tf.io.gfile.GFile(log.filename, "wb") as file:
                    file.write(now := saved)
            log.csv_file.close()
            log.csv_file = tf.io.gfile.GFile(log.filename, "a")
            self._fit.cleanup.callback(setattr, log, "append_header", log.append_header)
            log.append_header = not now


def _read(path: str) -> bytes:
    if not tf.io.gfile.exists(path):
        return b""
    with tf.io.gfile.GFile(path, "rb") as file:
        return file.read()


def _plain_leaves(value: object) -> list[object] | None:
    """The numbers, strings and arrays in a structure, or None if it holds anything else."""
    if type(value) in (list, tuple, dict):
        assert isinstance(value, list | tuple | dict)
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        leaves = list(map(_plain_leaves, parts))
        return None if None in leaves else [leaf for each in leaves for leaf in each or ()]
    is_array = isinstance(value, tf.Tensor | np.ndarray)
    if is_array:
        return None if np.asarray(value).dtype == object else [value]
    return [value] if isinstance(value, _PLAIN) else None


def packed(state: Nest) -> dict[str, np.ndarray]:
    """A structure as JSON and arrays. Unlike a pickle, loading it runs no code."""
    arrays: dict[str, np.ndarray] = {}

    def encoded(value: Nest) -> Nest:
        if isinstance(value, dict):
            return {"dict": [[encoded(key), encoded(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(encoded, value))}
        if not isinstance(value, bytes | np.ndarray | np.generic | tf.Tensor):
            return value
        name = f"state/{len(arrays)}"
        if isinstance(value, bytes):
            arrays[name] = np.frombuffer(value, np.uint8)
            return {"bytes": name}
        arrays[name] = storable(np.asarray(value))
        return {"array": name}

    text = json.dumps(encoded(state)).encode()
    return arrays | {"state/json": np.frombuffer(text, np.uint8)}


def unpacked(arrays: Mapping[str, np.ndarray]) -> Nest:
    def decoded(value: Nest) -> Nest:
        match value:
            case {"dict": items}:
                return dict(items)
            case {"list": items}:
                return items
            case {"tuple": items}:
                return tuple(items)
            case {"bytes": name}:
                return arrays[name].tobytes()
        return arrays[value["array"]][()]

    return json.loads(arrays["state/json"].tobytes(), object_hook=decoded)


def storable(array: np.ndarray) -> np.ndarray:
    """NumPy's files cannot hold bfloat16, or strings as objects."""
    if array.dtype == object:
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.kind == "V" else array
