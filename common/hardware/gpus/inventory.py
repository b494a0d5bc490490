"""The GPUs in this machine, and how busy each is."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PROHIBITED, EXCLUSIVE = 2, 3  # NVML's compute modes.
UNNAMED = "GPU"
TIME_LIMIT = 30  # Seconds for NVML to answer.
AMPERE = 8  # The first compute capability with bfloat16.


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance. A field is `None` if NVML cannot report it."""

    index: int  # As nvidia-smi shows it, which may differ from CUDA's index.
    uuid: str
    name: str = UNNAMED
    memory_total: int | None = None  # Bytes.
    memory_used: int | None = None
    utilization: int | None = None  # Percent.
    processes: int = 0  # Compute processes only. A desktop's display does not count.
    compute_mode: int = 0
    fault: str = ""  # Why nothing can run on it, as in "is lost". Its UUID may then be empty.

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
    gpus: tuple[Gpu, ...] = ()
    driver: str = ""  # Its version. Empty if there is none, or if NVML failed.
    error: str = ""  # Why NVML failed, if there seems to be a driver.
    lost: tuple[Gpu, ...] = ()  # These are not among `gpus`, but still take up their indices.

    @property
    def is_mixed(self) -> bool:
        """Whether the GPUs are of several kinds. One with no name is judged by its memory."""
        names = {gpu.name for gpu in self.gpus}
        sizes = {gpu.memory_total for gpu in self.gpus} - {None}
        return len(names - {UNNAMED}) > 1 or (UNNAMED in names and len(sizes) > 1)


def has_bfloat16(capabilities: Sequence[Sequence[int] | None]) -> bool:
    """Whether GPUs with these compute capabilities support bfloat16. With none, it asks the CPU."""
    if capabilities:
        return all(level and level[0] >= AMPERE for level in capabilities)
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def read_inventory() -> Inventory:
    """A GPU on which NVML crashes or hangs is skipped, and the others are queried again."""
    probe = [sys.executable, "-P", str(Path(__file__).with_name("nvml_probe.py"))]
    fatal: list[Gpu] = []
    failure, hangs = "", 0
    while True:
        command = [*probe, *(str(gpu.index) for gpu in fatal)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=TIME_LIMIT, check=True)
            break
        except subprocess.TimeoutExpired as error:
            printed = error.stdout
            failure = f"it gave no answer in {TIME_LIMIT} s"
            hangs += 1
        except subprocess.CalledProcessError as error:
            last_line = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            printed = error.stdout
            failure = last_line or f"it crashed with status {error.returncode}"
        asked = (printed or b"").strip().rpartition(b"\n")[2]
        if not asked.isdigit() or hangs > 1:
            return Inventory(error=failure)
        fatal.append(Gpu(int(asked), "", fault=f"is lost (NVML: {failure})"))
    found = json.loads(done.stdout.splitlines()[-1])
    gpus = tuple(Gpu(**gpu) for gpu in found.pop("gpus", ()))
    lost = [Gpu(**gpu) for gpu in found.pop("lost", ())]
    if fatal and not gpus:  # Then the fault is more likely NVML's own, and CUDA may work.
        return Inventory(error=failure)
    return Inventory(gpus, lost=(*lost, *fatal), **found)
