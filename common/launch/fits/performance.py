"""Measures where the time of a `fit` goes. It reads a clock, and never waits for the GPU."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common.base import console
from common.base.backend import Nest, tf
from common.hardware.gpus.inventory import read_inventory
from common.launch.claim import ignoring_children, label
from common.launch.fits import waiting
from common.launch.fits.fit import Fit
from common.launch.fits.report import GpuUse, Timings
from common.launch.script_devices import ScriptDevices

PROFILED_STEPS = 10
SAMPLE_SECONDS = 15  # Between readings of the GPUs' utilization. Each one starts a process.


class Meter:
    def __init__(self, fit: Fit, devices: ScriptDevices):
        self._fit, model = fit, fit.model
        self.timings = Timings(model.name, id(model), is_eager=bool(model.run_eagerly))
        parts = tf.nest.flatten(fit.arguments["x"])
        self.timings.reads_arrays = all(isinstance(each, np.ndarray | tf.Tensor) for each in parts)
        self._uses_xla = bool(model.jit_compile)
        self._shapes: set[tuple[object, ...]] = set()
        self._traced: set[str] = set()  # The functions that were traced outside the steps.
        self._started, self._last_batch, self._is_first = 0.0, -1, True
        # What `waiting.graph_seconds` returned when the epoch's timed steps began.
        self._graph_seconds: float | None = None
        self._gpus = _GpuSampler(devices)
        fit.cleanup.callback(self._end_steps)
        fit.cleanup.callback(lambda: self.timings.gpus.update(self._gpus.close()))
        fit.after("on_epoch_begin", self._begin_epoch)
        fit.after("on_train_batch_end", self._end_step)
        fit.before("on_test_begin", self._end_steps)
        fit.before("on_epoch_end", self._end_steps)
        fit.after("on_epoch_end", self._count_other_traces)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.timings.compile_seconds += time.perf_counter() - started

    def restart(self, last_batch: int) -> None:
        """The next step starts now, and follows that batch of the epoch."""
        self._fit.traces.clear()
        self._fit.input_seconds = 0
        self._started, self._last_batch = time.perf_counter(), last_batch

    def _begin_epoch(self, epoch: int, logs: Nest = None) -> None:
        self._graph_seconds = waiting.graph_seconds()
        self.restart(-1)

    def _end_steps(self, *event: Nest) -> None:
        if self._graph_seconds is not None:
            self.timings.input_seconds += waiting.graph_seconds() - self._graph_seconds
        self._graph_seconds = None

    def _end_step(self, batch: int, logs: Nest = None) -> None:
        fit, timings = self._fit, self.timings
        seconds, waited = time.perf_counter() - self._started, fit.input_seconds
        steps = batch - self._last_batch
        fit.step += steps
        timings.steps += steps
        has_compiled = (self._uses_xla and self._has_new_shape()) or bool(fit.traces)
        if has_compiled:
            timings.compile_seconds += seconds - waited
        if self._is_first:
            self._is_first = False
            timings.first_compile_seconds = timings.compile_seconds
            before, self._graph_seconds = self._graph_seconds, waiting.graph_seconds()
            timings.knows_input = fit.last_batch is not None or before != self._graph_seconds
            timings.has_grouped_steps = steps > 1
            self._gpus.start()
        else:
            timings.retraces += has_compiled
            timings.timed_steps += steps
            timings.seconds += seconds
            timings.input_seconds += waited
        self.restart(batch)

    def _has_new_shape(self) -> bool:
        """XLA compiles again for each shape, even if TensorFlow does not trace again."""
        parts, before = tf.nest.flatten(self._fit.last_batch), len(self._shapes)
        self._shapes.add(tuple(tuple(part.shape) for part in parts if isinstance(part, tf.Tensor)))
        return 0 < before < len(self._shapes)

    def _count_other_traces(self, epoch: int, logs: Nest = None) -> None:
        """Counts the traces in validation, and in the callbacks at the end of an epoch."""
        for graph, seconds in self._fit.traces:
            self.timings.compile_seconds += seconds
            if graph.name in self._traced:
                self.timings.retraces += 1
            else:
                self.timings.first_compile_seconds += seconds
        self._traced.update(trace.graph.name for trace in self._fit.traces)


class _GpuSampler:
    """NVML is read in another process, as everywhere, because a broken driver can crash it."""

    def __init__(self, devices: ScriptDevices):
        names = {title: name for name, title in devices.labels().items() if "GPU" in name}
        gpus = [] if devices.remote else devices.claim.choice.gpus
        self._gpus = {names[label(gpu)]: gpu for gpu in gpus if label(gpu) in names}
        self._samples: dict[str, list[int]] = {gpu.uuid: [] for gpu in self._gpus.values()}
        self._is_closed = threading.Event()

    def start(self) -> None:
        if self._gpus:
            threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self) -> None:
        pause = 1.0  # NVML reports the mean over up to a second, which must not include compiling.
        while not self._is_closed.wait(pause):
            with ignoring_children():
                inventory = read_inventory()
            for gpu in inventory.gpus:
                if gpu.uuid in self._samples and gpu.utilization is not None:
                    self._samples[gpu.uuid].append(gpu.utilization)
            pause = min(2 * pause, SAMPLE_SECONDS)

    def close(self) -> dict[str, GpuUse]:
        self._is_closed.set()
        return {
            label(gpu): GpuUse(
                tf.config.experimental.get_memory_info(name)["peak"],
                gpu.memory_total,
                list(self._samples[gpu.uuid]),
            )
            for name, gpu in self._gpus.items()
        }


def profile(fit: Fit, folder: Path) -> None:
    """Traces a few steps for TensorBoard, after the first ones, which compile."""
    total = (fit.callbacks.params.get("steps") or 2) * fit.arguments["epochs"]
    first, calls = fit.step + min(PROFILED_STEPS, max((total - fit.step) // 2, 1)), 0
    tracing = fit.cleanup.enter_context(contextlib.ExitStack())

    def before_step(batch: int, logs: Nest = None) -> None:
        nonlocal calls
        calls += fit.step >= first or total == 1
        if calls == 1:
            tracing.callback(console.say, f"To see the trace: tensorboard --logdir={folder}")
            tracing.enter_context(tf.profiler.experimental.Profile(str(folder)))
        elif calls == PROFILED_STEPS + 1:
            tracing.close()

    fit.before("on_train_batch_begin", before_step)
