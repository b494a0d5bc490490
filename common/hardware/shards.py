"""Dividing a batch by rows: over the replicas, and over the parts that each computes in turn."""

from __future__ import annotations  # Keras 2, which the Estimator uses, has no keras.Variable.

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from common.base.backend import Nest, keras, tf
from common.hardware.strategy import Replicas


class Shard(NamedTuple):
    """One replica's rows. When it computes them in parts, each array is [parts, rows, ...]."""

    batch: Nest
    rows: np.ndarray  # Each row's position in the whole batch.
    weights: np.ndarray  # 1 for a real row. 0 for padding, which gives all shards one shape.
    keys: np.ndarray  # Each row's key for random numbers.
    whole: np.ndarray  # [batch_size, 0]. XLA needs the size as a shape, not as a value.


class Batch(NamedTuple):
    """A batch of NumPy arrays, and what its random numbers depend on."""

    arrays: Nest
    seed: int
    step: int


class Placed(NamedTuple):
    """A batch that is ready for any step of its run."""

    shards: Nest
    source: Batch
    is_split: bool  # Otherwise every replica has all the rows.
    wait: bool = False  # The caller is about to use the weights, so the step must finish first.

    @property
    def rows(self) -> int:
        return rows_in(self.source.arrays)


def rows_in(batch: Nest) -> int:
    shapes = [np.shape(array) for array in tf.nest.flatten(batch)]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "The arrays of a batch must have the same number of rows, but their shapes are "
            f"{shapes[:8]}. A tf.data pipeline needs a `.batch(settings.batch_size)`."
        )
    return sizes.pop()


def take(batch: Nest, rows: np.ndarray) -> Nest:
    return tf.nest.map_structure(functools.partial(np.take, indices=rows, axis=0), batch)


def by_row(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Multiplies each row of `values` by its weight."""
    shape = [-1] + [1] * (values.shape.rank - 1)
    return values * tf.reshape(tf.cast(weights, values.dtype), shape)


def undivided(batch: Batch) -> Shard:
    size = rows_in(batch.arrays)
    random = np.random.default_rng([batch.seed, batch.step, 1])
    keys = random.integers(2**32, size=size, dtype=np.uint32)
    arrays = tf.nest.map_structure(np.asarray, batch.arrays)
    return Shard(arrays, np.arange(size), np.ones(size, "f"), keys, np.zeros((size, 0), "f"))


def divided(batch: Batch, replicas: Replicas, is_split: bool) -> list[Shard]:
    """This host's shards. Padding repeats real rows, so that any model can take it."""
    whole, count = undivided(batch), len(replicas.names)
    first, size = replicas.hosts.index * len(replicas.devices), len(whole.rows)
    ours = range(first, first + len(replicas.devices))
    if not is_split:  # Every replica computes the same, and only the first one counts.
        return [whole._replace(weights=whole.weights * (replica == 0)) for replica in ours]
    each = math.ceil(size / count)
    in_part = math.ceil(each / replicas.accumulate)
    shape = [math.ceil(each / in_part), in_part] if replicas.accumulate > 1 else [each]
    shards = []
    for slots in np.arange(count * math.prod(shape)).reshape(count, *shape)[ours]:
        rows, weights = slots % size, (slots < size).astype("f")
        sizes = np.zeros((*shape[:-1], size, 0), "f")
        shards.append(Shard(take(whole.batch, rows), rows, weights, whole.keys[rows], sizes))
    return shards


def place(batch: Batch, replicas: Replicas, is_split: bool) -> Placed:
    """Copies each shard to its device."""
    shards = divided(batch, replicas, is_split)
    # The arrays are on the host's first CPU already, and `tf.constant` runs no op.
    copy = tf.constant if replicas.alone and not replicas.on_gpu else tf.identity
    for i, device in enumerate(replicas.devices):
        with tf.device(device):
            shards[i] = tf.nest.map_structure(copy, shards[i])
    if replicas.alone:
        return Placed(shards[0], batch, is_split)
    distributed = replicas.strategy.experimental_distribute_values_from_function(
        lambda context: shards[context.replica_id_in_sync_group % len(shards)]
    )
    return Placed(distributed, batch, is_split)


def summed(fn: Callable[[Shard], Nest], shard: Shard, seeds: Sequence[keras.Variable]) -> Nest:
    """The sum of `fn` over a replica's parts, one at a time, and then over all the replicas.

    Each part starts from the same `seeds`, since it takes its rows of the whole batch's noise.
    """
    if len(shard.rows.shape) == 1:
        return all_reduce(fn(shard))
    first_seeds = [tf.identity(seed.value) for seed in seeds]

    def of_part(i: tf.Tensor | int) -> Nest:
        for seed, value in zip(seeds, first_seeds, strict=True):
            seed.assign(value)
        return fn(tf.nest.map_structure(lambda array: array[i], shard))

    def add(i: tf.Tensor, sums: Nest) -> tuple[tf.Tensor, Nest]:
        return i + 1, tf.nest.map_structure(tf.add, sums, of_part(i))

    count, start = tf.shape(shard.rows)[0], (1, of_part(0))
    return all_reduce(tf.while_loop(lambda i, _: i < count, add, start, parallel_iterations=1)[1])


def all_reduce(values: Nest) -> Nest:
    """Sums over the replicas. TensorFlow packs the values into one tensor, so dtypes go apart."""
    flat = tf.nest.flatten(values)
    for dtype in dict.fromkeys(value.dtype for value in flat):
        same_type = {i: value for i, value in enumerate(flat) if value.dtype == dtype}
        sums = tf.distribute.get_replica_context().all_reduce("SUM", list(same_type.values()))
        for i, value in zip(same_type, sums, strict=True):
            flat[i] = value
    return tf.nest.pack_sequence_as(values, flat)
