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
