"""Learning rate schedules."""

import math

from common.base.backend import keras, tf


class Trapezoid(keras.optimizers.schedules.LearningRateSchedule):
    """Warms up, holds the peak, then decays linearly to zero over the last `decay` of the steps."""

    def __init__(self, peak: float, total_steps: int, warmup_steps: int = 20, decay: float = 0.6):
        self.peak, self.total_steps, self.decay = peak, total_steps, decay
        self.warmup_steps = min(warmup_steps, math.ceil(total_steps / 10))

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        rising = (step + 1) / self.warmup_steps
        falling = (self.total_steps - step) / (self.decay * self.total_steps)
        return self.peak * tf.clip_by_value(tf.minimum(rising, falling), 0.0, 1.0)
