"""Hands each run of a sweep its own cards, as they come free."""

import dataclasses
import os
from collections.abc import Collection

from common.base.settings.devices import GpuSettings, Request
from common.hardware.gpus import claims
from common.hardware.gpus.choice import Choice, Obstacle, choose
from common.hardware.gpus.grants import read_grant
from common.hardware.gpus.inventory import PROHIBITED, read_inventory

_ALL_OURS = Choice(obstacle=Obstacle("busy", "this sweep's runs have every card", ""))


def take(settings: GpuSettings, ours: Collection[str]) -> Choice:
    """Claims cards for one run. `ours` are those that the sweep's other runs have.

    The obstacle is "busy" if waiting would help. With another, and no cards, it is for the CPU.
    """
    asked, grant = settings.request, read_grant(os.environ)
    if asked.gpus == "0":
        return Choice()
    # One card a run, out of all that the scheduler grants or that --gpu_ids names.
    request = Request("1" if asked.gpus == "auto" else asked.gpus, asked.ids, asked.share)
    inventory = read_inventory()
    uuids = {card.uuid for card in inventory.cards}
    # A card that may be shared with other jobs still gets only one run of ours.
    cards = [
        dataclasses.replace(card, compute_mode=PROHIBITED) if card.uuid in ours else card
        for card in inventory.cards
    ]
    inventory = dataclasses.replace(inventory, cards=tuple(cards))
    if request.share or grant.shared or not cards:
        return _within(choose(request, inventory, grant, {}), ours, grant.count)
    with claims.turn():
        choice = _within(
            choose(request, inventory, grant, claims.holders(uuids)), ours, grant.count
        )
        wanted = {card.uuid for card in choice.cards} & uuids - set(grant.inherited)
        return choice if is_busy(choice) or claims.claim(wanted) else _ALL_OURS


def is_busy(choice: Choice) -> bool:
    return choice.obstacle is not None and choice.obstacle.kind == "busy"


def _within(choice: Choice, ours: Collection[str], granted: int | None) -> Choice:
    """Where NVML cannot tell the cards apart, the same one is chosen each time."""
    taken_twice = any(card.uuid in ours for card in choice.cards)
    too_many = granted is not None and len(ours) + len(choice.cards) > granted
    return _ALL_OURS if taken_twice or too_many else choice
