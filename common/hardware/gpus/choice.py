"""Which cards to take: a pure function of the request, the inventory, the grant and the claims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.base.console import count
from common.base.settings.devices import Request
from common.hardware.gpus.grants import CVD, HOW_TO_ASK, Grant
from common.hardware.gpus.inventory import EXCLUSIVE, PROHIBITED, Card, Inventory


@dataclass(frozen=True)
class Obstacle:
    """Why there are fewer GPUs than were wanted."""

    kind: str  # A stable word for scripts, such as "no_driver" or "busy".
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


@dataclass(frozen=True)
class Choice:
    cards: tuple[Card, ...] = ()
    wanted: int = 0
    reason: str = ""  # Why these.
    obstacle: Obstacle | None = None
    lost: tuple[Card, ...] = ()  # Cards that it could have had, were they working.
    cautions: tuple[str, ...] = ()  # What will be slow, or fail, on these.


NO_DRIVER = Obstacle(
    "no_driver",
    "no NVIDIA driver is loaded",
    "If this machine has a card, install its driver; in Docker, pass --gpus=all.",
)


def choose(
    request: Request, inventory: Inventory, grant: Grant, claimed: Mapping[str, str]
) -> Choice:
    """`claimed` maps the UUID of each card that another process has claimed to its holder."""
    if request.gpus == "0":
        return Choice(reason="--gpus=0 asks for it")
    allowed = _allowed(inventory, grant)
    wanted = _wanted(request, grant, allowed)
    if not allowed or grant.count == 0:
        return Choice(wanted=wanted, obstacle=_nothing_allowed(inventory, grant))

    if request.ids:
        if stranger := next((id_ for id_ in request.ids if not _named([id_], allowed)), None):
            names = ", ".join(f"{c.index} ({c.uuid[:12]})" for c in allowed if not c.fault)
            cause = f"--gpu_ids names {stranger}, which is not one card that this process may use"
            return Choice(wanted=wanted, obstacle=Obstacle("bad_id", cause, f"It may use {names}."))
        allowed = _named(request.ids, allowed)
    else:
        allowed.sort(key=lambda card: (round(card.load, 1), -(card.memory_total or 0), card.index))

    lost = tuple(card for card in allowed if card.fault)
    allowed = [card for card in allowed if not card.fault]
    refusals = {card: _refusal(card, request, grant, claimed) for card in allowed}
    most = len(allowed) if grant.count is None else min(grant.count, len(allowed))
    cards = tuple(card for card in allowed if not refusals[card])[: min(wanted, most)]
    obstacle = None
    if len(cards) < min(wanted, most):
        cause = "; ".join(f"GPU {card.index} {why}" for card, why in refusals.items() if why)
        fix = "Wait with --gpu_wait=SECONDS, or use a card all the same with --share_gpus."
        obstacle = Obstacle("busy", cause, fix)
    elif len(cards) < wanted and lost:
        fix = "See what nvidia-smi says; a lost card needs a reset or a reboot."
        obstacle = Obstacle("lost", faults_of(lost), fix)
    elif len(cards) < wanted:
        cause = f"this process may use only {count(most, 'GPU')}"
        obstacle = Obstacle("too_few", cause, f"Pass --gpus={most}, or get a larger grant.")
    reason = _reason(request, grant, len(allowed), bool(lost))
    return Choice(cards, wanted, reason, obstacle, lost)


def faults_of(cards: Sequence[Card]) -> str:
    return "; ".join(f"GPU {card.index} {card.fault}" for card in cards)


def _named(ids: Sequence[str], cards: Sequence[Card]) -> list[Card]:
    """The cards that `ids` name, in order. As in CUDA, an id that names none ends the list."""
    found: list[Card] = []
    for id_ in ids:
        matches = [card for card in cards if id_ == str(card.index) or card.uuid.startswith(id_)]
        if not matches and not id_.isdecimal():  # It may be the UUID that a lost card withholds.
            matches = [card for card in cards if not card.uuid and card not in found][:1]
        if not matches or (len(matches) > 1 and not id_.isdecimal()):
            break
        found += [card for card in matches if card not in found]
    return found


def _allowed(inventory: Inventory, grant: Grant) -> list[Card]:
    """Lost cards are among them, so that their ids neither end a list nor shift the others."""
    cards = every = sorted([*inventory.cards, *inventory.lost], key=lambda card: card.index)
    if inventory.error:  # CUDA may work where NVML does not: pass the ids on as they are.
        limits = [ids for ids in (grant.visible, grant.assigned) if ids is not None]
        return _unidentified(limits[0] if limits else ["0"]) if all(limits) else []
    if grant.assigned is not None:
        renumbered = len(grant.assigned) == len(cards)  # A device cgroup shows only ours.
        cards = cards if renumbered else _named(grant.assigned, cards)
    if grant.visible is None:
        return cards
    by_index = any(entry.isdecimal() for entry in grant.visible)
    visible = _named(grant.visible, every)
    # CUDA counts the fastest card first and NVML goes by bus, so among unlike cards no index is
    # sure. That matters unless all are visible.
    unsure = by_index and inventory.is_mixed and not grant.pci_order
    if cards and unsure and len(visible) < len(every):
        return _unidentified(grant.visible[: len(visible)])
    return [card for card in visible if card in cards]


def _unidentified(ids: Sequence[str]) -> list[Card]:
    """Cards known only by their entry in CUDA_VISIBLE_DEVICES, which stands in for a UUID."""
    return [Card(int(id_) if id_.isdecimal() else i, id_) for i, id_ in enumerate(ids)]


def _wanted(request: Request, grant: Grant, allowed: Sequence[Card]) -> int:
    if request.gpus.isdecimal():
        return int(request.gpus)
    if request.ids:
        return len(request.ids)
    if grant.count:
        return grant.count
    if request.gpus == "all":
        return max(sum(not card.fault for card in allowed), 1)
    return max(len(allowed), 1) if grant.is_exclusive else 1


def _refusal(card: Card, request: Request, grant: Grant, claimed: Mapping[str, str]) -> str:
    """Why this card cannot be taken now, if it cannot."""
    if card.compute_mode == PROHIBITED:
        return "is set to prohibit computing"
    if card.compute_mode == EXCLUSIVE and card.processes:
        return "admits one process, and has one"
    if request.share or grant.shared or card.uuid in grant.inherited:
        return ""
    if card.uuid in claimed:
        return f"is claimed by {claimed[card.uuid]}"
    if card.is_busy and not (request.ids or grant.is_exclusive):
        return f"is busy ({card.memory_share:.0%} of its memory, {card.utilization or 0}% load)"
    return ""


def _nothing_allowed(inventory: Inventory, grant: Grant) -> Obstacle:
    if not inventory.driver and not inventory.error:
        return NO_DRIVER
    if grant.scheduler in HOW_TO_ASK and not grant.visible and not grant.assigned:
        cause = f"this {grant.scheduler} job was granted no GPU"
        return Obstacle("not_granted", cause, f"Submit it with {HOW_TO_ASK[grant.scheduler]}.")
    if grant.visible is not None and (inventory.cards or inventory.lost or inventory.error):
        cause = f"{CVD} hides every card"
        return Obstacle("hidden", cause, "Unset it, or list cards in it, each once, with commas.")
    cause = f"the driver shows no card that {grant.scheduler or 'this user'} allows"
    return Obstacle("no_cards", cause, "See what nvidia-smi says.")


def _reason(request: Request, grant: Grant, allowed: int, some_lost: bool) -> str:
    if request.ids:
        return "named by --gpu_ids"
    if grant.is_exclusive:
        return f"granted by {grant.scheduler or 'the launcher'}"
    if allowed > 1:
        return f"the least busy of {allowed}"
    return "the only one that works" if some_lost else "the only one visible"
