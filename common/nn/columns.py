"""A table's columns as a network's inputs. Each part takes all columns at once, in a few ops.

Numbers are float32 [batch, columns], with NaN for a missing one. A column's knots rise, and its
means say, for each gap between two knots, how far across it a number gets on average.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from common.base.backend import keras, tf


class Column(Protocol):
    @property
    def knots(self) -> list[float]: ...
    @property
    def means(self) -> list[float]: ...
    @property
    def rises(self) -> list[float]: ...


def _padded(rows: Sequence[Sequence[float] | np.ndarray], width: int, filler: float) -> np.ndarray:
    padded = np.full((len(rows), width), filler, np.float32)
    for row, values in zip(padded, rows, strict=True):
        row[: len(values)] = values
    return padded


class Buckets:
    """For each number: 0 if it is missing, else 1 plus how many of its boundaries it reaches."""

    def __init__(self, boundaries: list[list[float]]):
        width = max(map(len, boundaries), default=0)
        self.boundaries = _padded([[-np.inf, *each] for each in boundaries], 1 + width, np.nan)

    def __call__(self, numbers: tf.Tensor) -> tf.Tensor:
        reached = numbers[:, :, None] >= self.boundaries  # Never, where either is NaN.
        return tf.reduce_sum(tf.cast(reached, tf.int32), axis=2)


class Crosses:
    """Hashes each cross of several columns, by reading their ids as the digits of one number."""

    def __init__(self, crosses: list[list[str]], names: list[str], buckets: int):
        shape = len(crosses), max(map(len, crosses), default=0)
        self.buckets = buckets
        self.columns, self.places = np.zeros((2, *shape), np.int32)
        for i, cross in enumerate(crosses):
            for j, name in enumerate(reversed(cross)):
                self.columns[i, j], self.places[i, j] = names.index(name), pow(131, j, buckets)

    def __call__(self, ids: tf.Tensor) -> tf.Tensor:
        digits = tf.gather(ids, self.columns, axis=1)  # [batch, crosses, parts]
        return tf.reduce_sum(digits * self.places % self.buckets, axis=2) % self.buckets


class Lookup(keras.layers.Layer):
    """One table for several columns of ids. Gives their vectors side by side."""

    def __init__(self, sizes: list[int], width: int, initializer: "str | keras.Initializer"):
        super().__init__()
        self.offsets = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        self.table = self.add_weight((sum(sizes), width), initializer, name="table")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        vectors = tf.gather(self.table, ids + self.offsets)  # [batch, columns, width]
        return tf.cast(tf.reshape(vectors, [-1, self.offsets.size * vectors.shape[2]]), tf.float32)


class Ramps:
    """How far each number gets across each gap, centred, and then whether it is missing.

    With this a network can turn sharply at any value, as a tree does (Gorishniy et al., 2022).
    The result is [batch, columns, most knots], with zeros after a column's last gap.
    """

    def __init__(self, columns: Sequence[Column]):
        most = max(len(column.knots) for column in columns)
        self.start = _padded([column.knots[:-1] for column in columns], most, 0)
        self.width = _padded([np.diff(column.knots) for column in columns], most, 1)
        self.mean = _padded([column.means for column in columns], most, 0)
        gaps = np.array([[len(column.means)] for column in columns])
        self.is_gap = (np.arange(most) < gaps).astype(np.float32)
        self.marks_missing = (np.arange(most) == gaps).astype(np.float32)

    def __call__(self, numbers: tf.Tensor) -> tf.Tensor:
        values = numbers[:, :, None]
        across = tf.clip_by_value((values - self.start) / self.width, 0.0, self.is_gap)
        return tf.where(tf.math.is_nan(values), self.marks_missing, across - self.mean)

    def flat(self, numbers: tf.Tensor) -> tf.Tensor:
        """Without the zeros, [batch, knots of all columns]."""
        used = np.flatnonzero(self.is_gap + self.marks_missing)
        return tf.gather(tf.reshape(self(numbers), [-1, self.is_gap.size]), used, axis=1)


class Curves(keras.layers.Layer):
    """Maps each number to a vector that runs straight from knot to knot, [batch, columns, width].

    A curve starts as a multiple of a smooth form of its number, and bends as the data asks.
    """

    def __init__(self, columns: Sequence[Column], width: int):
        super().__init__(dtype="float32")
        self.ramps = Ramps(columns)
        # Adam moves each gap's weight alike, so a curve with more gaps takes smaller steps.
        gaps = self.ramps.is_gap.sum(axis=1, keepdims=True)
        self.scale = 1.7 / np.sqrt(np.maximum(gaps, 8))
        rises = _padded([column.rises for column in columns], self.ramps.is_gap.shape[1], 0)
        slopes = keras.initializers.RandomNormal(stddev=0.3)((len(columns), 1, width))
        first = (rises / self.scale)[:, :, None] * slopes.numpy()
        self.kernel = self.add_weight(first.shape, lambda shape, dtype: first, name="kernel")

    def call(self, numbers: tf.Tensor) -> tf.Tensor:
        return tf.einsum("bck,ckw->bcw", self.ramps(numbers) * self.scale, self.kernel)
