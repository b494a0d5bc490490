"""From the device flags and the environment to a `Hardware`."""

import dataclasses
import os

from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings, GpuSettings
from common.hardware import cluster, local, precision, started
from common.hardware.hardware import Hardware
from common.hardware.hosts import Hosts
from common.hardware.membership import read_membership
from common.hardware.remote import client
from common.hardware.strategy import mirrored


def connect(settings: DeviceSettings, *, for_script: bool = False) -> Hardware:
    """A script joins other hosts itself, if at all, and may yet configure TensorFlow itself."""
    if tf.distribute.has_strategy():
        raise UserError(
            "A tf.distribute strategy is in force already, as after devices.setup on several "
            "devices.\nRestart the kernel (or Python), and choose the devices in one place."
        )
    training = getattr(settings, "mode", "train") == "train"  # Other modes need no peers.
    membership = read_membership(os.environ) if training and not for_script else None
    if membership and settings.remote:
        raise UserError("--remote cannot be part of a cluster. Unset TF_CONFIG, or leave it out.")
    if membership and started.has_started():
        raise started.too_late("join other hosts")
    local.configure(settings)
    hardware = _remote(settings, for_script) if settings.remote else _local(settings, membership)
    if not for_script:
        with quiet():
            tf.config.list_logical_devices()  # Starts the context, which has much to say.
    if hardware.remote:
        native = hardware.remote.offer.bfloat16
    else:
        native = all(hardware.hosts.gather(precision.is_bfloat16_native(hardware.devices)))
    hardware = dataclasses.replace(hardware, accumulate=settings.accumulate, native_bfloat16=native)
    if for_script and settings.asked_precision == "auto":  # A script's numbers stay its own.
        return hardware
    return precision.chosen(hardware, settings.asked_precision)


def _local(settings: DeviceSettings, membership: cluster.Membership | None) -> Hardware:
    replicas = local.take_devices(settings)
    names, hosts = tuple(replicas.values()), Hosts()
    devices = tuple(f"/job:localhost/replica:0/task:0/device:{name}" for name in replicas)
    if membership:
        hosts = cluster.Cluster(membership, list(replicas), settings.peer_wait)
        strategy = hosts.strategy
        devices = tuple(strategy.extended.worker_devices)
        names = tuple(f"{address} {name}" for address in membership.addresses for name in replicas)
    else:
        with quiet():
            strategy = mirrored(devices) if len(devices) > 1 else tf.distribute.get_strategy()
    return Hardware(strategy, devices, names, settings.xla, settings.mixed_precision, hosts)


def _remote(settings: DeviceSettings, calls_back: bool) -> Hardware:
    local.take_gpus(GpuSettings(gpus="0"))  # Or Keras would choose kernels for a local card.
    remote = client.connect(settings, calls_back)
    strategy = tf.distribute.get_strategy()
    return Hardware(
        strategy,
        (remote.device,),
        (remote.name,),
        settings.xla,
        settings.mixed_precision,
        remote=remote,
    )
