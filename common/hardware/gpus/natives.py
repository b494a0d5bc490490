"""Whether the hardware itself multiplies in bfloat16."""

from collections.abc import Sequence
from pathlib import Path

AMPERE = 8  # The first compute capability that does.


def has_bfloat16(capabilities: Sequence[Sequence[int] | None]) -> bool:
    """The GPUs with these compute capabilities or, with no GPU, the processor."""
    if capabilities:
        return all(level and level[0] >= AMPERE for level in capabilities)
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()
