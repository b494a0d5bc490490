"""Whether a `fit` is the one that wrote a checkpoint.

The script is known to be the same. But it may build its model from a configuration file or the
environment, and its data may have changed.
"""

from __future__ import annotations  # Keras 2 lacks some of these types.

import json
import math
import os
import textwrap

import numpy as np

from common.base import internals
from common.base.backend import Nest, tf
from common.data import sources
from common.launch.fits.fit import Fit
from common.launch.fits.position import TOLERANCE
from common.training import probes
from common.training.iterators import parts_of

SAMPLED_VALUES, SAMPLED_FILES = 10**6, 1000  # Of each array of data, and each list of files.
# Not `initial_epoch`, which a script that loads its own checkpoints computes from them.
_ARGUMENTS = (
    *("batch_size", "epochs", "steps_per_epoch", "shuffle", "class_weight"),
    *("validation_split", "validation_steps", "validation_freq"),
)
_NOT_SETTINGS = ("name", "seed", "learning_rate", "vocabulary_size", "function")


def settings_of(fit: Fit) -> dict[str, str]:
    """The keys complete the sentence "... has changed"."""
    model, optimizer = fit.model, getattr(fit.model, "optimizer", None)
    inputs = fit.keras.layers.InputLayer
    _, *parts = internals.all_layers(model)
    layers = [each for each in parts if not isinstance(each, inputs)]
    described = {f"fit's {name}": _describe(fit.arguments[name]) for name in _ARGUMENTS}
    described["the model's number of layers"] = len(layers)
    described |= {f"layer {i} of the model": _describe(each) for i, each in enumerate(layers, 1)}
    described["the optimizer"] = _describe(optimizer)
    if optimizer is not None and not int(np.asarray(optimizer.iterations.numpy())):
        # Once the optimizer has trained, as in a model that was loaded, its rate is state.
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        described["the learning rate"] = _describe(_config_of(inner).get("learning_rate"))
    described["the loss"] = _describe(getattr(model, "loss", None))
    described["steps_per_execution"] = _describe(getattr(model, "steps_per_execution", None))
    given = getattr(fit.arguments["callbacks"], "callbacks", fit.arguments["callbacks"]) or []
    described["the list of callbacks"] = [type(each).__name__ for each in tf.nest.flatten(given)]
    return {name: json.dumps(value, sort_keys=True) for name, value in described.items()}


def _describe(value: Nest) -> Nest:
    """Its class and, for one of Keras's own, its config. Only plain values are kept."""
    if isinstance(value, float | np.floating):
        return float(f"{value:.6g}")  # A config holds float32, and may come from other hardware.
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if not isinstance(value, dict):
        kind, config = getattr(value, "__name__", type(value).__name__), _config_of(value)
    elif "class_name" in value:  # An object in another's config, such as a regularizer.
        kind, config = value["class_name"], value.get("config", {})
    else:
        return {str(name): _describe(each) for name, each in value.items()}
    if not (config and isinstance(config, dict)) or kind.startswith("__"):  # A lambda or an array.
        return kind
    return {"class": kind} | _describe({n: v for n, v in config.items() if n not in _NOT_SETTINGS})


def _config_of(value: Nest) -> dict[str, Nest]:
    is_standard = type(value).__module__.startswith(("keras.", "tf_keras."))
    if not (is_standard and hasattr(value, "get_config")) or hasattr(value, "layers"):
        return {}
    try:
        return value.get_config()
    except (NotImplementedError, TypeError, ValueError):  # It holds an object of the script's.
        return {}


def change_in(now: dict[str, str], before: dict[str, str]) -> str:
    """Describes the first difference between two results of `settings_of`, if there is one."""
    names = [name for name in now if name in before and now[name] != before[name]]
    changes = (_change(name, json.loads(before[name]), json.loads(now[name])) for name in names)
    return next(filter(None, changes), "")


def _change(name: str, old: Nest, new: Nest) -> str:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return f"{name} has changed from {_short(old)} to {_short(new)}"
    for key in ("class", *old, *new):
        if old.get(key) != new.get(key):  # A new release of Keras may add a setting that is None.
            inner_name = name if key == "class" else f"{key} in {name}"
            if change := _change(inner_name, old.get(key), new.get(key)):
                return change
    return ""


def _short(value: Nest) -> str:
    shown = value.get("class", value) if isinstance(value, dict) else value
    return textwrap.shorten(str(shown), 80)


class Data:
    """The data's size and first batch, and samples of its arrays and of the files that it reads."""

    def __init__(self, fit: Fit, first_batch: np.ndarray | None):
        sizes, samples = [fit.callbacks.params.get("steps") or 0], []
        self._paths: list[str] = []
        for array in _arrays_of(fit):
            sizes.append(array.shape[0])
            sample = np.asarray(array[:: math.ceil((math.prod(array.shape) + 1) / SAMPLED_VALUES)])
            first = sample.flat[0] if sample.size else None
            if isinstance(first, bytes | str) and os.path.isfile(first):
                paths = sample.ravel()[:: math.ceil(sample.size / SAMPLED_FILES)]
                self._paths += map(os.fsdecode, paths)
            else:
                samples.append(sample)
        self.record: dict[str, Nest] = {
            "sizes": list(map(int, sizes)),
            "samples": probes.digest(samples),
            "files": sources.of_files(self._paths),
            "first_batch": first_batch,
        }

    def change_from(self, before: dict[str, Nest], started: float) -> str:
        """Names what differs. `started` is the time at which this process began."""
        now = self.record
        if now["sizes"] != before["sizes"]:
            return "the size of the data"
        for path, new, old in zip(self._paths, now["files"], before["files"], strict=False):
            # A file that the script has just written again, such as a TFRecord, may differ in form.
            if new != old and not (os.path.isfile(path) and os.path.getmtime(path) >= started):
                return f"the data file {path}"
        pairs = [(now[name], before[name]) for name in ("samples", "first_batch")]
        known = [(new, old) for new, old in pairs if new is not None and old is not None]
        return "" if all(probes.agree(*pair, TOLERANCE) for pair in known) else "the data"


def _arrays_of(fit: Fit) -> list[Nest]:
    """NumPy's, TensorFlow's and pandas's, including those that a tf.data pipeline starts from."""
    given = [fit.arguments[name] for name in ("x", "y", "sample_weight", "validation_data")]
    found = tf.nest.flatten(given)
    stages = [s for each in found if isinstance(each, tf.data.Dataset) for s in parts_of(each)]
    starts = [tensor for stage in stages for tensor in internals.dataset_tensors(stage)]
    readable = [each for each in starts if each.dtype != tf.variant]
    found += [each if len(each.shape) else each[None] for each in readable]
    dense = [each for each in found if not isinstance(each, tf.RaggedTensor)]
    return [each for each in dense if hasattr(each, "__array__") and len(each.shape)]
