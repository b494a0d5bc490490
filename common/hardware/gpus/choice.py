"""Which GPUs to take: a pure function of the request, the inventory, the grant and the claims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.base.console import count
from common.base.settings.devices import Request
from common.hardware.gpus.grants import CVD, HOW_TO_ASK, Grant
from common.hardware.gpus.inventory import EXCLUSIVE, PROHIBITED, Gpu, Inventory


@dataclass(frozen=True)
class Obstacle:
    """Why there are fewer working GPUs than were requested."""

    kind: str  # A stable word for scripts, such as "no_driver" or "busy".
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


@dataclass(frozen=True)
class Choice:
    gpus: tuple[Gpu, ...] = ()
    wanted: int = 0
    reason: str = ""  # Why these GPUs were chosen.
    obstacle: Obstacle | None = None
    lost: tuple[Gpu, ...] = ()  # GPUs that were allowed, but do not work.
    cautions: tuple[str, ...] = ()  # What will be slow or fail on the chosen GPUs.


NO_DRIVER = Obstacle(
    "no_driver",
    "no NVIDIA driver is loaded",
    "If this machine has a GPU, install its driver; in Docker, pass --gpus=all.",
)


DRIVER_MISMATCH = Obstacle(
    "driver_mismatch",
    "the NVIDIA driver's libraries do not match its loaded kernel module, as after an upgrade",
    "Reboot, so that the new kernel module is loaded.",
)


def choose(
    request: Request, inventory: Inventory, grant: Grant, claimed: Mapping[str, str]
) -> Choice:
    """`claimed` maps the UUID of each GPU that another process has claimed to its holder."""
    if request.gpus == "0":
        return Choice(reason="--gpus=0 asks for it")
    allowed = _allowed(inventory, grant)
    wanted = _wanted(request, grant, allowed)
    if not allowed or grant.count == 0:
        return Choice(wanted=wanted, obstacle=_nothing_allowed(inventory, grant))

    if request.ids:
        if unknown := next((id_ for id_ in request.ids if not _named([id_], allowed)), None):
            names = ", ".join(f"{c.index} ({c.uuid[:12]})" for c in allowed if not c.fault)
            cause = f"--gpu_ids names {unknown}, which is not a single GPU that this job may use"
            return Choice(wanted=wanted, obstacle=Obstacle("bad_id", cause, f"It may use {names}."))
        allowed = _named(request.ids, allowed)
    else:
        allowed.sort(key=lambda gpu: (round(gpu.load, 1), -(gpu.memory_total or 0), gpu.index))

    lost = tuple(gpu for gpu in allowed if gpu.fault)
    allowed = [gpu for gpu in allowed if not gpu.fault]
    refusals = {gpu: _refusal(gpu, request, grant, claimed) for gpu in allowed}
    most = len(allowed) if grant.count is None else min(grant.count, len(allowed))
    gpus = tuple(gpu for gpu in allowed if not refusals[gpu])[: min(wanted, most)]
    obstacle = None
    if len(gpus) < min(wanted, most):
        cause = "; ".join(f"GPU {gpu.index} {why}" for gpu, why in refusals.items() if why)
        fix = "Wait with --gpu_wait=SECONDS, or pass --share_gpus to use a busy GPU."
        obstacle = Obstacle("busy", cause, fix)
    elif len(gpus) < wanted and lost:
        fix = "Check nvidia-smi. A lost GPU needs a reset or a reboot."
        obstacle = Obstacle("lost", faults_of(lost), fix)
    elif len(gpus) < wanted:
        cause = f"this process may use only {count(most, 'GPU')}"
        obstacle = Obstacle(
            "too_few", cause, f"Pass --gpus={most}, or ask for more GPUs for this job."
        )
    reason = _reason(request, grant, len(allowed), bool(lost))
    cautions = (str(DRIVER_MISMATCH),) if "version mismatch" in inventory.error else ()
    return Choice(gpus, wanted, reason, obstacle, lost, cautions)


def faults_of(gpus: Sequence[Gpu]) -> str:
    return "; ".join(f"GPU {gpu.index} {gpu.fault}" for gpu in gpus)


def _named(ids: Sequence[str], gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that `ids` name, in order. As in CUDA, an id that names none ends the list."""
    found: list[Gpu] = []
    for id_ in ids:
        matches = [gpu for gpu in gpus if id_ == str(gpu.index) or gpu.uuid.startswith(id_)]
        if not matches and not id_.isdecimal():  # It may name a lost GPU, whose UUID is unknown.
            matches = [gpu for gpu in gpus if not gpu.uuid and gpu not in found][:1]
        if not matches or (len(matches) > 1 and not id_.isdecimal()):
            break
        found += [gpu for gpu in matches if gpu not in found]
    return found


def _allowed(inventory: Inventory, grant: Grant) -> list[Gpu]:
    """The GPUs of the grant. Lost ones are included, so that they do not shift the other ids."""
    gpus = every = sorted([*inventory.gpus, *inventory.lost], key=lambda gpu: gpu.index)
    if inventory.error:  # CUDA may work where NVML does not: pass the ids on as they are.
        limits = [ids for ids in (grant.visible, grant.assigned) if ids is not None]
        return _unidentified(limits[0] if limits else ["0"]) if all(limits) else []
    if grant.assigned is not None:
        renumbered = len(grant.assigned) == len(gpus)  # A device cgroup shows only ours.
        gpus = gpus if renumbered else _named(grant.assigned, gpus)
    if grant.visible is None:
        return gpus
    by_index = any(entry.isdecimal() for entry in grant.visible)
    visible = _named(grant.visible, every)
    # CUDA numbers the fastest GPU first and NVML numbers by PCI bus, so with GPUs of several kinds
    # an index is ambiguous. That matters unless all of them are visible.
    ambiguous = by_index and inventory.is_mixed and not grant.pci_order
    if gpus and ambiguous and len(visible) < len(every):
        return _unidentified(grant.visible[: len(visible)])
    return [gpu for gpu in visible if gpu in gpus]


def _unidentified(ids: Sequence[str]) -> list[Gpu]:
    """GPUs known only by their entry in CUDA_VISIBLE_DEVICES, which stands in for a UUID."""
    return [Gpu(int(id_) if id_.isdecimal() else i, id_) for i, id_ in enumerate(ids)]


def _wanted(request: Request, grant: Grant, allowed: Sequence[Gpu]) -> int:
    if request.gpus.isdecimal():
        return int(request.gpus)
    if request.ids:
        return len(request.ids)
    if grant.count:
        return grant.count
    if request.gpus == "all":
        return max(sum(not gpu.fault for gpu in allowed), 1)
    return max(len(allowed), 1) if grant.is_exclusive else 1


def _refusal(gpu: Gpu, request: Request, grant: Grant, claimed: Mapping[str, str]) -> str:
    """Why this GPU cannot be taken now, if it cannot."""
    if gpu.compute_mode == PROHIBITED:
        return "is set to prohibit computing"
    if gpu.compute_mode == EXCLUSIVE and gpu.processes:
        return "is in exclusive mode, and already has a process"
    if request.share or grant.shared or gpu.uuid in grant.inherited:
        return ""
    if gpu.uuid in claimed:
        return f"is claimed by {claimed[gpu.uuid]}"
    if gpu.is_busy and not (request.ids or grant.is_exclusive):
        return f"is busy ({gpu.memory_share:.0%} of its memory, {gpu.utilization or 0}% load)"
    return ""


def _nothing_allowed(inventory: Inventory, grant: Grant) -> Obstacle:
    if not inventory.driver and not inventory.error:
        return NO_DRIVER
    if grant.scheduler in HOW_TO_ASK and not grant.visible and not grant.assigned:
        cause = f"this {grant.scheduler} job was granted no GPU"
        return Obstacle("not_granted", cause, f"Submit it with {HOW_TO_ASK[grant.scheduler]}.")
    if grant.visible is not None and (inventory.gpus or inventory.lost or inventory.error):
        cause = f"{CVD} hides every GPU"
        return Obstacle(
            "hidden", cause, "Unset it, or set it to a comma-separated list with no duplicates."
        )
    cause = f"the driver shows no GPU that this {'job' if grant.scheduler else 'user'} may use"
    return Obstacle("no_cards", cause, "See what nvidia-smi says.")


def _reason(request: Request, grant: Grant, allowed: int, some_lost: bool) -> str:
    if request.ids:
        return "named by --gpu_ids"
    if grant.is_exclusive:
        return f"granted by {grant.scheduler or 'the launcher'}"
    if allowed > 1:
        return f"the least busy of {allowed}"
    return "the only one that works" if some_lost else "the only one visible"
