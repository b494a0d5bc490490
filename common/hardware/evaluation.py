"""Running a function over a whole split, a batch at a time, on all of this host's devices."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from common.base import row_keys
from common.base.backend import Nest, tf
from common.base.internals import local_cpu
from common.hardware import batch_statistics, graphs, split_check
from common.hardware.gradients import Loss
from common.hardware.shards import rows_in, take
from common.hardware.strategy import Replicas

ROWS_BEFORE_COMPILING = 131_072  # Compiling takes about as long as it saves on this many rows.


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


class Scorer:
    """A function of a batch, whose rows are split over the devices if that changes nothing."""

    def __init__(self, fn: Callable[..., Nest], replicas: Replicas):
        def keyed(keys: tf.Tensor, *arguments: Nest) -> Nest:
            with row_keys.keyed_by(keys):
                return _without_scalars(fn(*arguments))

        self._keyed = graphs.with_control_flow(keyed)
        self._graph, self._replicas = graphs.graph_of(keyed), replicas
        self._may_split = None if replicas.splits_batches else False
        self._compiled = tf.function(self._keyed, jit_compile=True, autograph=False)
        self._rows_by_shape: collections.Counter[tuple] = collections.Counter()

    def __call__(self, *arguments: Nest, may_compile: bool = False) -> Nest:
        """Takes the rows' random keys, and then the function's own arguments."""
        size, replicas = rows_in(arguments), self._replicas
        if self._may_split is None and size > 1:
            few = take(arguments, np.arange(min(size, split_check.ROWS) // 2 * 2))
            self._may_split = self._splits_exactly(few)
        parts = len(replicas.devices) * replicas.accumulate if self._may_split else 1
        if may_compile:
            shapes = tuple(map(np.shape, tf.nest.flatten(arguments)))
            self._rows_by_shape[shapes] += size
            if self._rows_by_shape[shapes] > ROWS_BEFORE_COMPILING:
                try:
                    return self._in_parts(self._compiled, arguments, parts)
                except tf.errors.InvalidArgumentError:  # It has an op that XLA does not support.
                    self._compiled = self._graph
        return self._in_parts(self._graph, arguments, parts)

    def _in_parts(self, graph: Callable[..., Nest], arguments: Nest, count: int) -> Nest:
        devices, size = self._replicas.devices, rows_in(arguments)
        each = math.ceil(size / count)
        parts = [np.arange(first, min(first + each, size)) for first in range(0, size, each)]
        outputs: list[Nest] = []
        for turn in range(0, len(parts), len(devices)):
            shares = zip(devices, parts[turn:], strict=False)
            outputs += fetch([start(graph, on, take(arguments, rows)) for on, rows in shares])
        return joined(outputs)

    def _splits_exactly(self, few: Nest) -> bool:
        trial = tf.function(self._keyed, autograph=False)  # It leaves our graph's shapes alone.
        try:
            graph = start(trial.get_concrete_function, self._replicas.devices[0], few)
            if graphs.has_op(graph, graphs.RANDOM_OPS + graphs.ASSIGNING_OPS):
                return False
            if batch_statistics.find(lambda rows: self._keyed(*rows), few):
                return False
            with split_check.in_float32():
                split, whole = (tf.nest.flatten(self._in_parts(trial, few, n)) for n in (2, 1))
        except split_check.SHAPE_ERRORS:
            return False
        pairs = [pair for pair in zip(split, whole, strict=True) if pair[1] is not None]
        return all(split_check.agree(*pair, split_check.tolerance_of(graph)) for pair in pairs)


class Scorers:
    """Keeps recent scorers, so that a second evaluation does not trace its function again."""

    def __init__(self, limit: int = 32):
        self._scorers: dict[object, Scorer] = {}
        self._limit = limit

    def of(self, fn: Callable[..., Nest], replicas: Replicas) -> Scorer:
        key: object = fn
        if isinstance(fn, functools.partial):  # Callers usually make a new one for each call.
            key = (fn.func, *map(id, fn.args), *((k, id(v)) for k, v in fn.keywords.items()))
        if key not in self._scorers:
            if len(self._scorers) == self._limit:
                del self._scorers[next(iter(self._scorers))]
            self._scorers[key] = Scorer(fn, replicas)  # It keeps the ids in the key alive.
        return self._scorers[key]


def _without_scalars(outputs: Nest) -> Nest:
    """They are for training, and need not have a value for each row."""
    if isinstance(outputs, Mapping):
        return {name: _without_scalars(value) for name, value in outputs.items()}
    return outputs._replace(scalars=None) if isinstance(outputs, Loss) else outputs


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


def means(scorer: Scorer, batches: Iterator[Nest], state: Nest) -> dict[str, float]:
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for keys, batch in with_keys(batches):
        if state is not None and rows_in(state) == 1:
            state = take(state, np.zeros(rows_in(batch), int))
        outputs = scorer(keys, batch, *([] if state is None else [state]))
        for name, score in (outputs if isinstance(outputs, Mapping) else {"loss": outputs}).items():
            values, mask, after, _ = score if isinstance(score, Loss) else Loss(score)
            weights = np.broadcast_to(1.0 if mask is None else mask, values.shape).astype(float)
            totals[name] += (values * weights).sum(where=weights > 0), weights.sum()
            state = state if state is None or after is None else after
    if not totals:
        raise ValueError("There are no rows to score.")
    return {name: float(total / max(count, 1e-30)) for name, (total, count) in totals.items()}
