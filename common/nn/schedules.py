"""What is due at each step: its learning rate and its rows. Both depend on the step alone."""

import functools
import math
from collections.abc import Callable

import numpy as np

from common.base.backend import keras, tf


class Trapezoid(keras.optimizers.schedules.LearningRateSchedule):
    """Warms up, holds the peak rate, then falls in a line to zero over the last `decay` share."""

    def __init__(self, peak: float, total_steps: int, warmup_steps: int = 20, decay: float = 0.6):
        self.peak, self.total_steps, self.decay = peak, total_steps, decay
        self.warmup_steps = min(warmup_steps, math.ceil(total_steps / 10))

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        rising = (step + 1) / self.warmup_steps
        falling = (self.total_steps - step) / (self.decay * self.total_steps)
        return self.peak * tf.clip_by_value(tf.minimum(rising, falling), 0.0, 1.0)


def shuffled_rows(rows: int, batch_size: int, seed: int) -> tuple[Callable[[int], np.ndarray], int]:
    """Returns a function from a step to the rows of its batch, and the steps in an epoch.

    Each epoch has an order of its own. Its last batch is filled up from the start of that order,
    so that all batches have one shape.
    """
    per_epoch = math.ceil(rows / batch_size)

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        permutation = np.random.default_rng([seed, epoch]).permutation(rows)
        return np.resize(permutation, (per_epoch, batch_size))

    return lambda step: order(step // per_epoch)[step % per_epoch], per_epoch
