"""Finds a statistic of the whole batch, such as a mean length, in what a function computes.

The function is traced with an unknown number of rows. A tensor that depends on the batch's values,
but whose shape is fully known, has no axis for the rows, and so it has combined them. This holds
for any op, including those that `row_rules.py` cannot follow.
"""

from collections.abc import Callable, Sequence

from common.base import internals
from common.base.backend import Nest, tf
from common.hardware.graphs import ASSIGNING_OPS
from common.hardware.row_independence import CALLS, LOOPS, in_order

# For each tensor: None if it does not depend on the batch's values, or else the name of the op
# that combined the rows. The name is empty if no op has.
Origin = str | None
_ROWS = 211  # A prime, so that an axis with the rows can be told from the others.
_SIZES = ("Shape", "ShapeN", "Size", "Rank", "TensorListLength", "TensorListElementShape")


def find(fn: Callable[[Nest], Nest], example: Nest) -> str:
    """The name of an op that combines rows for `fn`'s results or variables, if there is one."""
    try:
        graph = _traced(fn, example, None)
    except (TypeError, ValueError):  # It needs the number of rows as a Python int.
        graph = _traced(fn, example, _ROWS)
    assigned: list[Origin] = []
    outputs = _follow(graph, [""] * len(tf.nest.flatten(example)), assigned)
    return _merged([*outputs, *assigned]) or ""


def _traced(fn: Callable[[Nest], Nest], example: Nest, rows: int | None) -> tf.Graph:
    specs = tf.nest.map_structure(lambda a: tf.TensorSpec([rows, *a.shape[1:]], a.dtype), example)
    return tf.function(lambda batch: fn(batch), autograph=False).get_concrete_function(specs).graph


def _has_no_rows(tensor: tf.Tensor) -> bool:
    is_known = tensor.shape.is_fully_defined() and tensor.dtype != tf.variant
    return is_known and all(size % _ROWS for size in tensor.shape)


def _follow(graph: tf.Graph, inputs: Sequence[Origin], assigned: list[Origin]) -> list[Origin]:
    found = {tensor.name: origin for tensor, origin in zip(graph.inputs, inputs, strict=False)}
    for op in in_order(graph.get_operations()):
        if op.type == "Placeholder":
            continue
        origins = _outputs(op, [found.get(tensor.name) for tensor in op.inputs], assigned)
        for tensor, origin in zip(op.outputs, origins, strict=True):
            found[tensor.name] = op.name if origin == "" and _has_no_rows(tensor) else origin
    return [found.get(tensor.name) for tensor in graph.outputs]


def _outputs(op: tf.Operation, inputs: list[Origin], assigned: list[Origin]) -> list[Origin]:
    if op.type in CALLS:
        return _follow(internals.called_graph(op, "f"), inputs, assigned)
    if op.type in LOOPS:
        body, before = internals.called_graph(op, "body"), None
        while inputs != before:
            after = _follow(body, before := inputs, assigned)
            inputs = [_merged(pair) for pair in zip(before, after, strict=True)]
        return inputs
    if op.type == "IdentityN":
        return inputs
    origin = None if op.type in _SIZES else _merged(inputs)
    if op.type.startswith(ASSIGNING_OPS) and origin is not None:
        assigned.append(origin or op.name)
    return [origin] * len(op.outputs)


def _merged(origins: Sequence[Origin]) -> Origin:
    return next(filter(None, origins), "" if "" in origins else None)
