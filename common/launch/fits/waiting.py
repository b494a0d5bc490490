"""Measures how long a `fit` waits for its batches, whether Python or a graph reads them."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from common.base import internals as core
from common.base.backend import Nest, tf
from common.launch import internals
from common.launch.fits.fit import Fit, Steps
from common.launch.patching import temporarily

# The tf.functions that read batches: Keras 2's, and Keras 3's with steps_per_execution.
READING_FUNCTIONS = ("train_function", "multi_step_on_iterator")


def watch_python(fit: Fit) -> None:
    """From now on, keeps `fit.input_seconds` and `fit.last_batch`, if Python reads the batches."""
    model = fit.model
    is_standard = type(model).make_train_function is fit.keras.Model.make_train_function
    if not (fit.epoch_iterator and is_standard and inspect.isfunction(model.train_function)):
        return
    if model.steps_per_execution > 1 and model.train_function.__module__.startswith("keras."):
        return
    original, timed = internals.EPOCH_STEPS.of(fit.epoch_iterator), _TimedIterator(fit)

    def steps() -> Steps:
        for first, last, timed.iterator in original():
            yield first, last, timed

    setattr(fit.epoch_iterator, internals.EPOCH_STEPS.name, steps)
    fit.cleanup.callback(vars(timed).clear)
    fit.cleanup.callback(fit.epoch_iterator.__dict__.pop, internals.EPOCH_STEPS.name, None)


class _Fetched(NamedTuple):
    """Stands in for a `tf.experimental.Optional` whose value has been read."""

    batch: Nest

    def has_value(self) -> bool:
        return self.batch is not None

    def get_value(self) -> Nest:
        return self.batch


@tf.data.Iterator.register
class _TimedIterator:
    def __init__(self, fit: Fit):
        self._fit = fit
        self.iterator: Nest = None

    @property
    def element_spec(self) -> Nest:
        return self.iterator.element_spec

    def get_next_as_optional(self) -> _Fetched:
        if isinstance(self.iterator, tf.data.Iterator):
            # This takes one op where an Optional takes three, which pays for the measuring.
            return _Fetched(next(self, None))
        # On a strategy's iterator, `next` may drop a last step in which some replica has no batch.
        started = time.perf_counter()
        optional = self.iterator.get_next_as_optional()
        self._fit.input_seconds += time.perf_counter() - started
        if not optional.has_value():
            return _Fetched(None)
        self._fit.last_batch = optional.get_value()
        return _Fetched(self._fit.last_batch)

    def get_next(self) -> Nest:
        started = time.perf_counter()
        self._fit.last_batch = next(self.iterator)
        self._fit.input_seconds += time.perf_counter() - started
        return self._fit.last_batch

    __next__ = get_next

    def __iter__(self) -> _TimedIterator:
        return self


@contextlib.contextmanager
def timing_graph() -> Iterator[None]:
    """A graph that is traced in this block adds the time of its reads to `graph_seconds`."""
    kind = internals.OWNED_ITERATOR.get()
    with contextlib.ExitStack() as stack:
        for name in ("__next__", "get_next", "get_next_as_optional"):
            timed = functools.partialmethod(_timed_read, getattr(kind, name))
            stack.enter_context(temporarily(kind, name, timed))
        yield


@tf.autograph.experimental.do_not_convert
def _timed_read(iterator: tf.data.Iterator, read: Callable[[tf.data.Iterator], Nest]) -> Nest:
    if tf.executing_eagerly():
        return read(iterator)
    with tf.device(core.local_cpu()):
        started = tf.timestamp()
    with tf.control_dependencies([started]):
        batch = read(iterator)
    tensors = filter(tf.is_tensor, tf.nest.flatten(batch, expand_composites=True))
    with tf.device(core.local_cpu()), tf.control_dependencies(list(tensors)):
        tf.raw_ops.AssignAddVariableOp(resource=_total(), value=tf.timestamp() - started)
    return batch


def graph_seconds() -> float:
    if not _total.cache_info().currsize:
        return 0.0
    return float(tf.raw_ops.ReadVariableOp(resource=_total(), dtype=tf.float64))


@functools.cache
def _total() -> tf.Tensor:
    """A `tf.Variable` would be mirrored by a strategy, and saved with the step's variables."""
    with tf.init_scope(), tf.device(core.local_cpu()):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float64, shape=[], shared_name="input_seconds")
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([], tf.float64))
    return handle
