"""Dropout whose masks depend only on the seed, the step and the row.

A resumed run therefore equals an uninterrupted one, on any number of devices. The training step
draws a key for each row of the batch, and the mask is a hash of that key and the position.
"""

from common.base import row_keys
from common.base.backend import keras, tf


class Dropout(keras.layers.Layer):
    """Takes [rows, ...]. Outside a training step or an evaluation, it behaves like Keras's."""

    def __init__(self, rate: float, **kwargs: object):
        super().__init__(**kwargs)
        self.rate = rate

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or not self.rate:
            return inputs
        if (keys := row_keys.for_next_draw()) is None:
            return tf.nn.dropout(inputs, self.rate)
        shape = tf.shape(inputs)
        noise = tf.reshape(row_keys.bits(keys, tf.reduce_prod(shape[1:])), shape)
        kept = noise >= tf.constant(int(self.rate * 2**32), tf.uint32)
        return tf.where(kept, inputs * (1 / (1 - self.rate)), tf.zeros_like(inputs))
