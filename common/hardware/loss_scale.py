"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero.

Keras's LossScaleOptimizer looks for overflow before the all-reduce, and on one replica alone.
This one is told by the step, which has seen the gradient of the whole batch.
"""

from collections.abc import Callable

from common.base.backend import tf

GROWTH_STEPS = 2000


class LossScale:
    def __init__(self) -> None:
        self.value = tf.Variable(2.0**15, trainable=False, name="loss_scale")
        self._streak = tf.Variable(0.0, trainable=False, name="finite_steps")
        self.variables = [self.value, self._streak]

    def apply_if(self, finite: tf.Tensor, apply: Callable[[], None]) -> None:
        """An overflow skips the update and halves the scale. A long run without one doubles it."""
        tf.cond(finite, apply, lambda: None)
        streak = tf.where(finite, self._streak + 1, 0.0)
        grow = streak >= GROWTH_STEPS
        self.value.assign(self.value * tf.where(finite, tf.where(grow, 2.0, 1.0), 0.5))
        self._streak.assign(tf.where(grow, 0.0, streak))
