"""Dropout that is a function of the seed, the step and the row.

A resumed run therefore repeats an unbroken one, and the number of devices makes no difference.
The training step draws a key for each row of the batch; a mask is a hash of key and position.
"""

from typing import Any

from common.base import row_keys
from common.base.backend import keras, tf


def _hash(x: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser: each bit of `x` flips about half the bits of the result."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, tf.constant(shift, tf.uint32)))
        x *= tf.constant(factor, tf.uint32)
    return x


class Dropout(keras.layers.Layer):
    """Takes [rows, ...]. Outside `Hardware.train_step` it draws at random, as Keras's does."""

    def __init__(self, rate: float, **kwargs: Any):
        super().__init__(**kwargs)
        self.rate = rate

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or not self.rate:
            return inputs
        if (keys := row_keys.for_next_draw()) is None:
            return tf.nn.dropout(inputs, self.rate)
        keys = _hash(keys)
        shape = tf.shape(inputs)
        positions = tf.cast(tf.range(tf.reduce_prod(shape[1:])), tf.uint32)
        noise = tf.reshape(_hash(keys[:, None] + positions), shape)
        kept = noise >= tf.constant(int(self.rate * 2**32), tf.uint32)
        return tf.where(kept, inputs * (1 / (1 - self.rate)), tf.zeros_like(inputs))
