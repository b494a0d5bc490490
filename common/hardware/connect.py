"""From the device flags and the environment to a `Hardware`."""

import dataclasses
import os

from common.base import internals
from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings, GpuSettings
from common.hardware import cluster, local, precision, started
from common.hardware.hardware import Hardware
from common.hardware.hosts import Hosts
from common.hardware.membership import Membership, read_membership, remote_address
from common.hardware.remote import client
from common.hardware.strategy import mirrored


def connect(settings: DeviceSettings, *, for_script: bool = False) -> Hardware:
    """With `for_script`, it ignores TF_CONFIG, and the script may configure TensorFlow further."""
    if tf.distribute.has_strategy():
        raise UserError(
            "A tf.distribute strategy is already active, as after devices.setup on several "
            "devices.\nRestart the kernel (or Python), and choose the devices in one place."
        )
    training = getattr(settings, "mode", "train") == "train"  # Other modes need no peers.
    membership = read_membership(os.environ) if training and not for_script else None
    if membership and settings.remote:
        raise UserError("--remote cannot be part of a cluster. Unset TF_CONFIG, or leave it out.")
    if membership and internals.has_started():
        raise started.too_late("join other hosts")
    worker = settings.remote or (None if for_script else remote_address(os.environ))
    if worker and settings.cpu_replicas:
        raise UserError(f"TF_CONFIG names the worker {worker}. Unset it to use --cpu_replicas.")
    local.configure(settings)
    hardware = _remote(worker, settings, for_script) if worker else _local(settings, membership)
    if not for_script:
        with quiet():
            tf.config.list_logical_devices()  # Starts the context, which logs a lot.
    if hardware.remote:
        native = hardware.remote.offer.bfloat16
    else:
        native = all(hardware.hosts.gather(precision.is_bfloat16_native(hardware.devices)))
    hardware = dataclasses.replace(hardware, accumulate=settings.accumulate, native_bfloat16=native)
    if for_script and settings.asked_precision == "auto":  # A script chooses its own precision.
        return hardware
    return precision.chosen(hardware, settings.asked_precision)


def _local(settings: DeviceSettings, membership: Membership | None) -> Hardware:
    replicas = local.take_devices(settings)
    names, hosts = tuple(replicas.values()), Hosts()
    devices = tuple(f"/job:localhost/replica:0/task:0/device:{name}" for name in replicas)
    if membership:
        hosts = cluster.Cluster(membership, list(replicas), settings)
        strategy = hosts.strategy
        devices = tuple(strategy.extended.worker_devices)
        names = tuple(f"{address} {name}" for address in membership.addresses for name in replicas)
    else:
        with quiet():
            strategy = mirrored(devices) if len(devices) > 1 else tf.distribute.get_strategy()
    return Hardware(strategy, devices, names, settings.xla, settings.mixed_precision, hosts)


def _remote(address: str, settings: DeviceSettings, callbacks: bool) -> Hardware:
    local.take_gpus(GpuSettings(gpus="0"))  # Otherwise Keras picks kernels for a local GPU.
    remote = client.connect(address, settings, callbacks)
    strategy = tf.distribute.get_strategy()
    return Hardware(
        strategy,
        (remote.device,),
        (remote.name,),
        settings.xla,
        settings.mixed_precision,
        remote=remote,
    )
