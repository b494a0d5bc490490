"""Noise that depends only on the seed, the step and the row, like the masks of `Dropout`."""

import math

from common.base import row_keys
from common.base.backend import tf


def normal_noise(rows: tf.Tensor | int, width: int) -> tf.Tensor:
    """Standard normal numbers, [rows, width]. In a training step, `rows` is the batch size."""
    if (keys := row_keys.for_next_draw()) is None:
        return tf.random.normal([rows, width])
    top_bits = tf.bitwise.right_shift(row_keys.bits(keys, 2 * width), tf.constant(9, tf.uint32))
    uniform = (tf.cast(top_bits, tf.float32) + 0.5) / 2**23
    radius, turn = tf.split(uniform, 2, axis=1)
    noise = tf.sqrt(-2 * tf.math.log(radius)) * tf.cos(
        2 * math.pi * turn
    )  # The Box-Muller transform.
    return tf.reshape(noise, [rows, width])
