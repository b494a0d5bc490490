"""One training step, with the same result on any number of devices.

`gradients.py` computes each replica's sums, and `update.py` applies them. This file joins the two
in one graph, compiles it, and keeps count of the losses and the time.
"""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable

import numpy as np

from common.base import console, internals
from common.base.backend import Nest, keras, tf
from common.hardware import models, shards, split_check, tally
from common.hardware.gpus.diagnosis import diagnose
from common.hardware.gradients import Gradients, Loss, Sums
from common.hardware.recurrent_state import RecurrentState
from common.hardware.shards import Batch, Placed, Shard
from common.hardware.strategy import Replicas
from common.hardware.update import Update

MAX_SHAPES = 16  # On a GPU, each batch shape gets a graph of its own, up to this many.
SMALL_MODEL = 1_000_000  # Weights. Up to this size, the cost of calling XLA is noticeable.
_COMPILER_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.InternalError,
    tf.errors.NotFoundError,
)


class TrainStep:
    """See `Hardware.train_step`. A call returns without waiting for the device."""

    def __init__(
        self,
        hardware: Replicas,
        loss_fn: Callable[..., tf.Tensor | Loss],
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        clip_norm: float | None,
        state: Nest,
        others: "list[TrainStep] | None" = None,  # The steps that the run has so far.
    ):
        models.check(model, optimizer, hardware)
        models.answer_in_float32(model)
        self.hardware, self.model, self.optimizer = hardware, model, optimizer
        self.loss_fn, self.first_state = loss_fn, state
        self._others = [] if others is None else others
        with hardware.scope():
            self._update = Update(hardware, model.trainable_variables, optimizer, clip_norm)
            self._recurrent_state = RecurrentState(state)
        scale = self._update.loss_scale.value if self._update.scales_loss else None
        self.gradients = Gradients(
            hardware, loss_fn, model, self._recurrent_state, scale, len(self._others)
        )
        self.average = self._update.average
        self.variables = {
            "model": model.variables,
            "optimizer": optimizer.variables,
            "step": [*self._update.loss_scale.variables, *self._recurrent_state.variables],
        }
        self.whole_batches = False  # Whether splitting a batch would change the result.
        self._is_checked = not hardware.splits_batches
        self.calls = self.rows = 0
        self.seconds = 0.0  # The time spent in steps.
        self.compiling_seconds = 0.0  # The part of that time spent in calls that traced a graph.
        self.device = ""  # Where the last step really ran.
        self.means: dict[str, float] = {}  # Of the steps that `collect` last covered.
        self.failed = False  # A call was cut short, so the weights may be half updated.
        # The last step's outcome and the sum of the outcomes stay on the device until `wait`.
        self._outcome: tf.Tensor | None = None
        with tf.device(hardware.devices[0]):
            self._tally = tf.Variable(np.zeros(tally.SHAPE), trainable=False, name="tally")
        self._totals = np.zeros(tally.SHAPE)
        # With unknown shapes, a GPU would stop in the middle of a step to send sizes to the host.
        self._static_shapes = hardware.on_gpu
        self._compile(hardware.xla)

    @property
    def _is_split(self) -> bool:
        return self.hardware.splits_batches and not self.whole_batches

    @property
    def _is_alone_here(self) -> bool:
        """Whether the step runs on one device of this machine."""
        return self.hardware.alone

    def place(self, batch: Nest, seed: int, step: int) -> Placed:
        """Splits a batch of NumPy arrays by rows, and copies each part to its device."""
        return shards.place(Batch(batch, seed, step), self.hardware, self._is_split)

    def __call__(self, batch: Placed) -> None:
        if not isinstance(batch, Placed):
            raise TypeError(
                "A step takes a batch exactly as `run.batches` yields it. "
                "To transform the batch, do that inside `loss_fn`."
            )
        started, self.failed = time.perf_counter(), True
        for step in reversed(self._others or [self]):
            step.average.put_in_model(False)
        graphs = self._graph.experimental_get_tracing_count()
        if not self._is_checked and batch.rows > 1:
            self._check(batch.source)
        placed = batch if batch.is_split == self._is_split else self.place(*batch.source)
        self._submit(placed.shards)
        if self._graph.experimental_get_tracing_count() != graphs:
            self.compiling_seconds += time.perf_counter() - started
        self.average.is_valid = True
        if batch.wait:
            self.settle()
        self.calls, self.rows, self.failed = self.calls + 1, self.rows + batch.rows, False
        self.seconds += time.perf_counter() - started

    def _check(self, batch: Batch) -> None:
        """Where splitting a batch would change the result, every batch is computed whole."""
        for step in self._others:
            step.wait()
        reason = split_check.obstacle(self.gradients, self.hardware, batch)
        reason = next(filter(None, self.hardware.hosts.from_all(reason.encode())), b"").decode()
        self._is_checked, self.whole_batches = True, bool(reason)
        if reason:
            lost = [] if self.hardware.alone else ["several devices are no faster than one"]
            lost += ["--accumulate saves no memory"] if self.hardware.accumulate > 1 else []
            console.warn(
                f"splitting a batch could change how {self.model.name} trains, because {reason}. "
                f"Each batch is computed whole to keep the result, so {' and '.join(lost)}."
            )
            self._compile(self._xla)

    def settle(self) -> None:
        """Waits for all the run's steps, and gives their models the weights to score and save."""
        for step in self._others or [self]:
            step.wait()
            step.average.put_in_model(True)

    def collect(self) -> np.ndarray:
        """Waits for the device. Returns the sum and the number of losses since the last call."""
        started = time.perf_counter()
        self.wait()
        self.seconds += time.perf_counter() - started
        totals, self._totals = self._totals, np.zeros(tally.SHAPE)
        self.means = tally.means(totals, self.gradients.scalar_names)
        return tally.loss_totals(totals)

    def wait(self) -> None:
        """Returns once the device has finished all the calls so far."""
        if self._outcome is not None:
            self._note(self._tally.numpy(), self._outcome)
            self._tally.assign(np.zeros(tally.SHAPE))
            self._outcome = None

    def _note(self, totals: np.ndarray, last: tf.Tensor) -> None:
        self._totals += totals
        self._totals[0] = last.numpy()[0]  # The last learning rate, not the mean.
        self.device = last.backing_device

    def _submit(self, batch: Nest) -> None:
        self._outcome = self._run(batch)

    def _run(self, *arguments: Nest) -> tf.Tensor:
        """Calls the graph. If XLA cannot compile it, this says why and calls it uncompiled."""
        if self._static_shapes and self._graph.experimental_get_tracing_count() > MAX_SHAPES:
            console.warn(
                f"the batches have more than {MAX_SHAPES} shapes, so the step now runs uncompiled. "
                "Pad them to a few lengths."
            )
            self._static_shapes = False
            self._compile(xla=False)
        clustered = self._xla and self.hardware.on_gpu
        try:
            with (
                tf.device(self.hardware.devices[0] if self.hardware.alone else None),
                internals.auto_clustering() if clustered else contextlib.nullcontext(),
            ):
                return self._graph_for(arguments)(*arguments)
        except tf.errors.OpError as error:
            if self._xla and _is_from_xla(error):
                reason = diagnose(error) or _xla_reason(error)
                console.warn(f"XLA cannot compile this step, so it runs uncompiled. {reason}")
                self._compile(xla=False)
            else:
                raise
        return self._run(*arguments)

    def _graph_for(self, arguments: Nest) -> Callable[..., tf.Tensor]:
        """`tf.function` would take half a millisecond to match nested arguments to their graph."""
        if not self._is_alone_here:
            return self._graph
        key = repr(tf.nest.map_structure(lambda tensor: (tensor.shape, tensor.dtype), arguments))
        if key not in self._graphs:
            self._graphs[key] = self._graph.get_concrete_function(*arguments)
        return self._graphs[key]

    def _compile(self, xla: bool) -> None:
        """XLA cannot compile the all-reduce, so it compiles the parts before and after it.

        It cannot compile cuDNN's ops either, so on a GPU auto-clustering works around them. A small
        model on one CPU has neither, and its step is compiled in one piece.
        """
        graph = functools.partial(
            tf.function, reduce_retracing=not self._static_shapes, autograph=False
        )
        self._xla, hardware = xla, self.hardware
        self._sums = functools.partial(self.gradients.of, is_split=self._is_split)
        self._factor_and_norm, self._apply = self._update.factor_and_norm, self._update.apply
        self._whole_step = self._step
        is_small = sum(math.prod(weight.shape) for weight in self.model.variables) <= SMALL_MODEL
        if is_small and self._is_alone_here and not (hardware.on_gpu or hardware.splits_batches):
            self._whole_step = graph(self._step, jit_compile=xla)
        else:
            jit = None if hardware.on_gpu else xla
            self._factor_and_norm = graph(self._factor_and_norm, jit_compile=jit)
            if not self.gradients.has_all_reduces:
                self._sums = graph(self._sums, jit_compile=jit)
            if hardware.alone:
                self._apply = graph(self._apply, jit_compile=xla)
        self._graph = graph(self._tallied_step)
        self._graphs: dict[str, Callable[..., tf.Tensor]] = {}

    def _tallied_step(self, batch: Nest) -> tf.Tensor:
        outcome = self._whole_step(batch)
        with tf.xla.experimental.jit_scope(False):  # XLA would not add in place.
            self._tally.assign_add(outcome)
        return outcome

    def _step(self, batch: Nest) -> tf.Tensor:
        """Returns what the step adds to the tally."""
        strategy = self.hardware.strategy

        def on_replica(shard: Shard) -> tuple[tuple[tf.Tensor, tf.Tensor], Sums]:
            sums = self.gradients.summed(self._sums, shard)
            return self._factor_and_norm(sums.gradients, sums.totals[0, 1]), sums

        with self.gradients.tracing():
            (factor, norm), sums = strategy.run(on_replica, (batch,))
        gradients = sums.gradients
        norm, sums = strategy.experimental_local_results((norm, sums))[0]
        outcome = self._apply(gradients, factor, norm, sums.totals)
        self._recurrent_state.assign(sums.state)
        return outcome


def _is_from_xla(error: tf.errors.OpError) -> bool:
    mentions_xla = re.search("XLA|xla_compile|libdevice|ptxas", error.message)
    return isinstance(error, _COMPILER_ERRORS) and bool(mentions_xla)


def _xla_reason(error: tf.errors.OpError) -> str:
    if unsupported := re.search(r"No registered '(\w+)' OpKernel", error.message):
        return f"XLA does not support the op {unsupported[1]}."
    line = re.search(r"^.*(?:XLA|libdevice|ptxas).*", error.message, re.M)
    return f'TensorFlow says "{(line[0] if line else error.message).strip()[:300]}".'
