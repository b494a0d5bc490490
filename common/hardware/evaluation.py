"""Running a function over a whole split, a batch at a time, on all of this host's devices."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from common.base.backend import Nest, tf
from common.base.internals import local_cpu
from common.hardware.gradients import Loss
from common.hardware.shards import rows_in, take
from common.hardware.strategy import Replicas


def start(graph: Callable[..., Nest], device: str, arguments: Sequence[Nest]) -> Nest:
    """Copies the arrays to the device first, because a remote device cannot fetch them."""

    def pushed(value: object) -> object:
        return tf.identity(value) if isinstance(value, np.ndarray | np.generic) else value

    with tf.device(device):
        return graph(*tf.nest.map_structure(pushed, arguments))


def fetch(tensors: Nest) -> Nest:
    return tf.nest.map_structure(lambda each: None if each is None else each.numpy(), tensors)


def batches_of(data: Nest, rows: int) -> Iterator[Nest]:
    """`data` is arrays of [rows, ...], or batches of them: a Dataset, an iterator or a list."""
    if isinstance(data, tf.data.Dataset):
        with tf.device(local_cpu()):
            if data.cardinality() == tf.data.INFINITE_CARDINALITY:
                raise ValueError("This dataset never ends. Evaluate one without `.repeat()`.")
            return data.as_numpy_iterator()
    is_list = isinstance(data, list) and all(isinstance(item, tuple | dict) for item in data)
    if is_list or isinstance(data, Iterator):
        return iter(data)
    data = tf.nest.map_structure(np.asarray, data)
    starts = range(0, rows_in(data), rows)
    return (tf.nest.map_structure(lambda a, i=i: a[i : i + rows], data) for i in starts)


def with_keys(batches: Iterator[Nest]) -> Iterator[tuple[np.ndarray, Nest]]:
    """A row's random draws depend on its position in the split, so that a score is repeatable."""
    done = 0
    for batch in batches:
        positions = done + np.arange(rows_in(batch), dtype=np.uint32)
        done += len(positions)
        yield positions * np.uint32(0x9E3779B1), batch  # Spread out, since each draw adds 1.


def over_devices(graph: Callable[..., Nest], replicas: Replicas, *arguments: Nest) -> Nest:
    """The outputs for one batch. Its rows are split over the devices, and then joined again."""
    devices, size = replicas.devices, rows_in(arguments)
    each = math.ceil(size / (len(devices) * replicas.accumulate))
    parts = [np.arange(first, min(first + each, size)) for first in range(0, size, each)]
    outputs: list[Nest] = []
    for turn in range(0, len(parts), len(devices)):
        shares = zip(devices, parts[turn:], strict=False)
        outputs += fetch([start(graph, device, take(arguments, rows)) for device, rows in shares])
    return joined(outputs)


def joined(outputs: Sequence[Nest]) -> Nest:
    def join(*arrays: np.ndarray) -> np.ndarray | None:
        if arrays[0] is None:
            return None
        if not arrays[0].ndim:
            raise ValueError("Return a value for each row, not their mean.")
        return np.concatenate(arrays)

    if not outputs:
        raise ValueError("There are no rows to score.")
    return tf.nest.map_structure(join, *outputs)


def means(
    graph: Callable[..., Nest], replicas: Replicas, batches: Iterator[Nest], state: Nest
) -> dict[str, float]:
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for keys, batch in with_keys(batches):
        if state is not None and rows_in(state) == 1:
            state = take(state, np.zeros(rows_in(batch), int))
        outputs = over_devices(graph, replicas, keys, batch, *([] if state is None else [state]))
        for name, score in (outputs if isinstance(outputs, Mapping) else {"loss": outputs}).items():
            values, mask, after = score if isinstance(score, Loss) else Loss(score)
            weights = np.broadcast_to(1.0 if mask is None else mask, values.shape).astype(float)
            totals[name] += (values * weights).sum(where=weights > 0), weights.sum()
            state = state if state is None or after is None else after
    if not totals:
        raise ValueError("There are no rows to score.")
    return {name: float(total / max(count, 1e-30)) for name, (total, count) in totals.items()}
