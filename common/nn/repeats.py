"""Finds where a text repeats itself, and predicts the symbol that came next the last time.

A name or a phrase that was just used is likely to come again, even if it never occurred in
training. A small recurrent state cannot hold it, but a search of the recent symbols finds it.
"""

from typing import NamedTuple

import numpy as np

from common.base.backend import keras, tf
from common.nn.multiplication import Dense

# Each position gets a key that packs a few bits of each of the symbols that end there, with the
# last symbol in the highest bits. The smaller the XOR of two keys, the longer the common suffix.
_BITS = np.array([7, 7, 6, 5, 4, 4, 3, 3, 3, 3, 2, 2])
_PLACE_VALUES = 2 ** (63 - np.cumsum(_BITS))
LONGEST = len(_BITS)
FURTHEST = int(_PLACE_VALUES[-1])  # The remaining low bits hold the distance to the match.


class Repeat(NamedTuple):
    length: tf.Tensor  # The number of symbols that match an earlier position, up to LONGEST.
    next_id: tf.Tensor  # The symbol that followed them there.


def find(history: tf.Tensor, lookback: int) -> Repeat:
    """Finds the longest match for each id of `history` [batch, ids] after the first `lookback`."""
    history = tf.cast(history, tf.int64)
    size = tf.shape(history)[1]  # An int32, which stays on the host, where `tf.range` needs it.
    # A GPU has no int64 kernel for `pad` or `reduce_min`, so this function avoids both.
    padded = tf.concat([tf.zeros([tf.shape(history)[0], LONGEST - 1], tf.int64), history], axis=1)
    suffixes = _windows(padded, size, LONGEST)  # [batch, size, LONGEST]
    bits = tf.bitwise.bitwise_and(suffixes, 2 ** _BITS[::-1] - 1)
    keys = tf.reduce_sum(bits * _PLACE_VALUES[::-1], axis=2)

    earlier = _windows(keys, size - lookback, lookback)  # [batch, time, lookback]
    differences = tf.bitwise.bitwise_xor(earlier, keys[:, lookback:, None])
    ranks = differences + np.arange(lookback)[::-1]  # Of equal matches, the nearest one wins.
    # A GPU has no int64 minimum, and TensorFlow would rewrite -max(-ranks) into one.
    best = ~tf.reduce_max(~ranks, axis=2)

    length = tf.reduce_sum(tf.cast(best[..., None] < _PLACE_VALUES, tf.int64), axis=2)
    positions = tf.cast(tf.range(lookback, size), tf.int64) - best % FURTHEST
    return Repeat(length, tf.gather(history, positions, batch_dims=1))


def _windows(rows: tf.Tensor, count: tf.Tensor, width: int) -> tf.Tensor:
    starts = tf.cast(tf.range(count), tf.int64)
    return tf.gather(rows, starts[:, None] + np.arange(width), axis=1)


def _search(ids: tf.Tensor, history: tf.Tensor) -> Repeat:
    """Both layers below call this. TensorFlow merges the identical ops, so it runs only once."""
    return find(tf.concat([history, tf.cast(ids, tf.int64)], axis=1), history.shape[1])


def updated_history(history: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Appends `ids` to `history` [batch, size], and keeps the last `size` ids of each row."""
    if not (size := history.shape[1]):
        return history
    joined = tf.concat([history, tf.cast(ids, tf.int64)], axis=1)
    return tf.ensure_shape(joined[:, -size:], history.shape)


class RepeatEmbedding(keras.layers.Layer):
    """Adds two embeddings: the length of the longest repeat, and the symbol that it predicts."""

    def __init__(self, embedding: keras.layers.Embedding, enabled: bool = True, **kwargs: object):
        super().__init__(**kwargs)
        self.enabled, self.built = enabled, True
        if enabled:
            initializer, width = embedding.embeddings_initializer, embedding.output_dim
            self.lengths = self.add_weight((LONGEST + 1, width), initializer, name="lengths")
            self.next_ids = self.add_weight((embedding.input_dim, width), "zeros", name="next_ids")

    def call(self, vectors: tf.Tensor, ids: tf.Tensor, history: tf.Tensor) -> tf.Tensor:
        """Searches `history`, which holds the ids that came before `ids`."""
        if not self.enabled:
            return vectors
        length, next_id = _search(ids, history)
        hints = tf.gather(self.lengths, length) + tf.gather(self.next_ids, next_id)
        return vectors + tf.cast(hints, vectors.dtype)


class CopyGate(keras.layers.Layer):
    """Raises the logit of the symbol that the longest repeat predicts, by a learned amount."""

    def __init__(self, enabled: bool = True, **kwargs: object):
        super().__init__(**kwargs)
        self.gate = Dense(1) if enabled else None
        self.built = True  # The gate builds itself when it is first called.

    def call(
        self, logits: tf.Tensor, outputs: tf.Tensor, ids: tf.Tensor, history: tf.Tensor
    ) -> tf.Tensor:
        """The gate is computed from `outputs`, which are those of the recurrent layer."""
        if self.gate is None:
            return logits
        predicted = tf.one_hot(_search(ids, history).next_id, logits.shape[2], dtype=logits.dtype)
        return logits + self.gate(outputs) * predicted
