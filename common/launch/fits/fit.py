"""One call of Keras's `fit`, and the places where the launcher runs code of its own in it.

The launcher adds no callback. One with `on_train_batch_end` would make Keras wait for the GPU after
every step, and could not run both before and after the script's own callbacks.
"""

from __future__ import annotations  # Keras 2 lacks some of these types.

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from common.base.backend import Nest, keras, tf

# An epoch. For each call of the train function: its first step, its last step and its iterator.
Steps = Iterator[tuple[int, int, Nest]]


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
        self.epoch_logs: list[dict[str, Nest]] = []  # Each has the keys `epoch`, `step` and `logs`.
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
        self.cleanup.callback(self.callbacks.__dict__.pop, event, None)  # They may be used again.

    def callbacks_of(self, kind: str) -> list[Nest]:
        """The callbacks that are instances of the class `keras.callbacks.KIND`."""
        wanted = getattr(self.keras.callbacks, kind)
        return [each for each in self.callbacks.callbacks if isinstance(each, wanted)]
