"""LSTM and GRU recurrences with hand-written gradients, for CPUs.

Automatic differentiation of a recurrent loop adds to the kernel's gradient at every time step,
which is a thin matrix product and a pass over the whole kernel each time. These loops keep only
the gates' gradients, and get the kernel's from one large product afterwards.

Tensors are time-major, and the inputs arrive already multiplied by the input kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.backend import tf

Tensors = Sequence[tf.Tensor]


class Cell(NamedTuple):
    """The elementwise part of one time step. A state is (h, c) or (h,)."""

    # (projected input, projected h, state) -> (next state, what `backward` needs)
    forward: Callable[[tf.Tensor, tf.Tensor, Tensors], tuple[Tensors, Tensors]]
    # (that, state, next state's gradient) -> ([gradients of the projections], state's gradient)
    backward: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]


def _lstm_forward(x: tf.Tensor, r: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    # sigmoid(z) is (1 + tanh(z / 2)) / 2, so a single pass serves all four gates.
    half = tf.constant(np.repeat([0.5, 0.5, 1.0, 0.5], x.shape[1] // 4), x.dtype)
    gates = tf.tanh((x + r) * half) * half + (1 - half)
    i, f, g, o = tf.split(gates, 4, axis=1)
    c = f * state[1] + i * g
    squashed = tf.tanh(c)
    return (o * squashed, c), (gates, squashed)


def _lstm_backward(kept: Tensors, state: Tensors, d_next: Tensors) -> tuple[Tensors, Tensors]:
    (i, f, g, o), squashed = tf.split(kept[0], 4, axis=1), kept[1]
    dh, dc = d_next
    dc += dh * o * (1 - squashed * squashed)
    di, df = dc * g * i * (1 - i), dc * state[1] * f * (1 - f)
    dg, do = dc * i * (1 - g * g), dh * squashed * o * (1 - o)
    # The two projections are simply added, so one gradient serves both.
    return (tf.concat([di, df, dg, do], axis=1),), (tf.zeros_like(dh), dc * f)


def _gru_forward(x: tf.Tensor, r: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    cut = 2 * x.shape[1] // 3
    gates, rn = tf.sigmoid(x[:, :cut] + r[:, :cut]), r[:, cut:]
    update, reset = tf.split(gates, 2, axis=1)
    new = tf.tanh(x[:, cut:] + reset * rn)
    return (update * state[0] + (1 - update) * new,), (gates, new, rn)


def _gru_backward(kept: Tensors, state: Tensors, d_next: Tensors) -> tuple[Tensors, Tensors]:
    (update, reset), (new, rn) = tf.split(kept[0], 2, axis=1), kept[1:]
    (dh,) = d_next
    dz = dh * (state[0] - new) * update * (1 - update)
    dn = dh * (1 - update) * (1 - new * new)
    dr = dn * rn * reset * (1 - reset)
    return (tf.concat([dz, dr, dn], 1), tf.concat([dz, dr, dn * reset], 1)), (dh * update,)


LSTM_CELL = Cell(_lstm_forward, _lstm_backward)
GRU_CELL = Cell(_gru_forward, _gru_backward)


def _loop(body: Callable[..., Any], state: Tensors, steps: tf.Tensor, reverse: bool) -> Any:
    """Runs `state, outputs = body(t, state)` over time, and stacks the outputs."""
    _, examples = body(0, state)  # Only for shapes and types: the graph prunes it.
    stacks = [tf.TensorArray(e.dtype, steps, element_shape=e.shape) for e in examples]

    def advance(n: tf.Tensor, state: Tensors, stacks: list[tf.TensorArray]) -> Any:
        t = steps - 1 - n if reverse else n
        after, outputs = body(t, state)
        after = [tf.ensure_shape(new, old.shape) for new, old in zip(after, state, strict=True)]
        return n + 1, after, [s.write(t, o) for s, o in zip(stacks, outputs, strict=True)]

    _, state, stacks = tf.while_loop(lambda n, *_: n < steps, advance, (0, list(state), stacks))
    return state, [stack.stack() for stack in stacks]


def scan(
    cell: Cell,
    inputs: tf.Tensor,  # [time, batch, gates]
    kernel: tf.Tensor,  # [units, gates]
    bias: tf.Tensor,  # [gates], added to the recurrent projection
    state: Tensors,  # each [batch, units]
    mask: tf.Tensor | None,  # [time, batch, 1]. A masked step keeps its state and outputs zeros.
    differentiable: bool = True,
) -> tuple[tf.Tensor, Tensors]:
    """Returns the outputs, [time, batch, units], and the last state."""
    steps, parts = tf.shape(inputs)[0], len(state)

    def unless_masked(t: tf.Tensor, value: tf.Tensor, otherwise: Any = None) -> tf.Tensor:
        if mask is None:
            return value
        return tf.where(mask[t], value, tf.zeros_like(value) if otherwise is None else otherwise)

    def run(inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *first: tf.Tensor) -> Any:
        def forward(t: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
            after, kept = cell.forward(inputs[t], state[0] @ kernel + bias, state)
            output = unless_masked(t, after[0])
            after = [unless_masked(t, *pair) for pair in zip(after, state, strict=True)]
            return after, (output, *state, *kept) if differentiable else (output,)

        last, (outputs, *history) = _loop(forward, first, steps, reverse=False)

        def gradient(d_outputs: tf.Tensor, *d_last: tf.Tensor) -> Tensors:
            transposed = tf.transpose(kernel)
            d_outputs, *d_end = map(tf.convert_to_tensor, (d_outputs, *d_last))

            def backward(t: tf.Tensor, d_state: Tensors) -> tuple[Tensors, Tensors]:
                then = [stack[t] for stack in history]
                d_next = [unless_masked(t, d) for d in (d_state[0] + d_outputs[t], *d_state[1:])]
                d_gates, (dh, *rest) = cell.backward(then[parts:], then[:parts], d_next)
                pairs = zip((dh + d_gates[-1] @ transposed, *rest), d_state, strict=True)
                return [unless_masked(t, *pair) for pair in pairs], d_gates

            d_first, d_gates = _loop(backward, d_end, steps, reverse=True)
            h = tf.reshape(history[0], [-1, kernel.shape[0]])
            d_projected = tf.reshape(d_gates[-1], [-1, kernel.shape[1]])
            d_kernel = tf.matmul(h, d_projected, transpose_a=True)
            return d_gates[0], d_kernel, tf.reduce_sum(d_projected, 0), *d_first

        return ((outputs, *last), gradient) if differentiable else (outputs, *last)

    outputs, *last = (tf.custom_gradient(run) if differentiable else run)(
        inputs, kernel, bias, *state
    )
    return outputs, last
