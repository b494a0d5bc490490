"""Checks that saved weights are used with the model and the data that they were trained with.

Matching shapes do not prove that: an edited activation changes none. So each checkpoint records a
call of the model, on two rows of a training batch, and the model must give the same outputs after
it is restored. It also records a digest of the first batch, which a resumed run must reproduce.
"""

from __future__ import annotations  # Keras 2, which the Estimator uses, has no keras.Layer.

import collections
import contextlib
import json
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple
from unittest import mock

import numpy as np

from common.base import console, internals, row_keys
from common.base.backend import Nest, keras, tf
from common.hardware import graphs
from common.hardware.shards import rows_in, take
from common.hardware.step import TrainStep

GROUP = "probe/"  # The prefix of a probe's entries in a checkpoint.
ROWS, MAX_CALLS, PROJECTIONS = 2, 16, 16
# The relative difference that rounding explains. A GPU multiplies in TF32, with 10 bits.
EXACT, ROUNDED = 1e-3, 3e-2

Arrays = dict[str, np.ndarray]


class _Call(NamedTuple):
    layer: int  # Its position among the model's layers that have weights. The model itself is 0.
    arguments: Nest  # The positional and the keyword arguments.


class _Captured(BaseException):
    """Ends a trace early. Keras would add its own text to an ordinary exception."""


class Probe:
    """Some calls of a model or its layers, which can be replayed with the current weights."""

    def __init__(self, model: keras.Model, calls: list[_Call]):
        self._model, self._calls, self._layers = model, calls, _layers_with_weights(model)
        self._device = model.variables[0].value.device
        self._is_rounded = "GPU" in self._device or any(
            layer.compute_dtype != layer.variable_dtype for layer in self._layers
        )
        self._graph: Callable[[], list[tf.Tensor]] | None = None

    @classmethod
    def capture(cls, step: TrainStep, batch: Nest) -> Probe:
        """Takes the calls that the step's loss function makes, if they can be repeated."""
        try:
            probe = cls(step.model, _calls_in_loss(step, batch))
            if probe._is_repeatable():
                probe.record("")
                return probe
        except Exception as error:  # The step works, so this must not end the run.
            console.warn(
                f"{step.model.name} cannot be called again on a few rows "
                f"({type(error).__name__}), so a later edit to it is noticed "
                "only if its shapes change."
            )
        return cls(step.model, [])

    @classmethod
    def stored(cls, model: keras.Model, group: str, values: Mapping[str, np.ndarray]) -> Probe:
        """The probe in a checkpoint. It has no calls if the checkpoint has none."""
        calls = json.loads(str(values.get(f"{GROUP}{group}/calls", "[]")))
        return cls(model, [_Call(layer, _decoded(each, values)) for layer, each in calls])

    def __bool__(self) -> bool:
        return bool(self._calls)

    def record(self, group: str) -> Arrays:
        """The entries for a checkpoint."""
        if not self._calls:
            return {}
        prefix = f"{GROUP}{group}/"
        inputs: Arrays = {}
        calls = [(call.layer, _encoded(call.arguments, prefix, inputs)) for call in self._calls]
        return inputs | {
            prefix + "calls": np.array(json.dumps(calls)),
            prefix + "outputs": self._outputs(),
            prefix + "rounded": np.array(self._is_rounded),
        }

    def mismatch(self, group: str, values: Mapping[str, np.ndarray]) -> str:
        """Says why the model does not give the recorded outputs. It is empty if they match."""
        if not self._calls:
            return ""
        try:
            outputs = self._outputs()
        except (TypeError, ValueError, LookupError, AttributeError, tf.errors.InvalidArgumentError):
            return "it no longer takes the inputs that it was trained on"
        rounded = self._is_rounded or values[f"{GROUP}{group}/rounded"]
        if agree(outputs, values[f"{GROUP}{group}/outputs"], ROUNDED if rounded else EXACT):
            return ""
        return "the saved weights no longer give the outputs that they gave in training"

    def _outputs(self) -> np.ndarray:
        with tf.device(self._device):
            return digest([tensor.numpy() for tensor in self._traced()()])

    def _traced(self) -> tf.types.experimental.ConcreteFunction:
        if self._graph is None:
            with tf.device(self._device):
                self._graph = tf.function(self._replay, autograph=False).get_concrete_function()
        return self._graph

    def _replay(self) -> list[tf.Tensor]:
        outputs = []
        with _fixed_draws():
            for call in self._calls:
                arguments, keywords = tf.nest.map_structure(_as_tensor, call.arguments)
                outputs += tf.nest.flatten(self._layers[call.layer](*arguments, **keywords))
        return [each for each in outputs if tf.is_tensor(each) and each.dtype.is_floating]

    def _is_repeatable(self) -> bool:
        return not graphs.has_op(self._traced(), graphs.RANDOM_OPS + graphs.ASSIGNING_OPS)


def digest(arrays: Nest) -> np.ndarray:
    """A few random projections of each array, which rounding changes only a little."""
    rows = []
    for array in map(np.ravel, tf.nest.flatten(arrays)):
        if array.dtype.kind in "OSU":
            array = np.array([zlib.crc32(repr(item).encode()) for item in array.tolist()]) % 997
        # Large values are compressed, so that they do not hide a change in the small ones.
        values = np.arcsinh(
            np.nan_to_num(array.astype(np.float64), nan=-7, posinf=1e9, neginf=-1e9)
        )
        draws = np.random.RandomState(0).random_sample((2, len(values)))  # NumPy never changes it.
        bins = (draws[0] * PROJECTIONS).astype(int)
        rows.append(np.bincount(bins, values * (draws[1] - 0.5), PROJECTIONS))
    return np.array(rows).reshape(-1, PROJECTIONS)


def agree(ours: np.ndarray, recorded: np.ndarray, tolerance: float) -> bool:
    """Whether two digests differ by no more than rounding."""
    if ours.shape != recorded.shape:
        return False
    error, size = (np.linalg.norm(each, axis=1) for each in (ours - recorded, recorded))
    return bool(np.all(error <= tolerance * size + 1e-6))


def _layers_with_weights(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in internals.all_layers(model) if layer.weights]


def _calls_in_loss(step: TrainStep, batch: Nest) -> list[_Call]:
    """Traces the loss function, and computes only the inputs of its outermost layer calls."""
    given = [batch, *([] if step.first_state is None else [step.first_state])]
    given = take(given, np.arange(ROWS) % rows_in(batch))
    positions = {id(layer): i for i, layer in enumerate(_layers_with_weights(step.model))}
    calls: list[_Call] = []
    tensors: list[tf.Tensor] = []
    call, is_nested = keras.Layer.__call__, False

    def trace() -> None:
        graph = tf.compat.v1.get_default_graph()

        def record(layer: keras.Layer, *arguments: Nest, **keywords: Nest) -> Nest:
            nonlocal is_nested
            if is_nested or id(layer) not in positions:
                return call(layer, *arguments, **keywords)
            if tf.compat.v1.get_default_graph() is graph:  # A loop's tensors cannot be fetched.
                inference = {name: v for name, v in keywords.items() if name != "training"}
                arguments = tuple(False if each is True else each for each in arguments)
                calls.append(_Call(positions[id(layer)], (arguments, inference)))
            if layer is step.model or len(calls) == MAX_CALLS:
                raise _Captured
            is_nested = True
            try:
                return call(layer, *arguments, **keywords)
            finally:
                is_nested = False

        with mock.patch.object(keras.Layer, "__call__", record), contextlib.suppress(_Captured):
            step.loss_fn(*tf.nest.map_structure(_as_tensor, given))
        tensors.extend(tf.identity(each) for each in filter(tf.is_tensor, tf.nest.flatten(calls)))

    with tf.device(step.hardware.devices[0]), _fixed_draws():
        values = iter(tf.compat.v1.wrap_function(trace, []).prune([], tensors)())
    return tf.nest.map_structure(
        lambda each: np.asarray(next(values).numpy()) if tf.is_tensor(each) else each, calls
    )


def _fixed_draws() -> contextlib.AbstractContextManager[None]:
    return row_keys.keyed_by(np.arange(ROWS, dtype=np.uint32))


def _as_tensor(value: object) -> object:
    return tf.constant(value) if isinstance(value, np.ndarray) else value


def _encoded(value: Nest, prefix: str, arrays: Arrays) -> Nest:
    """A structure as JSON. Its arrays are put in `arrays`, and referred to by name."""
    if isinstance(value, np.ndarray):
        name = f"{prefix}input.{len(arrays)}"
        arrays[name] = value.astype(bytes) if value.dtype == object else value
        return {"array": name}
    if isinstance(value, Mapping):
        return {"dict": {key: _encoded(item, prefix, arrays) for key, item in value.items()}}
    if isinstance(value, list):
        return [_encoded(item, prefix, arrays) for item in value]
    if isinstance(value, tuple):
        items = _encoded(list(value), prefix, arrays)
        return {"tuple": items, "fields": getattr(value, "_fields", None)}
    return value


def _decoded(value: Nest, arrays: Mapping[str, np.ndarray]) -> Nest:
    match value:
        case {"array": name}:
            return arrays[name]
        case {"dict": items}:
            return {key: _decoded(item, arrays) for key, item in items.items()}
        case {"tuple": items, "fields": None}:
            return tuple(_decoded(items, arrays))
        case {"tuple": items, "fields": fields}:
            return collections.namedtuple("Fields", fields)(*_decoded(items, arrays))
        case list():
            return [_decoded(item, arrays) for item in value]
    return value
