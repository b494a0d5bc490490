"""Runs a step on one device and split between several, from the same state, and compares them.

Every run works on its own copies of the variables, so the check changes nothing in the model.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from common.base.backend import Nest, keras, tf
from common.hardware import split_check
from common.hardware.row_independence import Analysis
from common.launch import traced
from common.launch.splitting import Split

# Two results agree if they differ by less than these shares of their largest value, plus the floor.
TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 5e-2
FLOOR = 1e-2  # As a share of the tolerance. It covers rounding in sums that cancel to zero.

# The check leaves out the reporting ops. It can run the repeatable ops with no lasting effect.
_REPORTING = ("PrintV2", "Write", "FlushSummaryWriter")
_LOOKUPS = ("LookupTableFind", "LookupTableSize")
_REPEATABLE = (
    *("Assert", "AssignAdd", "AssignSub", "AssignVariable", "ReadVariable", "Resource", "Var"),
    *("Case", "If", "StatefulPartitionedCall", "While", "Cudnn", "CheckNumerics", "Rng"),
    *("Multinomial", "Random", "TruncatedNormal", *_LOOKUPS),
)


def side_effect(step: traced.TracedStep) -> str:
    """The type of an op that must not run an extra time, such as a call of Python, if any."""
    graph = step.graph
    for handle in graph.inputs:
        if handle.dtype == tf.resource and handle.name not in step.variables:  # It gets no copy.
            for op in handle.consumers():
                if not op.type.startswith((*_REPORTING, *_LOOKUPS)):
                    return op.type
    names = [op.type for op in graph.get_operations() if not op.type.startswith(_REPORTING)]
    names += [node.op for each in graph.as_graph_def().library.function for node in each.node_def]
    others = (name for name in dict.fromkeys(names) if not name.startswith(_REPEATABLE))
    return next((name for name in others if graph.op_def_for_type(name).is_stateful), "")


def difference(
    step: traced.TracedStep,
    analysis: Analysis,
    arrays: Sequence[tf.Tensor],
    devices: Sequence[str],
    names: Mapping[int, str],
) -> str:
    """Says what differs when the step is split. It is empty if nothing does.

    `step` was traced for any number of rows, which Python code can notice. So the expected outputs
    come from a trace with fixed shapes, as Keras makes it. `names` names variables by their `id`.
    """
    as_keras_traces = traced.TracedStep(step.source, list(map(tf.TensorSpec.from_tensor, arrays)))
    ops = analysis.ops
    is_half = any(x.dtype in (tf.float16, tf.bfloat16) for op in ops for x in op.outputs)
    tolerance = HALF_PRECISION_TOLERANCE if is_half else TOLERANCE
    with tf.device(devices[0]):
        alone, split, usual = (_copies(each) for each in (step, step, as_keras_traces))

    def run(*arrays: tf.Tensor) -> Nest:
        with tf.device(devices[0]):
            values = traced.replay(ops, step.inputs(arrays, alone), _copy)
            outputs = as_keras_traces.graph.outputs
            inputs = as_keras_traces.inputs(arrays, usual)
            expected = traced.replay([tensor.op for tensor in outputs], inputs, _copy)
        on_join = _rounding_to(values, tolerance)
        found = Split(step, analysis, devices, step.inputs(arrays, split), _copy, on_join).outputs()
        return as_keras_traces.structured([expected[x.name] for x in outputs]), found

    with _without_optimizing(), split_check.in_float32():
        expected, found = tf.function(run, autograph=False)(*arrays)
    named = keras.tree.flatten_with_path(expected)
    pairs = [(path, x) for path, leaf in named for x in _tensors(leaf)]
    for (path, theirs), ours in zip(pairs, _tensors(step.structured(found)), strict=True):
        if how := _differs(theirs.numpy(), ours.numpy(), tolerance):
            return f"{'/'.join(map(str, path)) or 'the output'} {how}"
    for name, variable in step.variables.items():
        if how := _differs(alone[name].numpy(), split[name].numpy(), tolerance, variable.numpy()):
            return f"the variable {names.get(id(variable), variable.name)} {how}"
    return ""


@contextlib.contextmanager
def _without_optimizing() -> Iterator[None]:
    """Optimizing a graph takes longer than running it once on a few rows."""
    option = "disable_meta_optimizer"
    before = tf.config.optimizer.get_experimental_options().get(option, False)
    tf.config.optimizer.set_experimental_options({option: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({option: before})


def _tensors(nest: Nest) -> list[tf.Tensor]:
    leaves = tf.nest.flatten(keras.tree.flatten(nest), expand_composites=True)
    return [leaf for leaf in leaves if leaf is not None]


def _copies(step: traced.TracedStep) -> dict[str, tf.Variable]:
    return {name: tf.Variable(variable) for name, variable in step.variables.items()}


def _copy(op: tf.Operation, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    if op.type.startswith(_REPORTING) and not op.outputs:
        return []
    if "seed2" in op.node_def.attr:  # Every run draws the same random numbers.
        return traced.copy(op, inputs, seed=1, seed2=zlib.crc32(op.name.encode()))
    return traced.copy(op, inputs)


def _rounding_to(
    values: traced.Values, tolerance: float
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """Replaces a joined tensor with one device's value, if they differ only by rounding.

    A gradient that is zero but for rounding has a random sign, which an optimizer such as Adam
    turns into a full step. That would look like a difference, though either step is as right.
    """

    def rounded(tensor: tf.Tensor, joined: tf.Tensor) -> tf.Tensor:
        if not tensor.dtype.is_floating:
            return joined
        expected = values[tensor.name]
        allowed = tolerance * (tf.reduce_max(tf.abs(expected)) + FLOOR)
        return tf.where(tf.abs(joined - expected) <= allowed, expected, joined)

    return rounded


def _differs(
    expected: np.ndarray, found: np.ndarray, tolerance: float, before: np.ndarray | None = None
) -> str:
    """A variable is judged by how far it has moved from its value `before` the step."""
    expected, found = np.asarray(expected), np.asarray(found)
    if expected.shape != found.shape:
        return f"has the shape {found.shape} instead of {expected.shape}"
    if expected.dtype == object or not tf.as_dtype(expected.dtype).is_floating:
        wrong = expected != found
    else:
        expected, found = expected.astype(float), found.astype(float)
        with np.errstate(invalid="ignore"):
            change = np.abs(expected if before is None else expected - np.asarray(before, float))
            scale = np.max(change, initial=0, where=np.isfinite(change))
            allowed = tolerance * (scale + (FLOOR if before is None else FLOOR**3))
            wrong = ~np.isclose(found, expected, rtol=1e-6, atol=allowed)
        wrong &= np.isfinite(expected) | np.isfinite(found)
    if not wrong.any():
        return ""
    pair = (array[wrong][:1].tolist()[0] for array in (found, expected))
    return "is {} instead of {}".format(*(f"{x:.6g}" if isinstance(x, float) else x for x in pair))
