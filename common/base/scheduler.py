"""Whether this process is a batch job."""

from collections.abc import Mapping


def batch_scheduler(environ: Mapping[str, str]) -> str:
    """The scheduler whose job this is, if any."""
    if "SLURM_JOB_ID" in environ:
        return "Slurm"
    if "JOB_ID" in environ and any(name.startswith("SGE_") for name in environ):
        return "Grid Engine"
    if "PBS_JOBID" in environ:
        return "PBS"
    return "LSF" if "LSB_JOBID" in environ else ""


def was_restarted(environ: Mapping[str, str]) -> bool:
    """Whether Slurm has requeued this job, or Grid Engine has run it again."""
    count = {"Slurm": "SLURM_RESTART_COUNT", "Grid Engine": "RESTARTED"}
    return environ.get(count.get(batch_scheduler(environ), ""), "0") not in ("", "0")
