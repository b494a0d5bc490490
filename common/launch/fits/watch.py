"""Wraps `fit`, so that each call is measured, reported and, with --resume, saved."""

from __future__ import annotations  # Keras 2 lacks some of these types.

import atexit
import contextlib
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from common.base import console
from common.base.backend import Nest, keras, tf
from common.launch import imports, internals, seeds
from common.launch.fits import performance, report, results, waiting
from common.launch.fits.fit import Fit, Trace
from common.launch.patching import preceded_by, temporarily, wrap
from common.launch.script_devices import ScriptDevices
from common.launch.script_run import ScriptRun
from common.training import signals

if TYPE_CHECKING:
    from common.launch.fits.resume import Resumable


class Fits:
    def __init__(self, run: ScriptRun, devices: ScriptDevices):
        self._run, self._devices = run, devices
        self._fit: Fit | None = None  # The one that is running.
        self._resumable: Resumable | None = None
        self._timings: list[report.Timings] = []
        self._requests = signals.Requests(run.settings.max_minutes)
        self._is_tracing = False
        self._process = os.getpid()
        self._warn_once = functools.cache(console.warn)

    def install(self) -> None:
        internals.require(internals.FOR_WATCHING_FIT, "measure or save a fit")
        internals.TRACE.wrap(self._trace)
        atexit.register(self._report)
        if self._run.settings.resume:
            seeds.seed_tensorflow(is_preparing=lambda: not self._run.fits)
            wrap(tf.GradientTape, "gradient", preceded_by(self._note_own_loop))
            wrap(tf.compat.v1.train.Optimizer, "apply_gradients", preceded_by(self._note_own_loop))

    def adapt_keras(self, module: ModuleType, is_keras_3: bool) -> None:
        wrap(module.Model, "fit", functools.partial(self._call, module))
        wrap(module.callbacks.CallbackList, "on_train_begin", self._begin)
        if is_keras_3:
            internals.require(internals.FOR_WATCHING_KERAS_3, "measure or save a fit")
            internals.NEW_FIT_ITERATOR.wrap(self._note_iterator)

    def _call(
        self,
        module: ModuleType,
        original: Callable,
        model: keras.Model,
        /,
        *arguments: Nest,
        **keywords: Nest,
    ) -> Nest:
        is_main = threading.current_thread() is threading.main_thread()
        if self._fit or not is_main or os.getpid() != self._process:
            return original(model, *arguments, **keywords)
        try:
            given = inspect.signature(original).bind(model, *arguments, **keywords)
        except TypeError:  # Keras gives the error that `advice` knows.
            return original(model, *arguments, **keywords)
        given.apply_defaults()
        self._run.begin_fit()
        fit = self._fit = Fit(model, given.arguments, module)
        with fit.cleanup:
            fit.cleanup.callback(setattr, self, "_fit", None)
            if self._run.settings.resume:
                with imports.our_package():
                    from common.launch.fits.resume import Resumable
                self._resumable = Resumable(fit, self._run, self._requests, self._warn_once)
            return original(*given.args, **given.kwargs)

    def _note_iterator(
        self, original: Callable, iterator: object, /, *arguments: Nest, **keywords: Nest
    ) -> None:
        original(iterator, *arguments, **keywords)
        if self._fit and not self._fit.epoch_iterator and not self._fit.callbacks:
            self._fit.epoch_iterator = iterator

    def _begin(self, original: Callable, callbacks: Nest, logs: Nest = None) -> None:
        fit = self._fit
        if not fit or fit.callbacks:
            return original(callbacks, logs)
        fit.callbacks = callbacks
        results.collect(fit)
        meter = performance.Meter(fit, self._devices)
        if self._resumable:
            self._resumable.begin(lambda: original(callbacks, logs), meter)
        else:
            original(callbacks, logs)
        if self._run.settings.profile and not self._timings:
            performance.profile(fit, self._run.events)
        self._timings.append(meter.timings)
        waiting.watch_python(fit)
        fit.after("on_train_end", lambda logs=None: self._run.write_results(results.of(fit)))

    def _trace(self, original: Callable, name: str, *arguments: Nest, **keywords: Nest) -> tf.Graph:
        fit = self._fit
        if not fit or self._is_tracing:
            return original(name, *arguments, **keywords)
        is_reading = name in waiting.READING_FUNCTIONS and not self._devices.remote
        timing = waiting.timing_graph() if is_reading else contextlib.nullcontext()
        started = time.perf_counter()
        with temporarily(self, "_is_tracing", True), timing:
            graph = original(name, *arguments, **keywords)
        if not graph.name.startswith("Dataset_"):  # Each new pipeline traces its functions.
            fit.traces.append(Trace(graph, time.perf_counter() - started))
        return graph

    def _note_own_loop(self) -> None:
        if not self._fit:
            self._warn_once(
                "the script computes gradients outside Keras's fit, and --resume cannot save such "
                "a loop. Unless it saves itself, as an Estimator does, it will start over after an "
                "interruption. Move the step into a model's train_step, or write a recipe."
            )

    def _report(self) -> None:
        if os.getpid() == self._process and (text := report.describe(self._timings)):
            console.say(text)
