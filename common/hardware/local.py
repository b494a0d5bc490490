"""This machine's devices: claimed, shown to TensorFlow and configured, in the order it needs."""

import os

from common.base import console, internals, mirrored
from common.base.backend import quiet, tf
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings, GpuSettings
from common.hardware import compiled, started
from common.hardware.gpus import acquire, claims
from common.hardware.gpus.choice import Choice
from common.hardware.gpus.cores import usable_cores
from common.hardware.gpus.installation import as_tensorflow_sees_it, point_xla_at_libdevice

_taken: started.Taken | None = None


def take_gpus(settings: GpuSettings, claimed: Choice | None = None) -> Choice:
    """Claims the GPUs unless they are `claimed` already, and keeps those TensorFlow can use."""
    global _taken
    if internals.has_listed_devices():
        return started.among_those_seen(settings.request, _taken)
    environ = dict(os.environ)
    offered = claimed or acquire.acquire(settings.request, settings.gpu_wait)
    if offered.gpus:
        point_xla_at_libdevice()
    with quiet():  # The first listing fixes what CUDA sees, so the claim must come before it.
        listed = tf.config.list_physical_devices("GPU")
        details = [tf.config.experimental.get_device_details(gpu) for gpu in listed]
    capabilities = [each.get("compute_capability") for each in details]
    choice = as_tensorflow_sees_it(offered, len(listed), capabilities)
    claims.release(gpu.uuid for gpu in offered.gpus if gpu not in choice.gpus)
    tf.config.set_visible_devices(listed[: len(choice.gpus)], "GPU")
    for gpu in listed:
        tf.config.experimental.set_memory_growth(gpu, True)
    _taken = started.Taken(settings.request, choice, environ)
    return choice


def thread_counts(settings: DeviceSettings) -> tuple[int, int]:
    """How many ops run at once, and how many threads work inside one."""
    cores = usable_cores()
    inter = settings.inter_op_parallelism_threads or max(cores, 2)
    return inter, settings.intra_op_parallelism_threads or cores


def configure(settings: DeviceSettings) -> None:
    internals.check()
    if settings.is_job and not mirrored.is_active():
        host = settings.run_on or "HOST"
        raise UserError(
            "run_on and submit move a whole command, so give them on the command line, as "
            f"--run_on={host} or --submit.\n"
            f'To compute on another host from Python, pass remote="ssh://{host}".'
        )
    inter, intra = thread_counts(settings)
    asked_inter = settings.inter_op_parallelism_threads
    asked_intra = settings.intra_op_parallelism_threads
    threading = tf.config.threading
    if not internals.has_started():
        compiled.keep_on_disk(intra)
        threading.set_inter_op_parallelism_threads(inter)
        threading.set_intra_op_parallelism_threads(intra)
    elif asked_inter and asked_inter != threading.get_inter_op_parallelism_threads():
        raise started.too_late(f"set --inter={inter}")
    elif asked_intra and asked_intra != threading.get_intra_op_parallelism_threads():
        raise started.too_late(f"set --intra={intra}")
    tf.config.set_soft_device_placement(settings.soft_placement)
    tf.debugging.set_log_device_placement(settings.log_device_placement)


def take_devices(settings: DeviceSettings, claimed: Choice | None = None) -> dict[str, str]:
    """Says where the work will run. Returns each replica's device, as `GPU:0`, with a label."""
    if settings.cpu_replicas:
        take_gpus(GpuSettings(gpus="0"))
        if not internals.has_started():
            cpu = tf.config.list_physical_devices("CPU")[0]
            parts = [tf.config.LogicalDeviceConfiguration()] * settings.cpu_replicas
            tf.config.set_logical_device_configuration(cpu, parts)
        elif len(tf.config.list_logical_devices("CPU")) < settings.cpu_replicas:
            raise started.too_late(f"make --cpu_replicas={settings.cpu_replicas}")
        logical = console.count(settings.cpu_replicas, "logical CPU device")
        console.say(f"Computing on {logical}: --cpu_replicas asks for it.")
        return {f"CPU:{i}": f"CPU:{i}" for i in range(settings.cpu_replicas)}
    choice = take_gpus(settings, claimed)
    cpu = f"the CPU ({console.count(thread_counts(settings)[1], 'thread')})"
    acquire.announce(choice, settings.request, settings.require_gpus, cpu)
    gpus = {f"GPU:{i}": f"GPU:{i} ({gpu.name})" for i, gpu in enumerate(choice.gpus)}
    return gpus or {"CPU:0": "CPU:0"}
