"""One call of Keras's `fit`, and the places where the launcher runs code of its own in it.

The launcher adds no callback. One with `on_train_batch_end` would make Keras wait for the GPU after
every step, and could not run both before and after the script's own callbacks.
"""

from __future__ import annotations  # Keras 2 lacks some of these types.

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from common.base.backend import Nest, keras, tf
from common.launch import internals

Steps = Iterator[tuple[int, int, Nest]]  # An epoch: each call's first and last step, and iterator.


class Trace(NamedTuple):
    graph: tf.Graph
    seconds: float


class Fit:
    def __init__(self, model: keras.Model, arguments: dict[str, Nest], keras_module: Nest):
        self.model, self.arguments, self.keras = model, arguments, keras_module
        self.cleanup = contextlib.ExitStack()  # It is closed when `fit` returns or fails.
        self.callbacks: Nest = None  # Keras's CallbackList, once training begins.
        self.epoch_iterator: Nest = None  # Keras 3's reader of the training data.
        self.traces: list[Trace] = []  # The tf.functions that were traced since the last step.
        self.step = 0
        self.epoch_logs: list[dict[str, Nest]] = []  # Each one's `epoch`, `step` and `logs`.
        self.input_seconds = 0.0
        self.last_batch: Nest = None  # It stays None if the step reads its batches in a graph.

    def after(self, event: str, action: Callable[..., None]) -> None:
        """Calls `action` with an event's arguments, after the script's callbacks have had it."""
        original = getattr(self.callbacks, event)

        def both(*arguments: Nest, **keywords: Nest) -> None:
            original(*arguments, **keywords)
            action(*arguments, **keywords)

        self.replace(event, both)

    def before(self, event: str, action: Callable[..., None]) -> None:
        original = getattr(self.callbacks, event)

        def both(*arguments: Nest, **keywords: Nest) -> None:
            action(*arguments, **keywords)
            original(*arguments, **keywords)

        self.replace(event, both)

    def replace(self, event: str, method: Callable[..., None]) -> None:
        setattr(self.callbacks, event, method)
        self.cleanup.callback(vars(self.callbacks).pop, event, None)  # The script may reuse them.

    def callbacks_of(self, kind: str) -> list[Nest]:
        """The callbacks that are instances of the class `keras.callbacks.KIND`."""
        wanted = getattr(self.keras.callbacks, kind)
        return [each for each in self.callbacks.callbacks if isinstance(each, wanted)]

    def watch_input(self) -> None:
        """From now on, keeps `input_seconds` and `last_batch`, if Python reads the batches."""
        model = self.model
        is_standard = type(model).make_train_function is self.keras.Model.make_train_function
        is_python = is_standard and inspect.isfunction(model.train_function)
        if not (self.epoch_iterator and is_python) or model.steps_per_execution > 1:
            return
        original, timed = internals.EPOCH_STEPS.of(self.epoch_iterator), _TimedIterator(self)

        def steps() -> Steps:
            for first, last, timed.iterator in original():
                yield first, last, timed

        setattr(self.epoch_iterator, internals.EPOCH_STEPS.name, steps)
        self.cleanup.callback(vars(timed).clear)
        self.cleanup.callback(vars(self.epoch_iterator).pop, internals.EPOCH_STEPS.name, None)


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
