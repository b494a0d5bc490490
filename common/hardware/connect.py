"""From the device flags and the environment to a `Hardware`."""

import dataclasses
import os

from common.base import console
from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings, GpuSettings
from common.hardware import cluster, local, started
from common.hardware.hardware import Hardware
from common.hardware.hosts import Hosts
from common.hardware.membership import read_membership
from common.hardware.remote import client
from common.hardware.strategy import mirrored


def connect(settings: DeviceSettings) -> Hardware:
    training = getattr(settings, "mode", "train") == "train"  # Other modes need no peers.
    membership = read_membership(os.environ) if training else None
    if membership and settings.remote:
        raise UserError("--remote cannot be part of a cluster. Unset TF_CONFIG, or leave it out.")
    if membership and started.has_started():
        raise started.too_late("join other hosts")
    local.configure(settings)
    hardware = _remote(settings) if settings.remote else _local(settings, membership)
    if settings.mixed_precision and "GPU" not in hardware.devices[0]:
        console.warn("--mixed_precision speeds up GPUs. On a CPU it is slower than float32.")
    return dataclasses.replace(hardware, accumulate=settings.accumulate)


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
            tf.config.list_logical_devices()  # Starts the context, which has much to say.
        many = len(devices) > 1
        strategy = mirrored(devices) if many else tf.distribute.get_strategy()
    xla = settings.xla and "GPU" not in devices[0]
    return Hardware(strategy, devices, names, xla, settings.mixed_precision, hosts)


def _remote(settings: DeviceSettings) -> Hardware:
    local.take_gpus(GpuSettings(gpus="0"))  # Or Keras would choose kernels for a local card.
    remote = client.connect(settings)
    xla = settings.xla and "GPU" not in remote.device
    strategy = tf.distribute.get_strategy()
    return Hardware(
        strategy, (remote.device,), (remote.name,), xla, settings.mixed_precision, remote=remote
    )
