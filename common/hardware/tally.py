"""What steps report. It adds up on the device, so that no step has to wait for a reading."""

from collections.abc import Sequence

import numpy as np

from common.base.backend import tf
from common.hardware.gradients import MAX_SCALARS

# Each row holds a sum and a count: of these values, and then of the loss function's scalars.
_NAMES = ("learning_rate", "gradient_norm", "loss")
SHAPE = (len(_NAMES) + MAX_SCALARS, 2)


def outcome(totals: tf.Tensor, norm: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """One step's share. A norm that has overflowed under loss scaling is left out."""
    is_finite = tf.math.is_finite(norm)
    norms = [tf.where(is_finite, norm, 0.0), tf.cast(is_finite, tf.float32)]
    unused = tf.zeros([SHAPE[0] - 2 - totals.shape[0], 2])
    return tf.cast(tf.concat([[[rate, 1.0], norms], totals, unused], axis=0), tf.float64)


def loss_totals(tally: np.ndarray) -> np.ndarray:
    """The sum and the number of the losses."""
    return tally[2]


def means(tally: np.ndarray, scalar_names: Sequence[str]) -> dict[str, float]:
    own = [f"scalars/{name}" if name in _NAMES else name for name in scalar_names]
    rows = zip([*_NAMES, *own], tally, strict=False)
    return {name: float(total / count) for name, (total, count) in rows if count}
