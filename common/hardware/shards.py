"""Dividing a batch by rows: over the replicas, and over the parts that each computes in turn."""

import functools
import math
from typing import NamedTuple

import numpy as np

from common.base.backend import Nest, tf
from common.hardware.strategy import Replicas


class Shard(NamedTuple):
    """One replica's rows. When it computes them in parts, each array is [parts, rows, ...]."""

    batch: Nest
    rows: np.ndarray  # Each row's position in the whole batch.
    weights: np.ndarray  # 1 for a real row. 0 for padding, which gives all shards one shape.
    keys: np.ndarray  # Each row's key for random numbers.


class Placed(NamedTuple):
    """A batch that is ready for any step of its run."""

    shards: Nest
    wait: bool = False  # The caller is about to use the weights, so the step must finish first.
    rows: int = 0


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


def split(batch: Nest, replicas: Replicas, seed: int, step: int) -> list[Shard]:
    """This host's shards. Padding repeats real rows, so that any model can take it."""
    size, count = rows_in(batch), len(replicas.names)
    each = math.ceil(size / count)
    in_part = math.ceil(each / replicas.accumulate)
    shape = [math.ceil(each / in_part), in_part] if replicas.accumulate > 1 else [each]
    slots = np.arange(count * math.prod(shape)).reshape(count, *shape)
    keys = np.random.default_rng([seed, step, 1]).integers(2**32, size=size, dtype=np.uint32)
    first = replicas.hosts.index * len(replicas.devices)
    shards = []
    for ours in slots[first : first + len(replicas.devices)]:
        rows = ours % size
        shards.append(Shard(take(batch, rows), rows, (ours < size).astype(np.float32), keys[rows]))
    return shards


def place(batch: Nest, replicas: Replicas, seed: int, step: int) -> Placed:
    """Splits a batch of NumPy arrays by rows, and copies each shard to its device."""
    shards = split(batch, replicas, seed, step)
    for i, device in enumerate(replicas.devices):
        with tf.device(device):
            shards[i] = tf.nest.map_structure(tf.identity, shards[i])
    if replicas.alone:
        return Placed(shards[0], rows=rows_in(batch))
    distributed = replicas.strategy.experimental_distribute_values_from_function(
        lambda context: shards[context.replica_id_in_sync_group % len(shards)]
    )
    return Placed(distributed, rows=rows_in(batch))
