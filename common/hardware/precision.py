"""--precision: which types the devices support natively, and which one a run uses."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from common.base import console
from common.base.backend import tf
from common.hardware.gpus.inventory import has_bfloat16
from common.hardware.strategy import Replicas

R = TypeVar("R", bound=Replicas)


def is_bfloat16_native(devices: Sequence[str]) -> bool:
    """Whether these devices of this machine multiply in bfloat16 natively."""
    gpus = tf.config.get_visible_devices("GPU") if "GPU" in devices[0] else []
    details = map(tf.config.experimental.get_device_details, gpus)
    return has_bfloat16([each.get("compute_capability") for each in details])


def is_native(replicas: Replicas, precision: str) -> bool:
    return {"bfloat16": replicas.native_bfloat16, "float16": replicas.on_gpu}.get(precision, True)


def chosen(replicas: R, asked: str) -> R:
    if asked == "auto":  # A CPU gains from bfloat16 only in XLA's kernels.
        gains = replicas.native_bfloat16 and (replicas.xla or replicas.on_gpu)
        asked = "bfloat16" if gains else "float32"
    elif not is_native(replicas, asked):
        flag = "--mixed_precision" if replicas.mixed_precision else f"--precision={asked}"
        console.warn(f"{flag} is not native to these devices, so it is slower than float32.")
    return _with(replicas, asked)


def resumed(replicas: R, before: str, was_emulated: bool) -> R:
    """A run keeps its precision, unless it was native before and these devices lack it."""
    if was_emulated or is_native(replicas, before):
        return _with(replicas, before)
    console.say(f"This run used {before}, which these devices lack. It continues in float32.")
    return _with(replicas, "float32")


def announce(replicas: Replicas) -> None:
    if replicas.native_bfloat16:
        layers = "Dense layers" if replicas.on_gpu else "Dense and recurrent layers"
        device = "GPU" if replicas.on_gpu else "processor"
        console.say(
            f"common.nn's {layers} multiply in bfloat16, which this {device} does natively. "
            "Weights, sums and scores are float32."
        )


def _with(replicas: R, precision: str) -> R:
    return dataclasses.replace(
        replicas, mixed_precision=precision == "float16", bfloat16=precision == "bfloat16"
    )
