"""Follows a graph's shape arithmetic, to find which sizes are a multiple of the batch size.

The value of a small integer tensor is a NumPy array of objects. Each entry is an int, a `PerRow`,
or None for an unknown number that is the same on every device.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from common.base.backend import tf

MOST_ENTRIES = 32  # A longer tensor is not a shape.


@dataclass(frozen=True)
class PerRow:
    """`count` times the number of rows in the batch. The count is None if it is unknown."""

    count: int | None


Size = int | PerRow | None


class Unproven(Exception):
    """A size is not known well enough to prove anything about the op."""


def is_tracked(tensor: tf.Tensor) -> bool:
    entries = tensor.shape.num_elements()
    return tensor.dtype in (tf.int32, tf.int64) and entries is not None and entries <= MOST_ENTRIES


def array(values: object) -> np.ndarray:
    return np.array(values, dtype=object)


def per_row(sizes: np.ndarray | None) -> np.ndarray:
    """Whether each entry is a multiple of the batch size."""
    return np.vectorize(lambda size: isinstance(size, PerRow), otypes=[bool])(array(sizes))


def integers(sizes: np.ndarray | None) -> np.ndarray:
    if sizes is None or not all(isinstance(size, int) for size in sizes.flat):
        raise Unproven
    return sizes.astype(int)


def product(sizes: list[Size]) -> Size:
    return functools.reduce(_multiply, [1, *sizes])


def total(sizes: list[Size]) -> Size:
    return functools.reduce(_add, [0, *sizes])


def divide(a: Size, b: Size) -> Size:
    if not isinstance(a, PerRow):
        return _plain(operator.floordiv, a, b)
    if isinstance(b, PerRow):
        return _plain(operator.floordiv, a.count, b.count)
    if b == 1:
        return a
    if not a.count or not b or b < 0 or a.count % b:
        raise Unproven
    return PerRow(a.count // b)


def evaluate(op: tf.Operation, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """The values of the outputs of `op`. It raises Unproven if it cannot tell."""
    if op.type in _ARITHMETIC:
        return [array(np.frompyfunc(_ARITHMETIC[op.type], 2, 1)(*inputs))]
    if op.type == "Unpack":
        return list(map(array, np.moveaxis(inputs[0], op.get_attr("axis"), 0)))
    if op.type == "ConcatOffset":
        along = np.arange(len(inputs[1])) == integers(inputs[0]) % len(inputs[1])
        lengths = [shape[along][0] for shape in inputs[1:]]
        return [np.where(along, array(total(lengths[:i])), 0) for i in range(len(lengths))]
    if op.type not in _REARRANGING:
        raise Unproven
    return [array(_REARRANGING[op.type](op, *inputs))]


def _plain(function: Callable[[int, int], int], a: Size, b: Size) -> Size:
    if isinstance(a, PerRow) or isinstance(b, PerRow):
        raise Unproven
    if a is None or b is None or (b == 0 and function in (operator.floordiv, operator.mod)):
        return None
    return function(a, b)


def _multiply(a: Size, b: Size) -> Size:
    if isinstance(b, PerRow):
        a, b = b, a
    if not isinstance(a, PerRow) or isinstance(b, PerRow) or (b is not None and b < 1):
        return _plain(operator.mul, a, b)
    return PerRow(a.count * b if a.count and b else None)


def _add(a: Size, b: Size) -> Size:
    if isinstance(a, PerRow) and isinstance(b, PerRow):
        return PerRow(a.count + b.count if a.count and b.count else None)
    return b if a == 0 else a if b == 0 else _plain(operator.add, a, b)


def _subtract(a: Size, b: Size) -> Size:
    if isinstance(a, PerRow) and a.count and a == b:
        return 0
    return a if b == 0 else _plain(operator.sub, a, b)


def _maximum(a: Size, b: Size) -> Size:
    return a if isinstance(a, PerRow) and b in (0, 1) else _plain(max, a, b)


_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "AddV2": _add,
    "Sub": _subtract,
    "Mul": _multiply,
    "FloorDiv": divide,
    "FloorMod": functools.partial(_plain, operator.mod),
    "Maximum": _maximum,
}


def _strided_slice(op: tf.Operation, vector: np.ndarray, *bounds: np.ndarray) -> object:
    if vector.ndim != 1 or op.get_attr("new_axis_mask") or op.get_attr("ellipsis_mask"):
        raise Unproven
    begin, end, stride = (integers(bound).item() for bound in bounds)
    if op.get_attr("shrink_axis_mask"):
        return vector[begin]
    begin = None if op.get_attr("begin_mask") else begin
    return vector[begin : None if op.get_attr("end_mask") else end : stride]


def _slice(_: tf.Operation, values: np.ndarray, begin: np.ndarray, size: np.ndarray) -> object:
    bounds = zip(integers(begin), integers(size), strict=True)
    return values[tuple(slice(start, None if n < 0 else start + n) for start, n in bounds)]


def _stitch(op: tf.Operation, *inputs: np.ndarray) -> object:
    count = op.get_attr("N")
    stitched: dict[int, Size] = {}
    for indices, values in zip(inputs[:count], inputs[count:], strict=True):
        stitched.update(zip(integers(indices).flat, values.flat, strict=True))
    return [stitched.get(i) for i in range(max(stitched) + 1)]


def _vector(values: np.ndarray) -> np.ndarray:
    if values.ndim != 1:
        raise Unproven
    return values


def _product(op: tf.Operation, values: np.ndarray, axes: np.ndarray) -> object:
    if integers(axes).size != 1:
        raise Unproven
    result = product(list(_vector(values)))
    return [result] if op.get_attr("keep_dims") else result


def _reshaped(op: tf.Operation, values: np.ndarray, *_: np.ndarray) -> object:
    return values.reshape(op.outputs[0].shape)


_REARRANGING: dict[str, Callable[..., object]] = {
    "Const": lambda op: np.asarray(tf.get_static_value(op.outputs[0])).tolist(),
    **dict.fromkeys(("Identity", "Cast", "Reshape", "ExpandDims", "Squeeze"), _reshaped),
    "Pack": lambda op, *values: np.stack(values, op.get_attr("axis")),
    "ConcatV2": lambda _, *values: np.concatenate(values[:-1], integers(values[-1]).item()),
    "GatherV2": lambda _, values, indices, axis: _vector(values)[integers(indices)],
    "Transpose": lambda _, values, order: values.transpose(integers(order)),
    "InvertPermutation": lambda _, order: np.argsort(integers(order)).tolist(),
    "Range": lambda _, *bounds: list(range(*(integers(bound).item() for bound in bounds))),
    "Fill": lambda _, shape, value: np.full(integers(shape), value, object),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "DynamicStitch": _stitch,
    "Prod": _product,
}
