"""Turns the device flags into a RunConfig for `tf.estimator`. Needs TensorFlow 2.15 or earlier."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware import local
from common.hardware.hosts import Hosts
from common.hardware.membership import read_membership, remote_address


@dataclass(frozen=True)
class EstimatorHardware:
    session_config: tf.compat.v1.ConfigProto
    devices: tuple[str, ...]
    names: tuple[str, ...]
    hosts: Hosts = field(default_factory=Hosts)

    def run_config(
        self, model_dir: Path, seed: int, checkpoint_secs: float
    ) -> "tf.estimator.RunConfig":
        strategy = None
        if len(self.devices) > 1:
            # The default all-reduce fails on sparse gradients whose sizes differ between replicas.
            with quiet():
                reduction = tf.distribute.ReductionToOneDevice()
                strategy = tf.distribute.MirroredStrategy(self.devices, reduction)
        return tf.estimator.RunConfig(
            model_dir=str(model_dir),
            tf_random_seed=seed,
            session_config=self.session_config,
            train_distribute=strategy,
            save_checkpoints_secs=max(checkpoint_secs, 0.001),
            keep_checkpoint_max=3,
        )

    def saver_on_cpu(self) -> "tf.estimator.SessionRunHook":
        """A hook for `train`. Estimator defers building its saver; this builds it on the CPU."""

        class SaverOnCpu(tf.estimator.SessionRunHook):
            def begin(self) -> None:
                with tf.device("/device:CPU:0"):
                    for saver in tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS):
                        saver.build()

        return SaverOnCpu()

    def check_connections(self) -> None:
        """An Estimator has no connections."""

    def close(self) -> None:
        """There is nothing to close."""


def connect(settings: DeviceSettings) -> EstimatorHardware:
    if not hasattr(tf, "estimator"):
        raise UserError(
            f"tf.estimator was removed in TensorFlow 2.16, and this is {tf.__version__}.\n"
            "Run `make train-census-estimator`, which sets up 2.15, or `python -m recipes.census`."
        )
    is_float32 = settings.asked_precision in ("auto", "float32")
    has_other_hosts = settings.remote or remote_address(os.environ) or read_membership(os.environ)
    if has_other_hosts or not is_float32:
        raise UserError(
            "The Estimator runs on one machine, in float32. "
            "For --remote, several hosts, --precision or --mixed_precision, use recipes.census."
        )
    if settings.accumulate > 1:
        raise UserError(
            "The Estimator cannot accumulate gradients. For --accumulate, use recipes.census."
        )
    local.configure(settings)
    replicas = local.take_devices(settings)
    inter, intra = local.thread_counts(settings)
    gpus = sum(name.startswith("GPU") for name in replicas)
    session_config = tf.compat.v1.ConfigProto(
        device_count={"GPU": gpus, "CPU": settings.cpu_replicas or 1},
        allow_soft_placement=settings.soft_placement,
        log_device_placement=settings.log_device_placement,
        inter_op_parallelism_threads=inter,
        intra_op_parallelism_threads=intra,
        gpu_options={"allow_growth": True},
    )
    devices = tuple(f"/device:{name}" for name in replicas)
    return EstimatorHardware(session_config, devices, tuple(replicas.values()))
