"""The cards in this machine, and how busy each is."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PROHIBITED, EXCLUSIVE = 2, 3  # NVML's compute modes.


@dataclass(frozen=True)
class Card:
    """A GPU or a MIG instance. `None` stands for what NVML cannot tell."""

    index: int  # As nvidia-smi shows it, which is not always as CUDA counts.
    uuid: str
    name: str = "GPU"
    memory_total: int | None = None  # Bytes.
    memory_used: int | None = None
    utilization: int | None = None  # Percent.
    processes: int = 0  # Those that compute. A desktop's display does not count.
    compute_mode: int = 0

    @property
    def memory_share(self) -> float:
        return (self.memory_used or 0) / self.memory_total if self.memory_total else 0.0

    @property
    def load(self) -> float:
        """From 0, idle, to 1."""
        return max(self.memory_share, (self.utilization or 0) / 100)

    @property
    def is_busy(self) -> bool:
        return self.load > (0.1 if self.processes else 0.5)


@dataclass(frozen=True)
class Inventory:
    cards: tuple[Card, ...] = ()
    driver: str = ""  # Its version. Empty if there is none, or if NVML failed.
    error: str = ""  # Why NVML failed, if there seems to be a driver.


def read_inventory() -> Inventory:
    probe = [sys.executable, "-P", str(Path(__file__).with_name("nvml_probe.py"))]
    try:
        done = subprocess.run(probe, capture_output=True, timeout=30, check=True)
    except subprocess.TimeoutExpired:
        return Inventory(error="it gave no answer in 30 s")
    except subprocess.CalledProcessError as error:
        last_line = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Inventory(error=last_line or f"it crashed with status {error.returncode}")
    found = json.loads(done.stdout.splitlines()[-1])
    return Inventory(tuple(Card(**card) for card in found.pop("cards", ())), **found)
