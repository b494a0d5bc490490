"""The position of a `fit` in its data, and how a resumed one gets back to it.

Keras's own loop over the steps is run again without reading any data. That repeats its bookkeeping,
and a PyDataset's `on_epoch_end`. Only the interrupted pass over the data is read again, from the
random state that it began with. A long pass over a tf.data pipeline is saved whole instead.
"""

from __future__ import annotations  # Keras 2 lacks some of these types.

import collections.abc
import contextlib
import dataclasses
import itertools
import pickle
import time
from collections.abc import Callable, Iterator

import numpy as np

from common.base import console
from common.base.backend import Nest, keras, tf
from common.launch import internals
from common.launch.fits import randomness
from common.launch.fits.fit import Fit, Steps
from common.launch.patching import temporarily, wrap
from common.training import probes
from common.training.iterators import SavedIterator

LONG_PASS_SECONDS = 120  # A pass that has run for longer is saved whole, if TensorFlow can.
SLOW_SAVE_SECONDS = 20  # If that takes longer, as with a huge shuffle buffer, it is given up.
REREAD_SECONDS = 120  # The limit for reading endless data up to a position.
TOLERANCE = 1e-2  # For data that was computed on other hardware.


@dataclasses.dataclass
class _Epoch:
    calls: int = 0  # Of the train function. The last one may have found no batch.
    ran_out: bool = False
    is_complete: bool = False  # Keras's loop ended by itself.


class _Pass:
    """Stands in for an iterator. Keras creates some that it never reads, which would prefetch."""

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Nest:
        raise NotImplementedError("Position gives the train function a real iterator.")


class Position:
    def __init__(self, fit: Fit):
        self._fit, self._keras_iterator = fit, fit.epoch_iterator
        self._adapter = fit.epoch_iterator.data_adapter
        self._dataset = internals.EPOCH_DATASET.of(fit.epoch_iterator)()
        self._keras_steps = internals.EPOCH_STEPS.of(fit.epoch_iterator)
        self._data = data = fit.arguments["x"]
        self._is_pipeline = isinstance(data, tf.data.Dataset)
        self._is_py_dataset = isinstance(data, keras.utils.PyDataset)
        self._python = randomness.PythonState(data if self._is_py_dataset else None)
        self._pipeline = randomness.PipelineState(data)
        self._validation = randomness.PipelineState(fit.arguments["validation_data"])
        self._epochs: list[_Epoch] = []
        # For each call of a PyDataset's hook, the earlier state of the generators that it used.
        self._hook_states: list[dict[str, Nest]] = []
        self._saved_hook_states: list[dict[str, Nest]] = []
        self._passes = 0
        self._pass: _Pass | None = None
        self._iterator: Nest = None  # Of the current pass, until that ends.
        self._pass_start: dict[str, Nest] = {}
        self._pass_began = 0.0
        # A script's own strategy replaces the pipeline with a distributed dataset.
        self._is_plain_pipeline = self._is_pipeline and isinstance(self._dataset, tf.data.Dataset)
        self._can_save_whole = self._is_plain_pipeline
        self._interrupted: Steps | None = None  # The rest of the epoch that is being resumed.
        self.doubt, self.first_batch = self._examine()

    def install(self) -> None:
        setattr(self._keras_iterator, internals.EPOCH_DATASET.name, self._new_pass)
        setattr(self._keras_iterator, internals.EPOCH_STEPS.name, self._steps)
        self._fit.after("on_train_batch_end", self._note_batch)
        self._fit.cleanup.callback(vars(self).clear)  # This stops the iterator's threads.
        if self._is_py_dataset:
            wrap(self._adapter, "on_epoch_begin", self._call_hook)
            wrap(self._adapter, "on_epoch_end", self._call_hook)

    def _examine(self) -> tuple[str, np.ndarray | None]:
        """Why a resumed run may get other batches, and the first batch's digest if it is fixed."""
        if isinstance(self._data, collections.abc.Iterator):
            return "the state of a generator cannot be saved", None
        if self._is_pipeline and not randomness.is_repeatable(self._data):
            return (
                "the tf.data pipeline has random ops, Python functions or no fixed order (the "
                "stateless_ ops, with seeds from Dataset.random, resume exactly)"
            ), None
        first, draws = self.preview(_first_digest)
        if not np.array_equal(first, self.preview(_first_digest)[0]):
            return "the data has state or random numbers that cannot be saved", None
        if not self._is_py_dataset:
            return "", first
        steps = self._fit.arguments["steps_per_epoch"]
        if self._adapter.enqueuer and (draws or steps):
            return "the PyDataset has workers, and uses random numbers or steps_per_epoch", first
        if draws and steps and steps != self._data.num_batches:
            return "the PyDataset draws random numbers, and is read ahead of steps_per_epoch", first
        return "", first

    def preview(self, read: Callable[[Nest], Nest]) -> tuple[Nest, bool]:
        """Calls `read` with a new iterator, and then puts the random state back.

        Returns its result, and whether reading drew random numbers in Python.
        """
        python, pipeline = self._python.get(), self._pipeline.get()
        with self._without_workers():
            result = read(iter(self._dataset))
        draws = _changed(python, self._python.get())
        self._python.set(python)
        self._pipeline.set(pipeline)
        return result, bool(draws)

    def _without_workers(self) -> contextlib.AbstractContextManager[None]:
        """Keras would serve the batches that the workers had loaded ahead in the next epoch."""
        if self._is_py_dataset:
            return temporarily(self._adapter, "enqueuer", None)
        return contextlib.nullcontext()

    def _call_hook(self, hook: Callable[[], None]) -> None:
        index = len(self._hook_states)
        if index < len(self._saved_hook_states):
            self._python.set(self._saved_hook_states[index])
        before = self._python.get()
        hook()
        self._hook_states.append(_changed(before, self._python.get()))

    def _new_pass(self) -> _Pass:
        self._iterator = None
        return _Pass()

    def _steps(self) -> Steps:
        """Takes the place of Keras's loop over an epoch."""
        steps, self._interrupted = self._interrupted or self._begin_epoch(), None
        epoch = self._epochs[-1]
        for first, last, current in steps:
            if self._is_new(current):
                self._open()
            epoch.calls, epoch.ran_out = epoch.calls + 1, True  # Until the step is done.
            yield first, last, self._real_iterator()
        epoch.is_complete = True

    def _note_batch(self, batch: int, logs: Nest = None) -> None:
        self._epochs[-1].ran_out = False

    def _begin_epoch(self) -> Steps:
        self._epochs.append(_Epoch())
        return self._keras_steps()

    def _is_new(self, current: _Pass) -> bool:
        is_new, self._pass = current is not self._pass, current
        self._passes += is_new
        return is_new

    def _open(self) -> None:
        self._pass_start = {"python": self._python.get(), "pipeline": self._pipeline.get()}
        self._pass_began = time.monotonic()
        dataset = self._dataset
        self._iterator = SavedIterator(dataset) if self._is_plain_pipeline else iter(dataset)

    def _real_iterator(self) -> Nest:
        iterator = self._iterator
        return iterator.iterator if isinstance(iterator, SavedIterator) else iterator

    def save(self, is_finished: bool) -> dict[str, Nest]:
        state = {
            "epochs": list(map(dataclasses.astuple, self._epochs)),
            "hooks": self._hook_states,
            "python": self._python.get(),
            "pipeline": self._pipeline.get(),
            "validation": self._validation.get(),
        }
        if self._iterator is None or self._epochs[-1].ran_out or is_finished:
            return state
        seconds, last = time.monotonic() - self._pass_began, self._fit.last_batch
        return state | {
            "pass": {
                **self._pass_start,
                "number": self._passes,
                "seconds": seconds,
                "whole": self._whole_state() if seconds > LONG_PASS_SECONDS else [],
                "last_batch": None if last is None else _digest(last),
            }
        }

    def _whole_state(self) -> list[bytes]:
        started = time.monotonic()
        states = self._iterator.save() if self._can_save_whole else []
        self._can_save_whole = bool(states) and time.monotonic() - started < SLOW_SAVE_SECONDS
        return states

    def restore(self, state: dict[str, Nest], is_inside_epoch: bool) -> None:
        self._saved_hook_states, saved = state["hooks"], state.get("pass", {})
        is_endless = bool(self._fit.arguments["steps_per_epoch"]) and not self._adapter.num_batches
        reader = _Rereader(is_endless)
        for index, epoch in enumerate(itertools.starmap(_Epoch, state["epochs"]), 1):
            is_interrupted = is_inside_epoch and index == len(state["epochs"])
            with contextlib.ExitStack() as stack:
                if not is_interrupted:
                    stack.enter_context(self._without_workers())
                stack.enter_context(self._keras_iterator.catch_stop_iteration())
                steps = self._begin_epoch()
                self._epochs[-1] = epoch
                for _, _, current in itertools.islice(steps, epoch.calls):
                    if self._is_new(current) and saved and self._passes == saved["number"]:
                        self._reopen(saved, state)
                    if self._iterator is not None and not saved["whole"]:
                        reader.skip(self._real_iterator(), self._fit.model.steps_per_execution)
                if is_interrupted:
                    self._interrupted = steps
                elif epoch.ran_out:
                    raise StopIteration  # Keras learns the length of the data from this.
                elif epoch.is_complete:
                    next(steps, None)
        self._validation.set(state["validation"])
        if not saved:
            self._pipeline.set(state["pipeline"])
        if not (saved and (self._is_py_dataset or self.doubt)):  # Those have been read again.
            self._python.set(state["python"])
        if saved and not self.doubt:
            reader.check(saved["last_batch"])

    def _reopen(self, saved: dict[str, Nest], state: dict[str, Nest]) -> None:
        self._python.set(saved["python"])
        self._pipeline.set(saved["pipeline"])
        self._open()
        self._pass_began -= saved["seconds"]
        if saved["whole"] and isinstance(self._iterator, SavedIterator):
            self._pipeline.set(state["pipeline"])
            self._iterator.restore(saved["whole"])
        else:
            saved["whole"] = []
            if saved["seconds"] > LONG_PASS_SECONDS:
                console.say("Reading the data again, up to the position of the checkpoint.")


def skip_in_keras_2(fit: Fit, last_batch: int, logs: dict[str, Nest]) -> None:
    """Up to `last_batch`, the steps of this epoch only read their data, and tell no callback."""
    skipping = fit.cleanup.enter_context(contextlib.ExitStack())
    batches = iter(range(last_batch + 1))

    def read(iterator: Iterator[Nest]) -> dict[str, Nest]:
        collections.deque(zip(batches, iterator, strict=False), maxlen=0)
        return logs

    def end(batch: int, logs: Nest = None) -> None:
        if batch >= last_batch:
            skipping.close()

    skipping.enter_context(temporarily(fit.model, "train_function", read))
    skipping.enter_context(temporarily(fit.callbacks, "on_train_batch_begin", lambda batch: None))
    skipping.enter_context(temporarily(fit.callbacks, "on_train_batch_end", end))


class _Rereader:
    """Reads and drops the batches that the run has already trained on."""

    def __init__(self, is_endless: bool):
        self._deadline = time.monotonic() + (REREAD_SECONDS if is_endless else np.inf)
        self._last: Nest = None

    def skip(self, batches: Iterator[Nest], count: int) -> None:
        if time.monotonic() < self._deadline:
            for self._last in itertools.islice(batches, count):
                pass

    def check(self, recorded: np.ndarray | None) -> None:
        if self._last is None or recorded is None:
            return
        if not probes.agree(_digest(self._last), recorded, TOLERANCE):
            console.warn(
                "the data gave other batches than before the interruption, so the result will "
                "differ from that of an unbroken run."
            )


def _changed(before: dict[str, Nest], after: dict[str, Nest]) -> dict[str, Nest]:
    """The entries of `before` that differ in `after`."""
    return {n: old for n, old in before.items() if pickle.dumps(old) != pickle.dumps(after.get(n))}


def _first_digest(batches: Iterator[Nest]) -> np.ndarray:
    return _digest(next(batches, None))


def _digest(batch: Nest) -> np.ndarray:
    """A batch has the same digest whether or not a strategy has split it between devices."""
    arrays = []
    for part in tf.nest.flatten(batch):
        shards = part.values if isinstance(part, tf.distribute.DistributedValues) else [part]
        if all(isinstance(shard, tf.Tensor) for shard in shards):
            arrays.append(np.concatenate([np.ravel(shard.numpy()) for shard in shards]))
    return probes.digest(arrays)
