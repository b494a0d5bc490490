"""The part of a training step after the all-reduce: averaging, clipping and the optimizer."""

from __future__ import annotations  # Keras 2, which the launcher supports, lacks `Variable`.

from collections.abc import Callable

from common.base import internals
from common.base.backend import keras, tf
from common.hardware import tally
from common.hardware.strategy import Replicas

_SMALL_ON_GPU, _SMALL_ON_CPU = 100_000, 4096  # Elements. On a CPU, joining larger ones is slow.


class LossScale:
    """Dynamic loss scaling, which keeps small float16 gradients from rounding to zero.

    Keras's LossScaleOptimizer looks for overflow before the all-reduce, on one replica only.
    This class takes its place, and goes by the gradient of the whole batch.
    """

    def __init__(self, first: float = 2.0**15, growth_steps: int = 2000):
        self._growth_steps = growth_steps
        self.value = tf.Variable(float(first), trainable=False, name="loss_scale")
        self._streak = tf.Variable(0.0, trainable=False, name="finite_steps")
        self.variables = [self.value, self._streak]

    def apply_if(self, finite: tf.Tensor, apply: Callable[[], None]) -> None:
        """An overflow skips the update and halves the scale. Many steps without one double it."""
        tf.cond(finite, apply, lambda: None)
        streak = tf.where(finite, self._streak + 1, 0.0)
        grow = streak >= self._growth_steps
        self.value.assign(self.value * tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5))
        self._streak.assign(tf.where(grow, 0.0, streak))


class MovingAverage:
    """With `use_ema`, the model holds the averaged weights whenever it is scored or saved.

    The weights that are being trained then wait in the optimizer's variables for the averages.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer):
        self._pairs = internals.moving_averages(optimizer)
        self._swap = tf.function(self._exchange, autograph=False)
        self.is_in_model = False
        self.is_valid = False  # Until the first update, the averages are zeros.

    def put_in_model(self, wanted: bool) -> None:
        if self._pairs and self.is_in_model != wanted and (self.is_valid or not wanted):
            with tf.device(self._pairs[0][0].value.device):
                self._swap()
            self.is_in_model = wanted

    def _exchange(self) -> None:
        for weight, average in self._pairs:
            trained = tf.identity(weight.value)
            weight.assign(tf.identity(average.value))
            average.assign(trained)


class Update:
    """Applies gradients that are summed over the whole batch. Create it in `replicas.scope()`."""

    def __init__(
        self,
        replicas: Replicas,
        weights: list[keras.Variable],
        optimizer: keras.optimizers.Optimizer,
        clip_norm: float | None,
    ):
        self._replicas, self._weights, self._clip_norm = replicas, weights, clip_norm
        if not optimizer.built:
            optimizer.build(weights)
        self.scales_loss = replicas.mixed_precision
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            self.loss_scale = LossScale(optimizer.initial_scale, optimizer.dynamic_growth_steps)
            optimizer, self.scales_loss = optimizer.inner_optimizer, True
        elif optimizer.loss_scale_factor:
            self.loss_scale = LossScale(optimizer.loss_scale_factor)
            optimizer.loss_scale_factor, self.scales_loss = None, True  # It would divide again.
        else:
            self.loss_scale = LossScale()
        internals.skip_all_reduce(optimizer)
        self._optimizer, self.average = optimizer, MovingAverage(optimizer)

    def factor_and_norm(
        self, sums: list[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The factor that turns the sums into their clipped mean, and the norm before clipping."""
        factor = 1 / tf.maximum(count, 1.0)
        parts = _small_joined(sums, _SMALL_ON_GPU if self._replicas.on_gpu else _SMALL_ON_CPU)
        norm = tf.linalg.global_norm(parts) * factor
        if self._clip_norm:
            factor *= self._clip_norm / tf.maximum(norm, self._clip_norm)
        return factor, norm

    def apply(
        self, sums: list[tf.Tensor], factor: tf.Tensor, norm: tf.Tensor, totals: tf.Tensor
    ) -> tf.Tensor:
        """Returns what the step adds to the tally."""
        rate = tf.cast(tf.identity(self._optimizer.learning_rate), tf.float32)

        def on_replica(gradients: list[tf.Tensor], factor: tf.Tensor) -> None:
            # XLA fuses this multiplication into the optimizer's kernel.
            self._optimizer.apply([gradient * factor for gradient in gradients], self._weights)

        def on_all_replicas() -> None:
            self._replicas.strategy.run(on_replica, (sums, factor))

        if self.scales_loss:
            self.loss_scale.apply_if(tf.math.is_finite(norm), on_all_replicas)
        else:
            on_all_replicas()
        return tally.outcome(totals, norm, rate)


def _small_joined(tensors: list[tf.Tensor], limit: int) -> list[tf.Tensor]:
    """Joins the small tensors into one, so that summing them takes fewer kernels."""
    small, large = [], []
    for tensor in tensors:
        size = tensor.shape.num_elements()
        is_small = size is not None and size <= limit and tensor.dtype == tf.float32
        if is_small:
            small.append(tf.reshape(tensor, [-1]))
        else:
            large.append(tensor)
    return [tf.concat(small, 0), *large] if small else large
