"""Whether a `fit` is the one that wrote a checkpoint.

The script is known to be the same. But it may build its model from a configuration file or the
environment, and its data may have changed.
"""

from __future__ import annotations  # Keras 2 lacks some of these types.

import json
import math

import numpy as np

from common.base import internals
from common.base.backend import Nest, tf
from common.launch.fits.fit import Fit
from common.launch.fits.position import TOLERANCE
from common.training import probes

SAMPLED_VALUES = 10**6  # Of each array of data.
_ARGUMENTS = ("batch_size", "epochs", "initial_epoch", "steps_per_epoch", "shuffle")
_ARGUMENTS += ("validation_split", "validation_steps", "validation_freq")  # type: ignore[assignment]


def settings_of(fit: Fit) -> dict[str, str]:
    """The keys complete the sentence "... has changed"."""
    model = fit.model
    inputs = fit.keras.layers.InputLayer
    layers = [each for each in internals.all_layers(model)[1:] if not isinstance(each, inputs)]
    described = {f"fit's {name}": _describe(fit.arguments[name]) for name in _ARGUMENTS}
    described["the model's number of layers"] = len(layers)
    described |= {f"layer {i} of the model": _describe(each) for i, each in enumerate(layers, 1)}
    described["the optimizer"] = _describe(getattr(model, "optimizer", None))
    described["the loss"] = _describe(getattr(model, "loss", None))
    described["steps_per_execution"] = _describe(getattr(model, "steps_per_execution", None))
    given = getattr(fit.arguments["callbacks"], "callbacks", fit.arguments["callbacks"]) or []
    described["the list of callbacks"] = [type(each).__name__ for each in tf.nest.flatten(given)]
    return {name: json.dumps(value, sort_keys=True) for name, value in described.items()}


def _describe(value: Nest) -> Nest:
    """Its class and, for one of Keras's own, the plain values in its config."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    kind = getattr(value, "__name__", type(value).__name__)
    is_standard = type(value).__module__.startswith(("keras.", "tf_keras."))
    if not (is_standard and hasattr(value, "get_config")) or hasattr(value, "layers"):
        return kind
    try:
        config = value.get_config()
    except (NotImplementedError, TypeError, ValueError):  # It holds an object of the script's.
        return kind
    plain = {
        name: each
        for name, each in config.items()
        if name not in ("name", "seed") and isinstance(each, bool | int | float | str | tuple)
    }
    return {"class": kind} | {name: _describe(each) for name, each in plain.items()}


def change_in(now: dict[str, str], before: dict[str, str]) -> str:
    for name, text in now.items():
        if text != before.get(name):
            old, new = json.loads(before.get(name, "null")), json.loads(text)
            if isinstance(old, dict) and isinstance(new, dict) and old["class"] == new["class"]:
                key = next(key for key in old | new if old.get(key) != new.get(key))
                return f"{key} in {name} has changed from {old.get(key)} to {new.get(key)}"
            old, new = (each["class"] if isinstance(each, dict) else each for each in (old, new))
            return f"{name} has changed from {old} to {new}"
    return ""


def data_of(fit: Fit, first_batch: np.ndarray | None) -> np.ndarray:
    """A digest of the data's size and first batch, and of evenly spaced rows of each array."""
    given = [fit.arguments[name] for name in ("x", "y", "sample_weight", "validation_data")]
    arrays = [each for each in tf.nest.flatten(given) if isinstance(each, np.ndarray) and each.ndim]
    samples = [each[:: math.ceil((each.size + 1) / SAMPLED_VALUES)] for each in arrays]
    sizes = [fit.callbacks.params.get("steps") or 0, *map(len, arrays)]
    digits = np.frombuffer(np.array(sizes).tobytes(), np.uint8)  # So that any change is large.
    return np.vstack(
        [probes.digest([digits, *samples]), *([] if first_batch is None else first_batch)]
    )


def is_same_data(now: np.ndarray, before: np.ndarray) -> bool:
    return probes.agree(now[:1], before[:1], 0) and probes.agree(now, before, TOLERANCE)
