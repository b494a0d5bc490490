"""A step's graph, as one device would run it, in a form that can be copied op by op."""

from collections.abc import Callable, Mapping, Sequence

from common.base.backend import Nest, tf
from common.base.internals import called_graph
from common.hardware import row_independence
from common.launch import internals

Values = dict[str, tf.Tensor]  # For the name of each tensor of a graph, its copy.
Copier = Callable[[tf.Operation, list[tf.Tensor]], Sequence[tf.Tensor]]


class TracedStep:
    """`step(*arrays)`, traced for `specs`. The `tf.function`s that it calls are inlined."""

    def __init__(self, step: Callable[..., Nest], specs: Sequence[tf.TensorSpec]):
        self.source = step
        plain = tf.autograph.experimental.do_not_convert(lambda *arrays: step(*arrays))
        self._original = self._function = tf.function(plain).get_concrete_function(*specs)
        self.graph = self._function.graph
        if any(map(_is_inlined, self.graph.get_operations())):
            inlined = tf.function(self._inline, autograph=False)
            self._function = inlined.get_concrete_function(*specs)
            self.graph = self._function.graph
        self.arguments: list[tf.Tensor] = self.graph.inputs[: len(specs)]
        by_handle = {id(variable.handle): variable for variable in self._original.variables}
        self.variables: dict[str, tf.Variable] = {
            inner.name: by_handle[id(outer)]
            for outer, inner in self.graph.captures
            if id(outer) in by_handle
        }

    def inputs(
        self, arrays: Sequence[tf.Tensor], variables: Mapping[str, tf.Variable] | None = None
    ) -> Values:
        """Starts a copy in the graph that is being traced. `variables` replace the step's own."""
        internals.copy_functions(self.graph)
        given = [*arrays, *self._function.captured_inputs]
        values = {inner.name: outer for inner, outer in zip(self.graph.inputs, given, strict=True)}
        return values | {name: variable.handle for name, variable in (variables or {}).items()}

    def structured(self, outputs: Sequence[tf.Tensor]) -> Nest:
        """The graph's outputs, arranged as the step returns them."""
        structure, rest = self._original.structured_outputs, iter(outputs)
        leaves = tf.nest.flatten(structure, expand_composites=True)
        flat = [None if leaf is None else next(rest) for leaf in leaves]
        return tf.nest.pack_sequence_as(structure, flat, expand_composites=True)

    def _inline(self, *arrays: tf.Tensor) -> list[tf.Tensor]:
        values = replay(self.graph.get_operations(), self.inputs(arrays), _copy_inlining)
        return [values[tensor.name] for tensor in self.graph.outputs]


def replay(ops: Sequence[tf.Operation], inputs: Values, copier: Copier) -> Values:
    """Copies these ops, and those that they need, into the graph that is being traced."""
    values = dict(inputs)
    for op in row_independence.in_order(ops):
        if not op.outputs or op.outputs[0].name not in inputs:
            outputs = copier(op, [values[tensor.name] for tensor in op.inputs])
            values.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
    return values


def copy(op: tf.Operation, inputs: list[tf.Tensor], **changes: int) -> Sequence[tf.Tensor]:
    """Copies an op to the current device. `tf.function` itself keeps stateful ops in order."""
    placed = ("_class", "_output_shapes")
    attributes = {name: value for name, value in op.node_def.attr.items() if name not in placed}
    attributes |= {name: tf.compat.v1.AttrValue(i=value) for name, value in changes.items()}
    dtypes = [tensor.dtype for tensor in op.outputs]
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(op.type, inputs, dtypes, name=op.name, attrs=attributes).outputs


def _is_inlined(op: tf.Operation) -> bool:
    """Keras compiles a few convolutions by themselves, because only XLA can run them."""
    needs_xla = op.type == "PartitionedCall" and internals.must_compile(op)
    return op.type in row_independence.CALLS and not needs_xla


def _copy_inlining(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    if _is_inlined(op):
        graph = called_graph(op, "f")
        internals.copy_functions(graph)
        given = {inner.name: outer for inner, outer in zip(graph.inputs, inputs, strict=True)}
        values = replay(graph.get_operations(), given, _copy_inlining)
        outputs: Sequence[tf.Tensor] = [values[tensor.name] for tensor in graph.outputs]
    else:
        outputs = copy(op, inputs)
    for ours, theirs in zip(outputs, op.outputs, strict=True):
        ours.set_shape(theirs.shape)
    return outputs
