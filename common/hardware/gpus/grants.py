"""What the user or the scheduler allows this process to use, according to the environment."""

import itertools
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from common.base.scheduler import batch_scheduler

CVD = "CUDA_VISIBLE_DEVICES"
INHERITED = "RECIPES_CLAIMED_GPUS"  # GPUs that a parent process claimed on our behalf.

HOW_TO_ASK = {
    "Slurm": "--gres=gpu:1",
    "Grid Engine": "-l gpu=1",
    "PBS": "-l select=1:ngpus=1",
    "LSF": '-gpu "num=1"',
}
_GRID_ENGINE_VARIABLES = ("SGE_HGR_gpu", "SGE_HGR_gpu_card", "SGE_HGR_NVIDIA_GPUS", "SGE_GPU")


@dataclass(frozen=True)
class Grant:
    """The GPUs that this process may use. A field that is `None` sets no limit."""

    scheduler: str = ""
    visible: tuple[str, ...] | None = None  # The entries of CUDA_VISIBLE_DEVICES that count.
    assigned: tuple[str, ...] | None = None  # GPUs that the scheduler names some other way.
    count: int | None = None  # The number of GPUs, from a scheduler that does not name them.
    inherited: tuple[str, ...] = ()
    pci_order: bool = False  # CUDA numbers the GPUs as NVML does.
    shared: bool = False  # The scheduler puts several jobs on one GPU on purpose.

    @property
    def is_exclusive(self) -> bool:
        """Whether all the GPUs that we may use were set aside for this job."""
        named = self.visible is not None or self.assigned is not None
        return bool(self.inherited or self.scheduler == "Kubernetes" or (self.scheduler and named))


def parse_visible(value: str) -> tuple[str, ...]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does: up to the first invalid entry."""
    matches = (re.match(r"\s*(?:\+?(\d+)|((?:GPU|MIG)-\S+))", part) for part in value.split(","))
    entries = [m[2] or str(int(m[1])) for m in itertools.takewhile(bool, matches) if m]
    return tuple(entries) if len(set(entries)) == len(entries) else ()


def read_grant(environ: Mapping[str, str]) -> Grant:
    scheduler = batch_scheduler(environ)
    visible = parse_visible(environ[CVD]) if CVD in environ else None
    assigned: tuple[str, ...] | None = None
    count = None
    value = next((environ[name] for name in _GRID_ENGINE_VARIABLES if environ.get(name)), "")
    if re.fullmatch(r"\d+\.\d+", value):  # A plain counter holds a number of GPUs, not an id.
        scheduler, count = "Grid Engine", int(float(value))
    elif value:
        scheduler = "Grid Engine"
        ids = value.replace(",", " ").split()
        assigned = tuple(re.sub(r"(?i)^(gpu|cuda|nvidia)_?(?=\d+$)", "", id_) for id_ in ids)
    elif visible is None and scheduler == "PBS":
        assigned = _torque_gpus(environ.get("PBS_GPUFILE", ""))
    elif visible is None and scheduler in ("Slurm", "LSF"):
        assigned = ()  # The job may see every GPU, but was given none.
    elif not scheduler and "KUBERNETES_SERVICE_HOST" in environ:
        scheduler = "Kubernetes"
    return Grant(
        scheduler,
        visible,
        assigned,
        count,
        inherited=parse_visible(environ.get(INHERITED, "")),
        pci_order=environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID",
        shared=bool({"SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"} & set(environ)),
    )


def _torque_gpus(gpu_file: str) -> tuple[str, ...]:
    """This host's GPUs, from lines such as `node7-gpu1`."""
    lines = Path(gpu_file).read_text().split() if Path(gpu_file).is_file() else []
    here = socket.gethostname().split(".")[0]
    parts = (line.rpartition("-gpu") for line in lines)
    return tuple(index for host, _, index in parts if host.split(".")[0] == here)
