"""Turning a recipe's functions into graphs."""

from collections.abc import Callable

from common.base import internals
from common.base.backend import Nest, tf

RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial")  # Prefixes of those that have a state.
ASSIGNING_OPS = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


def has_op(graph: tf.types.experimental.ConcreteFunction, prefixes: tuple[str, ...]) -> bool:
    """Whether the graph, or a function that it calls, has an op of one of these types."""
    found = graph.graph.as_graph_def()
    nodes = [*found.node, *(node for each in found.library.function for node in each.node_def)]
    return any(node.op.startswith(prefixes) for node in nodes)


def with_control_flow(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    """Lets `fn` branch and loop on tensors. AutoGraph is slow, so it is used only when needed."""

    def traced(*arguments: Nest) -> Nest:
        try:
            return fn(*arguments)
        except tf.errors.OperatorNotAllowedInGraphError:
            return internals.with_autograph(fn)(*arguments)

    return traced


def graph_of(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    return tf.function(with_control_flow(fn), reduce_retracing=True, autograph=False)
