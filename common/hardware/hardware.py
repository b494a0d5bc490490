"""What a recipe knows of its devices: a scope to build in, a training step and a way to run."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.base.backend import keras, tf
from common.hardware.hosts import Hosts
from common.hardware.remote.client import Connection
from common.hardware.remote.step import RemoteTrainStep
from common.hardware.step import TrainStep


@dataclass(frozen=True)
class Hardware:
    strategy: tf.distribute.Strategy
    devices: tuple[str, ...]  # TensorFlow's names for the replicas that this process drives.
    names: tuple[str, ...]  # One for each replica on any host, for results.json.
    xla: bool = True
    mixed_precision: bool = False
    hosts: Hosts = field(default_factory=Hosts)
    remote: Connection | None = None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Create and build the model and the optimizer in here, to put them on the devices."""
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy("mixed_float16" if self.mixed_precision else "float32")
        try:
            with self.strategy.scope() if len(self.names) > 1 else tf.device(self.devices[0]):
                yield
        finally:
            keras.config.set_dtype_policy(before)

    def train_step(
        self,
        loss_fn: Callable[..., Any],
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        *,
        clip_norm: float | None = None,
        state: np.ndarray | None = None,
    ) -> TrainStep:
        """Returns the function that trains on one batch of `Run.batches`.

        `loss_fn(batch)` returns the loss of each row, [rows, ...], or a `Loss`. Training
        minimises the mean over the whole batch, however many devices share it. `clip_norm` limits
        the norm of that mean's gradient. With a first `state`, [batch_size, ...], the call is
        `loss_fn(batch, state)`, and each row gets the state that it returned on the step before.
        """
        kind = RemoteTrainStep if self.remote else TrainStep
        return kind(self, loss_fn, model, optimizer, clip_norm, state)

    def function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Makes `fn` a graph that runs on the first device, from NumPy values to NumPy values.

        Use it to evaluate and to generate, with batches of any size. Pass numbers that vary as
        NumPy scalars: each new Python number would trace the graph again.
        """
        graph = tf.function(fn, reduce_retracing=True, autograph=False)

        def call(*arguments: Any) -> Any:
            with tf.device(self.devices[0]):
                results = graph(*tf.nest.map_structure(_copy_array, arguments))
            return tf.nest.map_structure(lambda tensor: tensor.numpy(), results)

        return call

    def check_connections(self) -> None:
        """After an error in TensorFlow: raises a UserError if a lost machine explains it."""
        self.hosts.check()
        if self.remote:
            self.remote.check()

    def close(self) -> None:
        self.hosts.close()
        if self.remote:
            self.remote.close()


def _copy_array(value: Any) -> Any:
    """Pushes arrays to the current device. A remote one could not come back to fetch them."""
    return tf.identity(value) if isinstance(value, np.ndarray | np.generic) else value
