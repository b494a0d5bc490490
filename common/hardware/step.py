"""One training step, with the same result on any number of devices."""

import contextlib
import functools
import re
import time
from collections.abc import Callable

import numpy as np

from common.base import console, internals
from common.base.backend import Nest, keras, tf
from common.hardware import compiled, models
from common.hardware.carried import Carried
from common.hardware.gradients import Gradients, Loss, Sums, in_turn, over_replicas
from common.hardware.loss_scale import LossScale
from common.hardware.shards import Placed, Shard, rows_in, split
from common.hardware.strategy import Replicas

MOST_SHAPES = 16  # Of batch, that a GPU gets a graph of its own for.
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
        others: "list[TrainStep] | None" = None,  # The run's steps, which this one is to join.
    ):
        models.check(model, optimizer, hardware)
        models.answer_in_float32(model)
        self.hardware, self.model, self.optimizer = hardware, model, optimizer
        self._clip_norm, self._others = clip_norm, [] if others is None else others
        internals.skip_all_reduce(optimizer)
        with hardware.scope():
            if not optimizer.built:
                optimizer.build(model.trainable_variables)
            self._scale = LossScale()
            self._carried = Carried(state)
        self._statistics = [] if hardware.alone else models.running_statistics(model)
        scale = self._scale.value if hardware.mixed_precision else None
        self.gradients = Gradients(
            loss_fn, model, self._carried, scale, len(self._others), hardware.bfloat16
        )
        self.variables = {
            "model": model.variables,
            "optimizer": optimizer.variables,
            "step": [*self._scale.variables, *self._carried.variables],
        }
        self.calls = self.rows = 0  # So far.
        self.seconds = 0.0  # Spent in steps so far.
        self.compiling_seconds = 0.0  # Those of them in calls that made a new graph.
        self.device = ""  # Where the last step really ran.
        self.learning_rate = 0.0  # Of the last step.
        self.failed = False  # A call was cut short, so the weights may be half updated.
        # The last step's outcome and the sum of all since `wait`, left on the device till then.
        self._outcome: tf.Tensor | None = None
        with tf.device(hardware.devices[0]):
            self._tally = tf.Variable(np.zeros(3), trainable=False, name="tally")
        # With unknown shapes, a GPU stops in mid-step to send sizes to the host.
        self._each_shape = hardware.on_gpu
        self._totals = np.zeros(2)
        self._compile(hardware.xla)

    def place(self, batch: Nest, seed: int, step: int) -> Placed:
        """Splits a batch of NumPy arrays by rows, and copies each part to its device."""
        strategy, devices = self.hardware.strategy, self.hardware.devices
        shards = split(batch, self.hardware, seed, step)
        for i, device in enumerate(devices):
            with tf.device(device):
                shards[i] = tf.nest.map_structure(tf.identity, shards[i])
        if self.hardware.alone:
            return Placed(shards[0], rows=rows_in(batch))
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: shards[context.replica_id_in_sync_group % len(devices)]
        )
        return Placed(spread, rows=rows_in(batch))

    def __call__(self, batch: Placed) -> None:
        if not isinstance(batch, Placed):
            raise TypeError("A step takes what `run.batches` yields. Change it in `loss_fn`.")
        started, self.failed = time.perf_counter(), True
        graphs = self._graph.experimental_get_tracing_count()
        self._submit(batch.shards)
        if self._graph.experimental_get_tracing_count() != graphs:
            self.compiling_seconds += time.perf_counter() - started
        if batch.wait:
            self.wait()
        self.calls, self.rows, self.failed = self.calls + 1, self.rows + batch.rows, False
        self.seconds += time.perf_counter() - started

    def collect(self) -> np.ndarray:
        """Waits for the device. Returns the sum of the losses since last time, and their number."""
        started = time.perf_counter()
        self.wait()
        self.seconds += time.perf_counter() - started
        totals, self._totals = self._totals, np.zeros(2)
        return totals

    def wait(self) -> None:
        """Returns once the device has done all the calls so far."""
        if self._outcome is not None:
            self._note(self._tally.numpy(), self._outcome)
            self._tally.assign(np.zeros(3))
            self._outcome = None

    def _note(self, tally: np.ndarray, last: tf.Tensor) -> None:
        self._totals += tally[:2]
        self.learning_rate, self.device = float(last.numpy()[2]), last.backing_device

    def _submit(self, shards: Nest) -> None:
        self._outcome = self._run(shards)

    def _run(self, *arguments: Nest) -> tf.Tensor:
        if self._each_shape and self._graph.experimental_get_tracing_count() > MOST_SHAPES:
            console.warn(
                f"the batches come in over {MOST_SHAPES} shapes, so the step now runs uncompiled. "
                "Pad them to a few lengths."
            )
            self._each_shape = False
            self._compile(xla=False)
        clustered = self._xla and self.hardware.on_gpu
        try:
            with (
                tf.device(self.hardware.devices[0] if self.hardware.alone else None),
                internals.auto_clustering() if clustered else contextlib.nullcontext(),
            ):
                return self._graph(*arguments)
        except tf.errors.OpError as error:
            if compiled.drop_damaged(error):
                self._compile(self._xla)
                return self._run(*arguments)
            from_xla = re.search("XLA|xla_compile|libdevice|ptxas", error.message)
            if not (self._xla and from_xla and isinstance(error, _COMPILER_ERRORS)):
                raise
        console.warn("XLA cannot compile this step (a string op, say), so it runs uncompiled.")
        self._compile(xla=False)
        return self._run(*arguments)

    def _compile(self, xla: bool) -> None:
        """XLA gets the parts on either side of the all-reduce, which it cannot compile.

        Nor can it compile cuDNN's ops, so on a GPU it finds the stretches between them by itself.
        """
        graph = functools.partial(
            tf.function, reduce_retracing=not self._each_shape, autograph=False
        )
        self._xla, alone = xla, self.hardware.alone
        whole = None if self.hardware.on_gpu else xla
        self._sums = graph(self.gradients.of, jit_compile=whole)
        if models.is_synchronized(self.model) and not alone:  # It has all-reduces of its own.
            self._sums = self.gradients.of
        self._mean = graph(self._factor_and_norm, jit_compile=whole)
        self._apply = graph(self._update, jit_compile=xla) if alone else self._update
        self._graph = graph(self._tallied_step)

    def _tallied_step(self, shards: Nest) -> tf.Tensor:
        outcome = self._step(shards)
        with tf.xla.experimental.jit_scope(False):  # In place: a cluster would write a new buffer.
            self._tally.assign_add(outcome)
        return outcome

    def _step(self, shards: Nest) -> tf.Tensor:
        """Returns its outcome: the sum of the losses, their number and the learning rate."""
        strategy = self.hardware.strategy

        def on_replica(shard: Shard) -> tuple[tuple[tf.Tensor, tf.Tensor], Sums]:
            sums = in_turn(self._sums, shard) if self.hardware.accumulate > 1 else self._sums(shard)
            statistics = [tf.identity(variable.value) for variable in self._statistics]
            sums, statistics = over_replicas((sums, statistics))
            for variable, total in zip(self._statistics, statistics, strict=True):
                variable.assign(total / len(self.hardware.names))
            return self._mean(sums.gradients, sums.totals[1]), sums

        (factor, norm), sums = strategy.run(on_replica, (shards,))
        gradients = sums.gradients
        norm, sums = strategy.experimental_local_results((norm, sums))[0]
        outcome = self._apply(gradients, factor, norm, sums.totals)
        self._carried.assign(sums.state)
        return outcome

    def _factor_and_norm(
        self, sums: list[tf.Tensor], count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """What turns the sums into their clipped mean; and that mean's norm, if it is needed."""
        factor = 1 / tf.maximum(count, 1.0)
        if not (self._clip_norm or self.hardware.mixed_precision):
            return factor, tf.zeros([])
        norm = tf.linalg.global_norm(sums) * factor
        if self._clip_norm:
            factor *= self._clip_norm / tf.maximum(norm, self._clip_norm)
        return factor, norm

    def _update(
        self, sums: list[tf.Tensor], factor: tf.Tensor, norm: tf.Tensor, totals: tf.Tensor
    ) -> tf.Tensor:
        weights, strategy = self.gradients.weights, self.hardware.strategy
        rate = tf.cast(tf.identity(self.optimizer.learning_rate), tf.float32)

        def on_replica(ours: list[tf.Tensor], factor: tf.Tensor) -> None:
            # Here the product joins the optimizer's kernel, and takes none of its own.
            self.optimizer.apply([gradient * factor for gradient in ours], weights)

        def apply() -> None:
            strategy.run(on_replica, (sums, factor))

        if self.hardware.mixed_precision:
            self._scale.apply_if(tf.math.is_finite(norm), apply)
        else:
            apply()
        return tf.cast(tf.concat([totals, [rate]], axis=0), tf.float64)
