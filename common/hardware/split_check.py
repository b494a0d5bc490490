"""Checks that splitting a batch changes nothing.

A few rows are computed both whole and split. They can agree by luck, as when a masked mean has no
padding yet, so the graph is also searched for statistics of the whole batch.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from common.base.backend import Nest, tf
from common.hardware import batch_statistics, graphs, shards, split_layers
from common.hardware.gradients import Gradients
from common.hardware.shards import Batch, Shard
from common.hardware.strategy import Replicas

ROWS = 7  # A prime, so that the shards are uneven and need padding.
EXACT, ROUNDED = 1e-4, 2e-2  # The relative errors that rounding explains, in 32 and in 16 bits.
# What a function raises when it cannot take a batch of another size.
SHAPE_ERRORS = (ValueError, TypeError, RuntimeError, IndexError, tf.errors.InvalidArgumentError)


class _Outcome(NamedTuple):
    outputs: list[np.ndarray]
    changed: dict[int, tuple[str, np.ndarray]]  # Each changed variable's name and value, by its id.
    tolerance: float


def obstacle(gradients: Gradients, replicas: Replicas, batch: Batch) -> str:
    """Why splitting would change this step's result. It is empty if nothing would change."""
    size = shards.rows_in(batch.arrays)
    in_part = math.ceil(size / len(replicas.names) / replicas.accumulate)
    few = batch._replace(arrays=shards.take(batch.arrays, np.arange(min(size, ROWS, 3 * in_part))))

    def split(placed: Nest) -> list[tf.Tensor]:
        def on_replica(shard: Shard) -> list[tf.Tensor]:
            return gradients.summed(functools.partial(gradients.by_row, is_split=True), shard)

        strategy = replicas.strategy
        return strategy.experimental_local_results(strategy.run(on_replica, (placed,)))[0]

    try:
        with gradients.tracing(), in_float32():
            with tf.device(replicas.devices[0]):
                undivided = tf.nest.map_structure(tf.identity, shards.undivided(few))
                whole = _outcome(functools.partial(gradients.by_row, is_split=False), undivided)
            if gradients.draws_freely:
                return "it draws from tf.random, not from common.nn's normal_noise or Dropout"
            with tf.device(replicas.devices[0] if replicas.alone else None):
                parts = _outcome(split, shards.place(few, replicas, is_split=True).shards)
            if difference := _difference(whole, parts):
                return difference
            with tf.device(replicas.devices[0]), split_layers.left_out():
                op = batch_statistics.find(gradients.row_outputs, undivided)
            return op and f"the op {op} computes a statistic of the whole batch"
    except SHAPE_ERRORS as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"it fails on a part of a batch ({first_line[:200]})"


def _outcome(fn: Callable[[Nest], list[tf.Tensor]], shard: Nest) -> _Outcome:
    """Calls `fn`, and then undoes what it did to any variable."""
    graph = tf.function(lambda: fn(shard), autograph=False).get_concrete_function()
    variables = graph.variables if graphs.has_op(graph, graphs.ASSIGNING_OPS) else ()
    before = [tf.identity(variable) for variable in variables]  # This copies no memory yet.
    outputs, changed = [each.numpy() for each in graph()], {}
    for variable, value in zip(variables, before, strict=True):
        if tf.reduce_any(tf.not_equal(variable, value)):
            changed[id(variable)] = variable.name.partition(":")[0], variable.numpy()
            variable.assign(value)
    return _Outcome(outputs, changed, tolerance_of(graph))


def _difference(whole: _Outcome, parts: _Outcome) -> str:
    for key, (name, value) in whole.changed.items():
        if key not in parts.changed or not agree(parts.changed[key][1], value, whole.tolerance):
            return f"the variable {name} is updated from the whole batch"
    pairs = zip(parts.outputs, whole.outputs, strict=True)
    if not all(agree(ours, expected, whole.tolerance) for ours, expected in pairs):
        return "a row's loss depends on the other rows, or on its position among them"
    return ""


def agree(ours: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if np.shape(ours) != np.shape(expected):
        return False
    if expected.dtype.kind in "biuOS":
        return np.array_equal(ours, expected)
    ours, expected = ours.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.0)
    return np.allclose(ours, expected, rtol=0, atol=tolerance * scale + 1e-7, equal_nan=True)


def tolerance_of(graph: tf.types.experimental.ConcreteFunction) -> float:
    tensors = (tensor for op in graph.graph.get_operations() for tensor in op.outputs)
    return ROUNDED if any(each.dtype in (tf.float16, tf.bfloat16) for each in tensors) else EXACT


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """A GPU multiplies in TF32 by default, whose rounding could hide a difference."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
