"""One training step, with the same result on any number of devices."""

import functools
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from common.base import console, row_keys
from common.base.backend import keras, tf
from common.hardware.loss_scale import LossScale

if TYPE_CHECKING:
    from common.hardware.hardware import Hardware


class Loss(NamedTuple):
    """What a loss function may return in place of a plain tensor."""

    values: tf.Tensor  # [rows, ...]
    mask: tf.Tensor | None = None  # Of the same shape: which values count.
    state: tf.Tensor | None = None  # [rows, ...], for the same rows' next step.


class Shard(NamedTuple):
    """One replica's part of a batch."""

    batch: Any
    rows: Any  # Where each row stands in the whole batch.
    weights: Any  # 0 for a row that is only there to give all shards one shape, else 1.
    keys: Any  # For dropout.


class Placed(NamedTuple):
    """A batch that is ready for its step."""

    shards: Any
    wait: bool = False  # The caller is about to use the weights: finish this step first.


class TrainStep:
    """See `Hardware.train_step`. A call returns without waiting for the device."""

    def __init__(
        self,
        hardware: "Hardware",
        loss_fn: Callable[..., Any],
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        clip_norm: float | None,
        state: np.ndarray | None,
    ):
        if not model.trainable_variables:
            raise ValueError("The model has no weights yet. Call it once in `hardware.scope()`.")
        if optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue:
            raise ValueError("Keras clips before the all-reduce. Use train_step's `clip_norm`.")
        self.hardware, self.model, self.optimizer = hardware, model, optimizer
        self._loss_fn, self._clip_norm = loss_fn, clip_norm
        # Keras 3 has no switch for gradients that have been through the all-reduce already.
        optimizer._all_reduce_sum_gradients = list
        with hardware.scope():
            optimizer.build(model.trainable_variables)
            self._scale = LossScale()
            # Every replica holds all rows' state, so it can resume on any number of devices.
            self._state = None if state is None else tf.Variable(state, name="carried")
        self.variables = {
            "model": model.variables,
            "optimizer": optimizer.variables,
            "step": [*self._scale.variables, *([] if self._state is None else [self._state])],
        }
        self.seconds = 0.0  # Spent in steps so far.
        self.device = ""  # Where the last step really ran.
        self.learning_rate = 0.0  # Of the last step.
        self._pending: list[tf.Tensor] = []
        self._totals = np.zeros(2)
        self._compile(hardware.xla)

    def place(self, batch: Any, seed: int, step: int) -> Placed:
        """Splits a batch of NumPy arrays by rows, and copies each part to its device."""
        strategy, devices = self.hardware.strategy, self.hardware.devices
        shards = self._split(batch, seed, step)
        for i, device in enumerate(devices):
            with tf.device(device):
                shards[i] = tf.nest.map_structure(tf.identity, shards[i])
        if len(self.hardware.names) == 1:
            return Placed(shards[0])
        return Placed(
            strategy.experimental_distribute_values_from_function(
                lambda context: shards[context.replica_id_in_sync_group % len(devices)]
            )
        )

    def __call__(self, batch: Placed) -> None:
        started = time.perf_counter()
        self._submit(batch.shards)
        if batch.wait:
            self._finish()
        self.seconds += time.perf_counter() - started

    def collect(self) -> np.ndarray:
        """Waits for the device. Returns the sum of the losses since last time, and their number."""
        started = time.perf_counter()
        self._finish()
        self.seconds += time.perf_counter() - started
        totals, self._totals = self._totals, np.zeros(2)
        return totals

    def _split(self, batch: Any, seed: int, step: int) -> list[Shard]:
        """This host's shards. Spare rows repeat real ones, since cuDNN refuses an empty row."""
        hardware = self.hardware
        size = len(tf.nest.flatten(batch)[0])
        replicas = len(hardware.names)
        slots = np.arange(math.ceil(size / replicas) * replicas).reshape(replicas, -1)
        keys = np.random.default_rng([seed, step, 1]).integers(2**32, size=size, dtype=np.uint32)
        first = hardware.hosts.index * len(hardware.devices)
        shards = []
        for ours in slots[first : first + len(hardware.devices)]:
            rows = ours % size
            part = tf.nest.map_structure(functools.partial(np.take, indices=rows, axis=0), batch)
            shards.append(Shard(part, rows, (ours < size).astype(np.float32), keys[rows]))
        return shards

    def _submit(self, shards: Any) -> None:
        self._pending.append(self._run(shards))

    def _finish(self) -> None:
        for outcome in self._pending:
            *totals, self.learning_rate = outcome.numpy()
            self._totals += totals
            self.device = outcome.backing_device
        self._pending.clear()

    def _run(self, *arguments: Any) -> tf.Tensor:
        alone = len(self.hardware.names) == 1
        try:
            with tf.device(self.hardware.devices[0] if alone else None):
                return self._graph(*arguments)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            if not self._xla or "XLA" not in error.message:
                raise
        console.warn("XLA cannot compile this step (a string op, say), so it runs uncompiled.")
        self._compile(xla=False)
        return self._run(*arguments)

    def _compile(self, xla: bool) -> None:
        """XLA gets the parts on either side of the all-reduce, which it cannot compile."""
        graph = functools.partial(tf.function, reduce_retracing=True, autograph=False)
        self._xla = xla
        self._gradients = graph(self._local_gradients, jit_compile=xla)
        self._mean = graph(self._clipped_mean, jit_compile=xla)
        alone = len(self.hardware.names) == 1
        self._apply = graph(self._update, jit_compile=xla) if alone else self._update
        self._graph = graph(self._step)

    def _step(self, shards: Any) -> tf.Tensor:
        """Returns the sum of the losses, their number, and the learning rate."""
        strategy = self.hardware.strategy

        def on_replica(shard: Shard) -> Any:
            sums = self._gradients(shard)
            sums = tf.distribute.get_replica_context().all_reduce("SUM", sums)
            return self._mean(sums["gradients"], sums["totals"][1]), sums

        (gradients, norm), sums = strategy.run(on_replica, (shards,))
        norm, sums = strategy.experimental_local_results((norm, sums))[0]
        rate = self._apply(gradients, norm)
        if self._state is not None:
            self._state.assign(sums["state"])
        return tf.concat([sums["totals"], [rate]], axis=0)

    def _local_gradients(self, shard: Shard) -> dict[str, Any]:
        """Sums over this replica's rows. Adding those of all replicas gives the whole batch's."""
        state = [] if self._state is None else [tf.gather(self._state, shard.rows)]
        mixed = self.hardware.mixed_precision
        with tf.GradientTape() as tape, row_keys.keyed_by(shard.keys):
            loss = self._loss_fn(shard.batch, *state)
            loss = loss if isinstance(loss, Loss) else Loss(loss)
            if not loss.values.shape.rank:
                raise ValueError("Return a loss for each row. The step takes the mean itself.")
            values = tf.cast(loss.values, tf.float32)
            mask = tf.ones_like(values) if loss.mask is None else tf.cast(loss.mask, tf.float32)
            mask = _by_row(mask, shard.weights)
            total, count = tf.reduce_sum(values * mask), tf.reduce_sum(mask)
            scale = self._scale.value / tf.maximum(count, 1.0) if mixed else 1.0
            scaled = total * scale
        weights = self.model.trainable_variables
        gradients = [
            tf.zeros(weight.shape) if gradient is None else tf.convert_to_tensor(gradient) / scale
            for weight, gradient in zip(weights, tape.gradient(scaled, weights), strict=True)
        ]
        sums = {"gradients": gradients, "totals": tf.stack([total, count])}
        if self._state is not None:
            ours = _by_row(tf.cast(loss.state, tf.float32), shard.weights)
            sums["state"] = tf.math.unsorted_segment_sum(ours, shard.rows, self._state.shape[0])
        return sums

    def _clipped_mean(self, sums: list[tf.Tensor], count: tf.Tensor) -> Any:
        factor = 1 / tf.maximum(count, 1.0)
        norm = tf.linalg.global_norm(sums) * factor
        if self._clip_norm:
            factor *= self._clip_norm / tf.maximum(norm, self._clip_norm)
        return [gradient * factor for gradient in sums], norm

    def _update(self, gradients: list[Any], norm: tf.Tensor) -> tf.Tensor:
        """Returns the learning rate that it used."""
        weights, strategy = self.model.trainable_variables, self.hardware.strategy
        rate = tf.cast(tf.identity(self.optimizer.learning_rate), tf.float32)

        def apply() -> None:
            strategy.run(lambda ours: self.optimizer.apply(ours, weights), (gradients,))

        if self.hardware.mixed_precision:
            self._scale.apply_if(tf.math.is_finite(norm), apply)
        else:
            apply()
        return rate


def _by_row(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return values * tf.reshape(weights, [-1] + [1] * (values.shape.rank - 1))
