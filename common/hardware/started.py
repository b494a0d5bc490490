"""Device requests in a process where TensorFlow has started, as it often has in a notebook."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from common.base import console
from common.base.backend import tf
from common.base.errors import UserError
from common.base.settings.devices import Request
from common.hardware.gpus.choice import Choice, choose
from common.hardware.gpus.diagnosis import driver_fault
from common.hardware.gpus.grants import read_grant
from common.hardware.gpus.installation import (
    as_tensorflow_sees_it,
    environ_for,
    installation_problem,
)
from common.hardware.gpus.inventory import Gpu, read_inventory


class Taken(NamedTuple):
    """What this process requested, and which GPUs it got."""

    request: Request
    choice: Choice
    environ: Mapping[str, str]  # The environment before the choice narrowed it.


def too_late(request: str) -> UserError:
    return UserError(
        f"TensorFlow has already started in this process, so it is too late to {request}.\n"
        "Restart the kernel (or Python), and make this call before any other use of TensorFlow."
    )


def among_those_seen(request: Request, taken: Taken | None) -> Choice:
    """Meets a request from the GPUs that TensorFlow has already, or says to restart."""
    if request.gpus == "0":
        return Choice(reason="--gpus=0 asks for it")
    if taken and taken.request == request:
        return taken.choice
    seen = tf.config.get_visible_devices("GPU")
    if not seen:  # A restart helps only if a working GPU is available.
        fresh = choose(
            request, read_inventory(), read_grant(taken.environ if taken else os.environ), {}
        )
        fault = fresh.gpus and (installation_problem() or driver_fault(environ_for(fresh)))
        if fault or not fresh.gpus:
            return as_tensorflow_sees_it(fresh, 0)
        if request.is_explicit:
            raise too_late("use a GPU")
        return Choice(reason="TensorFlow started without a GPU; restart the kernel to use one")
    names = (tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in seen)
    unclaimed = tuple(Gpu(i, "", name or "GPU") for i, name in enumerate(names))
    gpus = taken.choice.gpus if taken else unclaimed
    usual = len(gpus) if taken or request.gpus == "all" else 1
    wanted = int(request.gpus) if request.gpus.isdecimal() else usual
    if request.ids or wanted > len(gpus):
        raise too_late("choose other GPUs")
    if not taken:
        console.warn("TensorFlow had started before this call, so no GPU was chosen or claimed.")
    return Choice(gpus[:wanted], wanted, "this process is already using it")
