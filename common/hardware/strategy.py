"""The replicas that share each batch, and TensorFlow's strategy for them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from common.base import internals
from common.base.backend import keras, tf
from common.hardware.gpus.grants import CVD
from common.hardware.hosts import Hosts


@dataclass(frozen=True)
class Replicas:
    strategy: tf.distribute.Strategy
    devices: tuple[str, ...]  # TensorFlow's names for the replicas that this process drives.
    names: tuple[str, ...]  # One for each replica on any host, for results.json.
    xla: bool = True
    mixed_precision: bool = False
    hosts: Hosts = field(default_factory=Hosts)
    accumulate: int = field(default=1, kw_only=True)  # Parts that a replica computes in turn.
    bfloat16: bool = field(default=False, kw_only=True)  # Whether training multiplies in bfloat16.
    native_bfloat16: bool = field(default=False, kw_only=True)  # Whether every replica supports it.

    @property
    def precision(self) -> str:
        return "float16" if self.mixed_precision else "bfloat16" if self.bfloat16 else "float32"

    @property
    def alone(self) -> bool:
        return len(self.names) == 1

    @property
    def splits_batches(self) -> bool:
        return not self.alone or self.accumulate > 1

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.devices[0]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Create and build the model and the optimizer in here, to put them on the devices."""
        before = keras.config.dtype_policy()
        keras.config.set_dtype_policy("mixed_float16" if self.mixed_precision else "float32")
        try:
            with tf.device(self.devices[0]) if self.alone else self.strategy.scope():
                yield
        finally:
            keras.config.set_dtype_policy(before)


@functools.cache
def mirrored(devices: tuple[str, ...]) -> tf.distribute.Strategy:
    """One strategy for each set of devices, however many runs a process makes."""
    internals.use_new_collective_keys()
    if "GPU" in devices[0] and has_mig_slices():  # On GPUs, the default is NCCL.
        return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    return tf.distribute.MirroredStrategy(devices)


def has_mig_slices() -> bool:
    """NCCL does not work between MIG slices. The claim has put their UUIDs in the environment."""
    return "MIG-" in os.environ.get(CVD, "")
