"""Hands each run of a sweep its own GPUs, as they become free."""

import dataclasses
import os
from collections.abc import Collection

from common.base.settings.devices import GpuSettings, Request
from common.hardware.gpus import claims
from common.hardware.gpus.choice import Choice, Obstacle, choose
from common.hardware.gpus.grants import read_grant
from common.hardware.gpus.inventory import PROHIBITED, read_inventory

_ALL_OURS = Choice(obstacle=Obstacle("busy", "this sweep's runs have every GPU", ""))


def take(settings: GpuSettings, ours: Collection[str]) -> Choice:
    """Claims GPUs for one run. `ours` holds the UUIDs of those that the sweep's other runs have.

    If the result `is_busy`, waiting will help. Otherwise, a result with no GPUs means the CPU.
    """
    asked, grant = settings.request, read_grant(os.environ)
    if asked.gpus == "0":
        return Choice()
    # Each run gets one GPU, out of all that the scheduler grants or that --gpu_ids names.
    request = Request("1" if asked.gpus == "auto" else asked.gpus, asked.ids, asked.share)
    inventory = read_inventory()
    uuids = {gpu.uuid for gpu in inventory.gpus}
    # A GPU that may be shared with other jobs still gets only one run of ours.
    gpus = [
        dataclasses.replace(gpu, compute_mode=PROHIBITED) if gpu.uuid in ours else gpu
        for gpu in inventory.gpus
    ]
    inventory = dataclasses.replace(inventory, gpus=tuple(gpus))
    if request.share or grant.shared or not gpus:
        return _within(choose(request, inventory, grant, {}), ours, grant.count)
    with claims.turn():
        choice = _within(
            choose(request, inventory, grant, claims.holders(uuids)), ours, grant.count
        )
        wanted = ({gpu.uuid for gpu in choice.gpus} & uuids) - set(grant.inherited)
        return choice if is_busy(choice) or claims.claim(wanted) else _ALL_OURS


def is_busy(choice: Choice) -> bool:
    return choice.obstacle is not None and choice.obstacle.kind == "busy"


def _within(choice: Choice, ours: Collection[str], granted: int | None) -> Choice:
    """Returns a busy choice if this one would reuse a GPU of ours, or exceed the grant.

    That can happen if NVML cannot tell the GPUs apart, because the same one is chosen each time.
    """
    taken_twice = any(gpu.uuid in ours for gpu in choice.gpus)
    too_many = granted is not None and len(ours) + len(choice.gpus) > granted
    return _ALL_OURS if taken_twice or too_many else choice
