"""Input layers for the columns of a table. Each handles all columns at once, in a few ops.

Numbers are float32 [batch, columns], with NaN for a missing value. Ids are int32 [batch, columns].
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from common.base.backend import keras, tf
from common.nn.members import members_for
from common.nn.multiplication import matmul_by_group

EMBEDDING_STDDEV = 0.3  # Embeddings start as normal noise of this size.


class Column(Protocol):
    """A numeric column, whose range is divided into intervals at increasing `knots`.

    For each interval, `means` is the average fraction of it that a training value covers, and
    `rises` is how much the standardized value grows across it.
    """

    @property
    def knots(self) -> list[float]: ...
    @property
    def means(self) -> list[float]: ...
    @property
    def rises(self) -> list[float]: ...


class TextColumn(Protocol):
    """A text, as `width` ids of its distinct terms. Id 0 is padding, and `idf` begins with id 1."""

    @property
    def idf(self) -> list[float]: ...
    @property
    def width(self) -> int: ...


def _padded(rows: Sequence[Sequence[float] | np.ndarray], width: int, filler: float) -> np.ndarray:
    padded = np.full((len(rows), width), filler, np.float32)
    for row, values in zip(padded, rows, strict=True):
        row[: len(values)] = values
    return padded


class Buckets:
    """Turns each number into an id: 0 if it is missing, else 1 plus the boundaries it reaches."""

    def __init__(self, boundaries: list[list[float]]):
        width = max(map(len, boundaries), default=0)
        self.boundaries = _padded([[-np.inf, *each] for each in boundaries], 1 + width, np.nan)
        self.sizes = [len(each) + 2 for each in boundaries]  # The number of ids in each column.

    def __call__(self, numbers: tf.Tensor) -> tf.Tensor:
        reached = numbers[:, :, None] >= self.boundaries  # False wherever either one is NaN.
        return tf.reduce_sum(tf.cast(reached, tf.int32), axis=2)


class Crosses:
    """Cross-product features: hashes the ids of several columns into one of `buckets` ids."""

    def __init__(self, crosses: list[list[str]], names: list[str], buckets: int):
        shape = len(crosses), max(map(len, crosses), default=0)
        self.buckets, self.sizes = buckets, [buckets] * len(crosses)
        # The hash reads the ids as the digits of a number in base 131.
        self.columns, self.places = np.zeros((2, *shape), np.int32)
        for i, cross in enumerate(crosses):
            for j, name in enumerate(reversed(cross)):
                self.columns[i, j], self.places[i, j] = names.index(name), pow(131, j, buckets)

    def __call__(self, ids: tf.Tensor) -> tf.Tensor:
        if not self.sizes:
            return ids[:, :0]
        digits = tf.gather(ids, self.columns, axis=1)  # [batch, crosses, parts]
        return tf.reduce_sum(digits * self.places % self.buckets, axis=2) % self.buckets


class Lookup(keras.layers.Layer):
    """One embedding table for several columns of ids. Returns [batch, columns * width]."""

    def __init__(self, sizes: list[int], width: int, initializer: "str | keras.Initializer"):
        super().__init__()
        self.offsets = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        self.table = self.add_weight((sum(sizes), width), initializer, name="table")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        vectors = tf.gather(self.table, ids + self.offsets)  # [batch, columns, width]
        return tf.cast(tf.reshape(vectors, [-1, self.offsets.size * vectors.shape[2]]), tf.float32)


class Ramps:
    """The piecewise-linear encoding of numbers (Gorishniy et al., 2022).

    It gives the centered fraction of each interval that a number covers, and then whether the
    number is missing. With it a network can react sharply to any value, as a tree does. The result
    is [batch, columns, most knots], with zeros after the last interval of a column.
    """

    def __init__(self, columns: Sequence[Column]):
        most = max(len(column.knots) for column in columns)
        self.start = _padded([column.knots[:-1] for column in columns], most, 0)
        self.width = _padded([np.diff(column.knots) for column in columns], most, 1)
        self.mean = _padded([column.means for column in columns], most, 0)
        intervals = np.array([[len(column.means)] for column in columns])
        self.is_interval = (np.arange(most) < intervals).astype(np.float32)
        self.if_missing = (np.arange(most) == intervals).astype(np.float32)

    def __call__(self, numbers: tf.Tensor) -> tf.Tensor:
        values = numbers[:, :, None]
        covered = tf.clip_by_value((values - self.start) / self.width, 0.0, self.is_interval)
        return tf.where(tf.math.is_nan(values), self.if_missing, covered - self.mean)

    def flat(self, numbers: tf.Tensor) -> tf.Tensor:
        """Returns the encoding without its padding, [batch, knots of all columns]."""
        used = np.flatnonzero(self.is_interval + self.if_missing)
        return tf.gather(tf.reshape(self(numbers), [-1, self.is_interval.size]), used, axis=1)


class Curves(keras.layers.Layer):
    """Maps each number to a point on a learned piecewise-linear curve, [batch, columns, width].

    A curve starts as a random multiple of the standardized number, and training bends it.
    """

    def __init__(
        self, columns: Sequence[Column], width: int, slopes: "keras.Initializer | None" = None
    ):
        super().__init__(dtype="float32")
        self.ramps = Ramps(columns)
        # Adam moves every weight equally fast, so a curve with more intervals takes smaller steps.
        intervals = self.ramps.is_interval.sum(axis=1, keepdims=True)
        self.scale = 1.7 / np.sqrt(np.maximum(intervals, 8))
        rises = _padded([column.rises for column in columns], self.ramps.is_interval.shape[1], 0)
        normal = slopes or keras.initializers.RandomNormal(stddev=EMBEDDING_STDDEV)

        def initializer(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
            return (rises / self.scale)[:, :, None] * normal((len(columns), 1, width))

        self.kernel = self.add_weight((*rises.shape, width), initializer, name="kernel")

    def call(self, numbers: tf.Tensor) -> tf.Tensor:
        return matmul_by_group(self.ramps(numbers) * self.scale, self.kernel)


# The layers below return [batch, members, units], with separate weights for each member of an
# `Ensemble`. They also accept a table that has no column of their kind.


def _by_member(vectors: tf.Tensor, columns: int, members: int, width: int) -> tf.Tensor:
    vectors = tf.transpose(tf.reshape(vectors, [-1, columns, members, width]), [0, 2, 1, 3])
    return tf.reshape(vectors, [-1, members, columns * width])


def _for_all_members(features: tf.Tensor, members: int) -> tf.Tensor:
    return tf.stack([tf.cast(features, tf.float32)] * members, axis=1)


class SparseLinear(keras.layers.Layer):
    """A linear model over one-hot features: it adds up one weight for each column's id.

    `rate_scales` gives each column its own learning rate, as a multiple of the optimizer's. It
    multiplies the column's weights, which has that effect with adaptive optimizers such as Adam.
    """

    def __init__(self, sizes: list[int], units: int, rate_scales: Sequence[float] | None = None):
        super().__init__(autocast=False)
        self.sizes, self.units = sizes, units
        self.rate_scales = np.array(rate_scales or [1.0] * len(sizes), np.float32)

    def build(self, shape: tuple[int, int]) -> None:
        self.members = members_for(self)
        self.lookup = Lookup(self.sizes, self.members * self.units, "zeros")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        weights = tf.reshape(self.lookup(ids), [-1, len(self.sizes), self.members, self.units])
        return tf.reduce_sum(weights * self.rate_scales[:, None, None], axis=1)


class BagOfWords(keras.layers.Layer):
    """A linear model over the TF-IDF vectors of texts, in which each term counts once.

    A term is in few batches, so its weights learn `rate_scale` times as fast as the other weights.
    """

    def __init__(self, columns: Sequence[TextColumn], units: int, rate_scale: float):
        super().__init__(dtype="float32")
        self.units, self.rate_scale = units, rate_scale
        self.idf = np.concatenate([[0, *column.idf] for column in columns], dtype=np.float32)
        # The ids of all columns lie side by side. These say which column each place belongs to.
        owners = np.repeat(np.arange(len(columns)), [column.width for column in columns])
        self.offsets = np.cumsum([0, *(len(c.idf) + 1 for c in columns)], dtype=np.int32)[owners]
        self.membership = np.eye(len(columns), dtype=np.float32)[owners]

    def build(self, shape: tuple[int, int]) -> None:
        self.members = members_for(self)
        size = len(self.idf), self.members * self.units
        self.table = self.add_weight(size, "zeros", name="table")

    def call(self, words: tf.Tensor) -> tf.Tensor:
        ids = words + self.offsets
        idf = tf.gather(self.idf, ids)
        squared_norms = idf**2 @ self.membership @ self.membership.T
        values = self.rate_scale * idf * tf.math.rsqrt(tf.maximum(squared_norms, 1.0))
        sums = tf.reduce_sum(values[:, :, None] * tf.gather(self.table, ids), axis=1)
        return tf.reshape(sums, [-1, self.members, self.units])


class CategoryEmbeddings(keras.layers.Layer):
    """Looks up a vector for the id in each column, and concatenates the vectors."""

    def __init__(self, sizes: list[int], width: int):
        super().__init__(autocast=False)
        self.sizes, self.width = sizes, width
        if sizes:
            self.initializer = keras.initializers.RandomNormal(stddev=EMBEDDING_STDDEV)

    def build(self, shape: tuple[int, int]) -> None:
        self.members = members_for(self)
        if self.sizes:
            self.lookup = Lookup(self.sizes, self.members * self.width, self.initializer)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        if not self.sizes:
            return _for_all_members(ids, self.members)
        return _by_member(self.lookup(ids), len(self.sizes), self.members, self.width)


class QuantileNormalization(keras.layers.Layer):
    """Maps each number to its quantile in the training data, from 0 to 1. Missing becomes 0.5."""

    def __init__(self, columns: Sequence[Column]):
        super().__init__(dtype="float32")
        self.buckets = Buckets([column.knots for column in columns])
        by_bucket = [[0.5, 0.0, *(1 - mean for mean in column.means), 1.0] for column in columns]
        self.quantiles = np.array([value for each in by_bucket for value in each], np.float32)
        self.offsets = np.cumsum([0, *self.buckets.sizes], dtype=np.int32)[:-1]

    def build(self, shape: tuple[int, int]) -> None:
        self.members = members_for(self)

    def call(self, numbers: tf.Tensor) -> tf.Tensor:
        quantiles = tf.gather(self.quantiles, self.buckets(numbers) + self.offsets)
        return _for_all_members(quantiles, self.members)


class NumericEmbeddings(keras.layers.Layer):
    """Embeds each number on a learned curve, and concatenates the vectors.

    This is the piecewise-linear embedding of Gorishniy et al. (2022). With `curves=False`, the
    layer learns nothing and returns the piecewise-linear encoding itself.
    """

    def __init__(self, columns: Sequence[Column], width: int, curves: bool = True):
        super().__init__(dtype="float32")
        self.columns, self.width = list(columns), width
        self.curves: Curves | None = None
        self.ramps = self.slopes = None
        if columns and curves:
            self.slopes = keras.initializers.RandomNormal(stddev=EMBEDDING_STDDEV)
        elif columns:
            self.ramps = Ramps(columns)

    def build(self, shape: tuple[int, int]) -> None:
        self.members = members_for(self)
        if self.slopes:
            self.curves = Curves(self.columns, self.members * self.width, self.slopes)

    def call(self, numbers: tf.Tensor) -> tf.Tensor:
        if self.curves:
            return _by_member(self.curves(numbers), len(self.columns), self.members, self.width)
        return _for_all_members(self.ramps.flat(numbers) if self.ramps else numbers, self.members)
