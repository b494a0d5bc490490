"""Only a step's matrix multiplications, under XLA, to show how much of its time they explain.

There are no gates, no loss and no optimizer, and no operand needs transposing. The matmuls run one
at a time, where a real step can overlap small ones.
"""

import os
from collections.abc import Callable

from benchmarks import workloads as w
from benchmarks.contest import Round, compete
from common import devices
from common.base import matmul_precision
from common.base.backend import tf
from common.nn.multiplication import dot, factor

Work = Callable[[], tf.Tensor]


def _compiled(fn: Callable[..., tf.Tensor], *shapes: tuple[int, ...]) -> Work:
    operands = [factor(tf.random.normal(shape, stddev=0.01)) for shape in shapes]
    graph = tf.function(fn, jit_compile=True, autograph=False)
    return lambda: graph(*operands)


def _product(rows: int, inner: int, columns: int) -> Work:
    return _compiled(dot, (rows, inner), (inner, columns))


def _dense(tokens: int, features: int, units: int) -> list[Work]:
    """The output, and the gradients of the input and of the kernel."""
    shapes = (tokens, features, units), (tokens, units, features), (features, tokens, units)
    return [_product(*shape) for shape in shapes]


def _recurrent(rows: int, time: int, features: int, units: int, gates: int) -> list[Work]:
    """A product forward and one backward at each time step, then the kernels' gradient."""

    def in_turn(forward: tf.Tensor, backward: tf.Tensor, x: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
        def advance(h: tf.Tensor) -> list[tf.Tensor]:
            return [factor(dot(backward, factor(dot(forward, tf.concat([x, h], 0)))))]

        return tf.while_loop(lambda _: True, advance, [h], maximum_iterations=time)[0]

    both, width = features + units, gates * units
    loop = _compiled(in_turn, (width, both), (units, width), (features, rows), (units, rows))
    return [loop, _product(both, time * rows, width)]


def _round(works: list[Work], items: int) -> Round:
    def work() -> float:
        for each in works:
            outcome = each()
        outcome[0, 0].numpy()  # Waits for the device.
        return items

    return work


def char_rnn(cell: str) -> Round:
    gates, tokens = w.GATES[cell], w.ROWS * w.TIME
    step = _recurrent(w.ROWS, w.TIME, w.SYMBOLS + 1, w.UNITS, gates)  # One-hot, padded to pairs.
    step += _dense(tokens, w.UNITS, w.SYMBOLS)
    return _round(step * w.CHAR_STEPS, tokens * w.CHAR_STEPS)


def seq2seq(path: str) -> Round:
    width, units, gates = w.BOT_EMBEDDING, w.BOT_UNITS, w.GATES["lstm"]

    def step(rows: int, prompt: int, reply: int) -> list[Work]:
        works = []
        for time in (prompt, reply):
            works += _recurrent(rows, time, width, units, gates)
            works.append(_product(width, gates * units, time * rows))  # The inputs' gradient.
        for time in (prompt, reply, reply):  # Recall, query and combine.
            works += _dense(rows * time, units, width)
        return works + _dense(rows * reply, width, w.SUBWORDS)

    batches = w.load_pairs(path)
    shapes = [(*prompts.shape, replies.shape[1]) for prompts, replies in batches]
    steps = {shape: step(*shape) for shape in set(shapes)}
    return _round([work for shape in shapes for work in steps[shape]], w.real_tokens(batches))


if __name__ == "__main__":
    settings = devices.DeviceSettings(precision=os.environ.get(w.PRECISION, "auto"))
    with matmul_precision.bfloat16(devices.connect(settings).bfloat16):
        compete({fn.__name__: fn for fn in (char_rnn, seq2seq)})
