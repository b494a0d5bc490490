"""The part of a training step after the all-reduce: averaging, clipping and the optimizer."""

from __future__ import annotations  # Keras 2, which the launcher supports, lacks `Variable`.

from collections.abc import Callable

from common.base import internals
from common.base.backend import keras, tf
from common.hardware.strategy import Replicas

GROWTH_STEPS = 2000


class LossScale:
    """Dynamic loss scaling, which keeps small float16 gradients from rounding to zero.

    Keras's LossScaleOptimizer looks for overflow before the all-reduce, on one replica only.
    This class goes by the gradient of the whole batch.
    """

    def __init__(self) -> None:
        self.value = tf.Variable(2.0**15, trainable=False, name="loss_scale")
        self._streak = tf.Variable(0.0, trainable=False, name="finite_steps")
        self.variables = [self.value, self._streak]

    def apply_if(self, finite: tf.Tensor, apply: Callable[[], None]) -> None:
        """An overflow skips the update and halves the scale. Many steps without one double it."""
        tf.cond(finite, apply, lambda: None)
        streak = tf.where(finite, self._streak + 1, 0.0)
        grow = streak >= GROWTH_STEPS
        self.value.assign(self.value * tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5))
        self._streak.assign(tf.where(grow, 0.0, streak))


class Update:
    """Applies gradients that are summed over the whole batch. Create it in `replicas.scope()`."""

    def __init__(
        self,
        replicas: Replicas,
        weights: list[keras.Variable],
        optimizer: keras.optimizers.Optimizer,
        clip_norm: float | None,
    ):
        self._replicas, self._weights = replicas, weights
        self._optimizer, self._clip_norm = optimizer, clip_norm
        internals.skip_all_reduce(optimizer)
        if not optimizer.built:
            optimizer.build(weights)
        self.loss_scale = LossScale()

    def factor_and_norm(
        self, sums: list[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The factor that turns the sums into their clipped mean, and the mean's norm if needed."""
        factor = 1 / tf.maximum(count, 1.0)
        if not (self._clip_norm or self._replicas.mixed_precision):
            return factor, tf.zeros([])
        norm = tf.linalg.global_norm(sums) * factor
        if self._clip_norm:
            factor *= self._clip_norm / tf.maximum(norm, self._clip_norm)
        return factor, norm

    def apply(
        self, sums: list[tf.Tensor], factor: tf.Tensor, norm: tf.Tensor, totals: tf.Tensor
    ) -> tf.Tensor:
        """Returns `totals`, followed by the learning rate that it used."""
        rate = tf.cast(tf.identity(self._optimizer.learning_rate), tf.float32)

        def on_replica(gradients: list[tf.Tensor], factor: tf.Tensor) -> None:
            # XLA fuses this multiplication into the optimizer's kernel.
            self._optimizer.apply([gradient * factor for gradient in gradients], self._weights)

        def on_all_replicas() -> None:
            self._replicas.strategy.run(on_replica, (sums, factor))

        if self._replicas.mixed_precision:
            self.loss_scale.apply_if(tf.math.is_finite(norm), on_all_replicas)
        else:
            on_all_replicas()
        return tf.cast(tf.concat([totals, [rate]], axis=0), tf.float64)
