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
    rows: np.ndarray  # Where each row stands in the whole batch.
    weights: np.ndarray  # 0 for a row that is only there to give all shards one shape, else 1.
    keys: np.ndarray  # For random draws.


class Placed(NamedTuple):
    """A batch that is ready for any step of its run."""

    shards: Nest
    wait: bool = False  # The caller is about to use the weights: finish this step first.
    rows: int = 0


def rows_in(batch: Nest) -> int:
    shapes = [np.shape(array) for array in tf.nest.flatten(batch)]
    sizes = {shape[0] if shape else 0 for shape in shapes}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            "A batch is arrays of [rows, ...], all with the same rows, and these have shapes "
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
    """This host's shards. Spare rows repeat real ones, which any model can take."""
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
