"""LSTM and GRU recurrences with hand-written gradients, for CPUs.

Three things make them fast:

- Automatic differentiation adds to the kernels' gradients at every time step, which takes a small
  multiplication and a pass over the whole kernel each time. These loops keep only the gradients of
  the gates, and compute those of the kernels afterwards, in a few large multiplications.
- Tensors are [time, features, batch], so a step computes `kernel @ h`, not `h @ kernel`. XLA
  rearranges the right operand of every multiplication, and in this layout that is the small one.
  Batch sizes that are multiples of 16 fill the CPU's vector registers best.
- The values that the backward loop needs are kept in the operands' type, which may be bfloat16.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from common.base.backend import Nest, tf
from common.nn.multiplication import dot, factor

Tensors = Sequence[tf.Tensor]


class Cell(NamedTuple):
    """The elementwise part of one time step. A state is (h, c) or (h,)."""

    # (projected input, projected h, state) -> (next state, what `backward` needs)
    forward: Callable[[tf.Tensor, tf.Tensor, Tensors], tuple[Tensors, Tensors]]
    # (those values, state, next state's gradient) -> (projections' gradients, state's gradient)
    backward: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
    adds: bool = False  # The cell only adds the projections, so one matmul computes both.


def _lstm_forward(x: tf.Tensor, r: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    # sigmoid(z) is (1 + tanh(z / 2)) / 2, so a single pass serves all four gates.
    half = tf.constant(np.repeat([0.5, 0.5, 1.0, 0.5], x.shape[0] // 4)[:, None], x.dtype)
    gates = tf.tanh((x + r) * half) * half + (1 - half)
    i, f, g, o = tf.split(gates, 4)
    c = f * state[1] + i * g
    squashed = tf.tanh(c)
    return (o * squashed, c), (gates, squashed)


def _lstm_backward(kept: Tensors, state: Tensors, d_next: Tensors) -> tuple[Tensors, Tensors]:
    (i, f, g, o), squashed = tf.split(kept[0], 4), kept[1]
    dh, dc = d_next
    dc += dh * o * (1 - squashed * squashed)
    di, df = dc * g * i * (1 - i), dc * state[1] * f * (1 - f)
    dg, do = dc * i * (1 - g * g), dh * squashed * o * (1 - o)
    # The two projections are simply added, so one gradient serves both.
    return (tf.concat([di, df, dg, do], 0),), (tf.zeros_like(dh), dc * f)


def _gru_forward(x: tf.Tensor, r: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
    cut = 2 * x.shape[0] // 3
    gates, rn = tf.sigmoid(x[:cut] + r[:cut]), r[cut:]
    update, reset = tf.split(gates, 2)
    new = tf.tanh(x[cut:] + reset * rn)
    return (update * state[0] + (1 - update) * new,), (gates, new, rn)


def _gru_backward(kept: Tensors, state: Tensors, d_next: Tensors) -> tuple[Tensors, Tensors]:
    (update, reset), (new, rn) = tf.split(kept[0], 2), kept[1:]
    (dh,) = d_next
    dz = dh * (state[0] - new) * update * (1 - update)
    dn = dh * (1 - update) * (1 - new * new)
    dr = dn * rn * reset * (1 - reset)
    return (tf.concat([dz, dr, dn], 0), tf.concat([dz, dr, dn * reset], 0)), (dh * update,)


LSTM_CELL = Cell(_lstm_forward, _lstm_backward, adds=True)
GRU_CELL = Cell(_gru_forward, _gru_backward)


def _loop(
    body: Callable[[tf.Tensor, Tensors], tuple[Tensors, Tensors]],
    state: Tensors,
    steps: tf.Tensor,
    reverse: bool,
) -> tuple[Tensors, Tensors]:
    """Runs `state, outputs = body(t, state)` over time, and stacks the outputs."""
    _, examples = body(0, state)  # Only for shapes and types: the graph prunes it.
    stacks = [tf.TensorArray(e.dtype, steps, element_shape=e.shape) for e in examples]

    def advance(n: tf.Tensor, state: Tensors, stacks: list[tf.TensorArray]) -> Nest:
        t = steps - 1 - n if reverse else n
        after, outputs = body(t, state)
        after = [tf.ensure_shape(new, old.shape) for new, old in zip(after, state, strict=True)]
        return n + 1, after, [s.write(t, o) for s, o in zip(stacks, outputs, strict=True)]

    _, state, stacks = tf.while_loop(lambda n, *_: n < steps, advance, (0, list(state), stacks))
    return state, [stack.stack() for stack in stacks]


def _over_all_steps(stack: tf.Tensor) -> tf.Tensor:
    """[time, features, batch] -> [features, time * batch]."""
    return tf.reshape(tf.transpose(stack, [1, 0, 2]), [stack.shape[1], -1])


def scan(
    cell: Cell,
    inputs: tf.Tensor,  # [time, features, batch]
    weights: Tensors,  # Kernels [features, gates] and [units, gates]; the second one's bias.
    state: Tensors,  # each [units, batch]
    mask: tf.Tensor | None,  # [time, 1, batch]. A masked step keeps its state and outputs zeros.
    differentiable: bool = True,
) -> tuple[tf.Tensor, Tensors]:
    """Returns the outputs, [time, units, batch], and the last state."""
    steps, parts = tf.shape(inputs)[0], len(state)
    if inputs.shape[1] % 2:  # bfloat16 is multiplied in pairs.
        inputs = tf.pad(inputs, [[0, 0], [0, 1], [0, 0]])
        weights = [tf.pad(weights[0], [[0, 1], [0, 0]]), *weights[1:]]

    def unless_masked(
        t: tf.Tensor, value: tf.Tensor, otherwise: tf.Tensor | None = None
    ) -> tf.Tensor:
        if mask is None:
            return value
        return tf.where(mask[t], value, tf.zeros_like(value) if otherwise is None else otherwise)

    def run(
        inputs: tf.Tensor,
        kernel: tf.Tensor,
        recurrent: tf.Tensor,
        bias: tf.Tensor,
        *first: tf.Tensor,
    ) -> Nest:
        inputs, kernel, recurrent = map(factor, (inputs, kernel, recurrent))
        features = kernel.shape[0]
        from_x, from_h = tf.transpose(kernel), tf.transpose(recurrent)
        from_both = tf.concat([from_x, from_h], axis=1)

        def forward(t: tf.Tensor, state: Tensors) -> tuple[Tensors, Tensors]:
            h = factor(state[0])
            if cell.adds:
                h = tf.concat([inputs[t], h], axis=0)
                after, kept = cell.forward(dot(from_both, h), bias[:, None], state)
            else:
                x, r = dot(from_x, inputs[t]), dot(from_h, h) + bias[:, None]
                after, kept = cell.forward(x, r, state)
            output = unless_masked(t, after[0])
            after = [unless_masked(t, *pair) for pair in zip(after, state, strict=True)]
            if not differentiable:
                return after, (output,)
            return after, (output, h, *map(factor, (*state[1:], *kept)))

        last, (outputs, *history) = _loop(forward, first, steps, reverse=False)

        def gradient(d_outputs: tf.Tensor, *d_last: tf.Tensor) -> Tensors:
            d_outputs, *d_end = map(tf.convert_to_tensor, (d_outputs, *d_last))

            def backward(t: tf.Tensor, d_state: Tensors) -> tuple[Tensors, Tensors]:
                then = [tf.cast(stack[t], d_outputs.dtype) for stack in history]
                d_next = [unless_masked(t, d) for d in (d_state[0] + d_outputs[t], *d_state[1:])]
                d_gates, (dh, *rest) = cell.backward(then[parts:], then[:parts], d_next)
                d_gates = list(map(factor, d_gates))
                pairs = zip((dh + dot(recurrent, d_gates[-1]), *rest), d_state, strict=True)
                return [unless_masked(t, *pair) for pair in pairs], d_gates

            d_first, d_gates = _loop(backward, d_end, steps, reverse=True)
            x, h, *d_gates = map(_over_all_steps, (inputs, history[0], *d_gates))
            d_inputs = tf.reshape(dot(kernel, d_gates[0]), [features, steps, -1])
            d_recurrent = dot(h, d_gates[-1], transpose_b=True)
            if cell.adds:
                d_kernel, d_recurrent = d_recurrent[:features], d_recurrent[features:]
            else:
                d_kernel = dot(x, d_gates[0], transpose_b=True)
            d_bias = tf.reduce_sum(tf.cast(d_gates[-1], bias.dtype), 1)
            return tf.transpose(d_inputs, [1, 0, 2]), d_kernel, d_recurrent, d_bias, *d_first

        return ((outputs, *last), gradient) if differentiable else (outputs, *last)

    outputs, *last = (tf.custom_gradient(run) if differentiable else run)(inputs, *weights, *state)
    return outputs, last
