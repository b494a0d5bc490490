"""Claims the requested GPUs, and makes them the only ones that CUDA shows to this process."""

import os
import time

from common.base import console
from common.base.errors import UserError
from common.hardware.gpus import checks, claims
from common.hardware.gpus.choice import Choice, Request, choose, faults_of
from common.hardware.gpus.grants import CVD, Grant, read_grant
from common.hardware.gpus.inventory import Inventory, read_inventory

DOCTOR_WAIT = checks.TIME_LIMIT + 10
# The driver compiles the kernels for a GPU that is newer than the framework, which is very slow.
# Its default cache is too small to keep them all for the next run.
KERNEL_CACHE = ("CUDA_CACHE_MAXSIZE", str(4 << 30))


def acquire(request: Request, wait: float = 0) -> Choice:
    """Waits up to `wait` seconds for the whole request, then takes what is available."""
    grant = read_grant(os.environ)
    started = time.monotonic()
    deadline, announced = started + wait, False
    while True:
        inventory = Inventory() if request.gpus == "0" else read_inventory()
        if request.share or grant.shared or not inventory.gpus:
            choice = choose(request, inventory, grant, {})
            break
        with claims.turn():
            choice = choose(request, inventory, grant, claims.holders(_uuids(inventory)))
            busy = choice.obstacle and choice.obstacle.kind == "busy"
            for_doctor = busy and claims.being_checked(_uuids(inventory))
            if for_doctor:  # Wait a little longer, until the doctor's load has gone too.
                deadline = max(deadline, min(time.monotonic() + 3, started + DOCTOR_WAIT))
            if not (busy and time.monotonic() < deadline) and _claim(choice, inventory, grant):
                break
        if choice.obstacle and not announced:
            usual = f"Waiting up to {wait:g} s: {choice.obstacle.cause}."
            console.say("Waiting for the doctor to finish its checks." if for_doctor else usual)
            announced = True
        time.sleep(min(1.0, max(0.05, deadline - time.monotonic())))
    os.environ[CVD] = ",".join(gpu.uuid for gpu in choice.gpus)
    if choice.gpus:
        os.environ.setdefault(*KERNEL_CACHE)
    return choice


def _uuids(inventory: Inventory) -> set[str]:
    return {gpu.uuid for gpu in inventory.gpus}


def _claim(choice: Choice, inventory: Inventory, grant: Grant) -> bool:
    ours = {gpu.uuid for gpu in choice.gpus} & _uuids(inventory)
    return claims.claim(ours - set(grant.inherited))


def announce(choice: Choice, request: Request, required: bool, cpu: str = "the CPU") -> None:
    """Says where the work will run and why, and warns or fails if that is less than was asked."""
    obstacle = choice.obstacle
    shortfall = f"wanted {console.count(choice.wanted, 'GPU')} but got {len(choice.gpus)}"
    if obstacle and required:
        raise UserError(f"--require_gpus: {shortfall}, because {obstacle}")
    if choice.gpus:
        where = " + ".join(f"GPU {gpu.index} ({gpu.name})" for gpu in choice.gpus)
        console.say(f"Computing on {where}: {choice.reason}.")
    elif obstacle and obstacle.kind == "no_driver" and not request.is_explicit:
        console.say(f"Computing on {cpu}: {obstacle.cause}.")  # Usual on a laptop, so no warning.
        return
    else:
        console.say(f"Computing on {cpu}: {choice.reason if not obstacle else 'no GPU to use'}.")
    if obstacle:
        console.warn(f"{shortfall}, because {obstacle}")
    if choice.lost and not (obstacle and obstacle.kind == "lost"):
        console.warn(f"{faults_of(choice.lost)}.")
    for caution in choice.cautions:
        console.warn(caution)
