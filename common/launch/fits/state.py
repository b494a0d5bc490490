"""The state of a `fit`'s variables, and the form that other state has in a checkpoint."""

from __future__ import annotations  # Keras 2 lacks some of these types.

import json
import weakref
from collections.abc import Mapping

import numpy as np

from common.base.backend import Nest, keras, tf
from common.hardware.saver import Saver
from common.launch import internals
from common.launch.fits.fit import Fit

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
