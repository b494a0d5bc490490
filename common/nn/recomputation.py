"""Loops that save memory by recomputing each iteration in the backward pass.

This is gradient checkpointing (Chen et al., 2016). The loops are `tf.while_loop`s, so their body
is traced and compiled once, and the memory for one iteration is used again by the next.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from common.base.backend import Nest, tf

T = TypeVar("T")
Tensors = list[tf.Tensor]

KEPT_BYTES = 10**9  # If the values that `keep` marks would take more, they are recomputed too.

_keep: contextvars.ContextVar[Callable[[tf.Tensor], tf.Tensor]] = contextvars.ContextVar("keep")


def keep(value: tf.Tensor) -> tf.Tensor:
    """Marks a value that is slow to recompute, so that `scan` stores it if there is room."""
    return _keep.get(tf.identity)(value)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def scan(
    step: Callable[[tf.Tensor, tf.Tensor, Tensors, Tensors], tuple[tf.Tensor, Tensors]],
    count: int | tf.Tensor,
    state: tf.Tensor,
    stacks: Sequence[tf.Tensor],
    shared: Sequence[tf.Tensor] = (),
) -> tuple[tf.Tensor, Tensors]:
    """Repeats `state, outputs = step(i, state, slices, shared)`, with slice i of each stack.

    Returns the last state and the stacked outputs. Gradients flow to `state`, `stacks`, `shared`
    and any variables that `step` reads, but not to other tensors that it uses.
    """

    @tf.custom_gradient
    def differentiable(state: tf.Tensor, *tensors: tf.Tensor) -> Nest:
        stacked, whole = list(tensors[: len(stacks)]), list(tensors[len(stacks) :])

        def forward(i: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, list[Tensors]]:
            kept: Tensors = []

            def note(value: tf.Tensor) -> tf.Tensor:
                kept.append(value)
                return value

            with setting(_keep, note):
                after, outputs = step(i, state, _slices(stacked, i), whole)
            return after, [outputs, [state], kept if _has_room(kept, count) else []]

        last, (outputs, states, kept) = loop(forward, count, state)

        def gradient(d_last: tf.Tensor, *d_outputs: tf.Tensor, variables: Nest = None) -> Nest:
            d_stacked = [tf.convert_to_tensor(each) for each in d_outputs]

            def backward(i: tf.Tensor, sums: Tensors) -> tuple[Tensors, Tensors]:
                (before,), slices, values = (_slices(s, i) for s in (states, stacked, kept))

                def stored(value: tf.Tensor) -> tf.Tensor:
                    return tf.grad_pass_through(lambda _: values.pop(0))(value) if values else value

                with tf.GradientTape() as tape, setting(_keep, stored):
                    tape.watch([before, *whole, *slices])
                    after, outputs = step(i, before, slices, whole)
                d_before, d_whole, d_slices = tf.nest.map_structure(
                    tf.convert_to_tensor,
                    tape.gradient(
                        [after, *outputs],
                        [before, [*whole, *(variables or ())], slices],
                        [sums[0], *_slices(d_stacked, i)],
                        unconnected_gradients="zero",
                    ),
                )
                return [d_before, *map(tf.add, sums[1:], d_whole)], d_slices

            zeros = [tf.zeros_like(each) for each in (*whole, *(variables or ()))]
            start = [tf.convert_to_tensor(d_last), *zeros]
            (d_state, *sums), d_stacks = loop(backward, count, start, reverse=True)
            d_arguments = [d_state, *d_stacks, *sums[: len(whole)]]
            return (d_arguments, sums[len(whole) :]) if variables else d_arguments

        return [last, *outputs], gradient

    last, *outputs = differentiable(state, *stacks, *shared)
    return last, outputs


def loop(
    step: Callable[[tf.Tensor, Nest], tuple[Nest, Nest]],
    count: int | tf.Tensor,
    state: Nest,
    reverse: bool = False,
) -> tuple[Nest, Nest]:
    """Repeats `state, outputs = step(i, state)`. Returns the last state and the stacked outputs."""
    _, like = step(tf.constant(0), state)  # Only the shapes are used, so a graph does not run it.
    arrays = [tf.TensorArray(x.dtype, count, element_shape=x.shape) for x in tf.nest.flatten(like)]

    def body(done: tf.Tensor, state: Nest, arrays: list[tf.TensorArray]) -> Nest:
        with tf.xla.experimental.jit_scope(False) if _is_graph() else contextlib.nullcontext():
            i, following = count - 1 - done if reverse else done, done + 1  # Stays on the host.
        after, outputs = step(i, state)
        after = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), after, state)
        pairs = zip(arrays, tf.nest.flatten(outputs), strict=True)
        return following, after, [array.write(i, output) for array, output in pairs]

    _, state, arrays = tf.while_loop(
        lambda done, *_: done < count, body, (tf.constant(0), state, arrays), parallel_iterations=1
    )
    return state, tf.nest.pack_sequence_as(like, [array.stack() for array in arrays])


def in_chunks(
    fn: Callable[..., tf.Tensor],
    size: int,
    x: tf.Tensor,
    labels: tf.Tensor,
    *shared: tf.Tensor,
) -> tf.Tensor:
    """Returns `fn(x, labels, *shared)`, computed for at most `size` rows of both at a time."""
    if x.shape[0] is not None and x.shape[0] <= size:
        return fn(x, labels, *shared)
    rows = x.shape[0] or tf.shape(x)[0]
    count = (rows + size - 1) // size
    count = count if isinstance(count, int) else tf.maximum(count, 1)
    each = (rows + count - 1) // count

    def split(tensor: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(tensor, [[0, count * each - rows]] + [[0, 0]] * (tensor.shape.rank - 1))
        return tf.reshape(padded, [count, each, *sizes(tensor)[1:]])

    label_chunks = split(labels)

    def step(i: tf.Tensor, unused: tf.Tensor, chunk: Tensors, whole: Tensors) -> Nest:
        with setting(_keep, tf.identity):
            return tf.identity(unused), [fn(chunk[0], tf.gather(label_chunks, i), *whole)]

    _, (outputs,) = scan(step, count, tf.zeros([]), [split(x)], shared)
    return tf.reshape(outputs, [count * each, *sizes(outputs)[2:]])[:rows]


def sizes(tensor: tf.Tensor) -> list[int | tf.Tensor]:
    """The shape, as Python numbers where it is known while tracing."""
    return [tf.shape(tensor)[i] if n is None else n for i, n in enumerate(tensor.shape)]


def _slices(stacks: Sequence[tf.Tensor], i: tf.Tensor) -> Tensors:
    return [tf.gather(stack, i) for stack in stacks]


def _has_room(kept: Tensors, count: int | tf.Tensor) -> bool:
    if not (isinstance(count, int) and all(value.shape.is_fully_defined() for value in kept)):
        return False
    return count * sum(math.prod(value.shape) * value.dtype.size for value in kept) <= KEPT_BYTES


def _is_graph() -> bool:
    return not tf.executing_eagerly()
