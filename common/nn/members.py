"""Ensembles whose members train side by side, in the same ops.

Activations have the shape [batch, members, units]. A single model is an ensemble of one member.
The layers here keep separate weights for each member, so ten members launch no more GPU kernels
than one does.
"""

import contextvars
import dataclasses
import math
from collections.abc import Callable, Sequence

from common.base.backend import Nest, keras, tf
from common.base.errors import UserError
from common.nn.dropout import Dropout
from common.nn.multiplication import matmul_by_group


@dataclasses.dataclass
class _Build:
    """The ensemble that is creating its weights."""

    members: int
    layers: list[keras.Layer] = dataclasses.field(default_factory=list)


_current_build: contextvars.ContextVar[_Build] = contextvars.ContextVar("ensemble")


def members_for(layer: keras.Layer) -> int:
    """Returns the ensemble's size. A layer with weights for each member calls this in `build`."""
    build = _current_build.get(_Build(members=1))
    build.layers.append(layer)
    return build.members


class MemberDense(keras.layers.Layer):
    """A dense layer for each member. With one member, its weights are those of Keras's `Dense`."""

    def __init__(
        self,
        units: int,
        activation: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
        seed: int | None = None,
        **kwargs: object,
    ):
        super().__init__(name="dense", **kwargs)
        self.units, self.activation, self.seed = units, activation, seed

    def build(self, shape: tuple[int, int, int]) -> None:
        members_for(self)
        _, members, inputs = shape
        limit = math.sqrt(6 / (inputs + self.units))  # Glorot initialization, for each member.
        uniform = keras.initializers.RandomUniform(-limit, limit, self.seed)
        self.kernel = self.add_weight((members * inputs, self.units), uniform, name="kernel")
        self.bias = self.add_weight((members * self.units,), "zeros", name="bias")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        _, members, inputs = x.shape
        kernel = tf.reshape(self.kernel, [members, inputs, self.units])
        bias = tf.reshape(self.bias, [members, self.units])
        return self.activation(matmul_by_group(x, kernel) + bias)


class _MemberCopies(keras.layers.Layer):
    """One copy of any layer for each member. Each copy gets inputs of shape [batch, units]."""

    def __init__(self, layer: keras.Layer):
        super().__init__(name="copies", autocast=False)
        config = layer.get_config()
        self._copy = lambda: type(layer).from_config({**config, "name": None})

    def build(self, shape: tuple[int, int, int]) -> None:
        self.copies = [self._copy() for _ in range(members_for(self))]

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        outputs = [layer(x[:, i], training=training) for i, layer in enumerate(self.copies)]
        return tf.stack(outputs, axis=1)


def _is_plain_dense(layer: keras.Layer) -> bool:
    """Whether this is a `Dense` layer with no options other than its width and activation."""
    if type(layer) is not keras.layers.Dense:
        return False
    options = [layer.kernel_regularizer, layer.bias_regularizer, layer.activity_regularizer]
    options += [layer.kernel_constraint, layer.bias_constraint, layer.lora_rank]
    return (
        layer.use_bias
        and layer.trainable
        and not any(options)
        and isinstance(layer.kernel_initializer, keras.initializers.GlorotUniform)
        and isinstance(layer.bias_initializer, keras.initializers.Zeros)
    )


def _for_each_member(layer: keras.Layer) -> keras.Layer:
    if _is_plain_dense(layer):
        seed = layer.kernel_initializer.seed
        return MemberDense(layer.units, layer.activation, seed, dtype=layer.dtype_policy)
    return layer if isinstance(layer, Dropout | MemberDense) else _MemberCopies(layer)


class MemberSequential(keras.layers.Layer):
    """Like `keras.Sequential`, but each member of the ensemble gets its own weights.

    `Dense` and our `Dropout` compute all members at once. Any other Keras layer is copied for
    each member, which is slower.
    """

    def __init__(self, layers: Sequence[keras.Layer]):
        super().__init__(name="sequential", autocast=False)
        self.layers = [_for_each_member(layer) for layer in layers]

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        for layer in self.layers:
            x = layer(x, training=training)
        return x


class TemperatureScaling(keras.layers.Layer):
    """Calibrates a classifier by scaling its logits with one learned number (Guo et al., 2017).

    A model is overconfident about what it has memorized, so `Ensemble` trains this layer only on
    held-out rows. The scale is the inverse temperature. It starts at 1 and stays between 0 and 2.
    """

    RATE_SCALE = 20  # The temperature must learn fast enough to follow the changing model.

    def __init__(self) -> None:
        super().__init__(dtype="float32")
        self.temperature = self.add_weight((), "zeros", name="temperature")

    def call(self, logits: tf.Tensor) -> tf.Tensor:
        return logits * 2 * tf.sigmoid(self.RATE_SCALE * self.temperature)


class Ensemble(keras.Model):
    """Trains several independent copies of `network`, and averages their logits.

    `network(*features)` returns logits of shape [batch, members, outputs]. `example` is a batch of
    features, which is used to create the weights.

    `held_out` has the shape [batch, members]. It is 1 where a member must not train on a row, as
    in k-fold cross-validation. That member can then validate on the row.
    """

    def __init__(
        self,
        network: keras.Layer,
        example: Nest,
        members: int = 1,
        calibration: keras.Layer | None = None,
    ):
        super().__init__(autocast=False)  # Raw numbers could overflow float16.
        self.network, self.members, self.calibration = network, members, calibration
        build = _Build(members)
        token = _current_build.set(build)
        try:
            self(example)
        finally:
            _current_build.reset(token)
        separate = {id(weight) for layer in build.layers for weight in layer.trainable_weights}
        shared = [weight for weight in network.trainable_weights if id(weight) not in separate]
        if shared and members > 1:
            raise UserError(
                f"All members of the ensemble would share {shared[0].path}, so each would learn "
                "from the rows that it validates on.\n"
                "Put that layer inside a MemberSequential, or pass --members=1."
            )

    def call(self, features: Nest, held_out: tf.Tensor | None = None) -> tf.Tensor:
        """Returns the mean logits, [batch, outputs], of all members or of those in `held_out`."""
        return self._combined(self.network(*features), held_out)

    def member_logits(self, features: Nest, held_out: tf.Tensor) -> tf.Tensor:
        """Returns the logits to train on, [batch, members, outputs].

        Where a member holds a row out, the calibrated out-of-fold logits replace its own. The loss
        there trains the calibration and nothing else.
        """
        logits = tf.cast(self.network(*features, training=True), tf.float32)
        out_of_fold = self._combined(tf.stop_gradient(logits), held_out)
        return tf.where(held_out[:, :, None] > 0, out_of_fold[:, None], logits)

    def _combined(self, logits: tf.Tensor, held_out: tf.Tensor | None) -> tf.Tensor:
        logits = tf.cast(logits, tf.float32)
        if held_out is None:
            mean = tf.reduce_mean(logits, axis=1)
        else:
            held_out = tf.ensure_shape(held_out, [None, self.members])
            shares = held_out / tf.maximum(tf.reduce_sum(held_out, axis=1, keepdims=True), 1.0)
            mean = tf.reduce_sum(logits * shares[:, :, None], axis=1)
        return self.calibration(mean) if self.calibration else mean
