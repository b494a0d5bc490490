"""Several small networks that share no weights, computed side by side as one."""

import math
from collections.abc import Callable

from common.base.backend import keras, tf


class MemberDense(keras.layers.Layer):
    """A dense layer for each member, on [batch, members, units].

    With one member, its weights have the names and shapes of Keras's `Dense`.
    """

    def __init__(
        self,
        units: int,
        activation: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
        **kwargs: object,
    ):
        super().__init__(name="dense", **kwargs)
        self.units, self.activation = units, activation

    def build(self, shape: tuple[int, int, int]) -> None:
        _, members, inputs = shape
        limit = math.sqrt(6 / (inputs + self.units))  # Glorot's.
        uniform = keras.initializers.RandomUniform(-limit, limit)
        self.kernel = self.add_weight((members * inputs, self.units), uniform, name="kernel")
        self.bias = self.add_weight((members * self.units,), "zeros", name="bias")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        _, members, inputs = x.shape
        kernel = tf.reshape(self.kernel, [members, inputs, self.units])
        bias = tf.reshape(self.bias, [members, self.units])
        return self.activation(tf.einsum("bmi,miu->bmu", x, kernel) + bias)
