"""Where a text repeats itself, and what came next the last time.

A name or a phrase that has just been used is likely to come again, even if training never saw it.
A small recurrent state cannot hold such things, and a search of the last symbols finds them.
"""

from typing import NamedTuple

import numpy as np

from common.base.backend import tf

# A place's key packs so many bits of each symbol that ends on it, the last one highest. The longest
# common ending of two places is then the one whose keys differ least, by exclusive or.
_BITS = np.array([7, 7, 6, 5, 4, 4, 3, 3, 3, 3, 2, 2])
_PLACE_VALUES = 2 ** (63 - np.cumsum(_BITS))
LONGEST = len(_BITS)
FURTHEST = int(_PLACE_VALUES[-1])  # The bits that are left hold the distance.


class Repeat(NamedTuple):
    length: tf.Tensor  # How many symbols, up to LONGEST, ended in the same way at an earlier place.
    next_id: tf.Tensor  # What followed them there.


def find(history: tf.Tensor, lookback: int) -> Repeat:
    """The longest for each id after the first `lookback` of `history`, [batch, ids]."""
    history = tf.cast(history, tf.int64)
    size = tf.shape(history)[1]  # In int32, which stays on the host, where ranges need it.
    # For int64, a GPU has neither `pad` nor `reduce_min`, and would send the step through the host.
    padded = tf.concat([tf.zeros([tf.shape(history)[0], LONGEST - 1], tf.int64), history], axis=1)
    endings = _windows(padded, size, LONGEST)  # [batch, size, LONGEST], the last symbol last.
    bits = tf.bitwise.bitwise_and(endings, 2 ** _BITS[::-1] - 1)
    keys = tf.reduce_sum(bits * _PLACE_VALUES[::-1], axis=2)

    earlier = _windows(keys, size - lookback, lookback)  # [batch, time, lookback]
    differences = tf.bitwise.bitwise_xor(earlier, keys[:, lookback:, None])
    ranks = differences + np.arange(lookback)[::-1]  # The nearest of equals is the least.
    best = -tf.reduce_max(-ranks, axis=2)

    length = tf.reduce_sum(tf.cast(best[..., None] < _PLACE_VALUES, tf.int64), axis=2)
    places = tf.cast(tf.range(lookback, size), tf.int64) - best % FURTHEST
    return Repeat(length, tf.gather(history, places, batch_dims=1))


def _windows(rows: tf.Tensor, count: tf.Tensor, width: int) -> tf.Tensor:
    starts = tf.cast(tf.range(count), tf.int64)
    return tf.gather(rows, starts[:, None] + np.arange(width), axis=1)
