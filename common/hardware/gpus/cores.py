"""How many cores this job really has, which is often fewer than its host.

`joblib.cpu_count` is not used: it reads only the topmost control group, and so misses the quota
that systemd or JupyterHub sets for one user or job.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


def usable_cores(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for name in ("SLURM_CPUS_PER_TASK", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC"):
        if environ.get(name, "").isdecimal():
            limits.append(int(environ[name]))
    return max(1, min([*limits, *_cgroup_quotas(root)]))


def _cgroup_quotas(root: Path) -> Iterator[int]:
    """The quota of each control group above this process, for cgroup v1 and v2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)
