"""Dropout that is a function of the seed, the step and the row.

A resumed run therefore repeats an unbroken one, and the number of devices makes no difference.
The training step draws a key for each row of the batch; a mask is a hash of key and position.
"""

from common.base import row_keys
from common.base.backend import keras, tf


class Dropout(keras.layers.Layer):
    """Takes [rows, ...]. Outside training and scoring it draws at random, as Keras's does."""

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
