"""What TF_CONFIG or a Slurm step asks for: a cluster of several hosts, or one remote worker."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from common.base.errors import UserError

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Membership:
    addresses: tuple[str, ...]  # HOST:PORT of every host. The first is the chief.
    index: int  # The position of this process in `addresses`.


def remote_address(environ: Mapping[str, str]) -> str | None:
    """The HOST:PORT to compute on, if TF_CONFIG names one worker and no other task."""
    try:
        jobs = json.loads(environ["TF_CONFIG"])["cluster"]
        jobs = {job: addresses for job, addresses in jobs.items() if addresses}
    except (ValueError, LookupError, TypeError, AttributeError):
        return None  # `read_membership` explains what is wrong with it.
    match jobs:
        case {"worker": [str(address)] | {"0": str(address)}} if len(jobs["worker"]) == 1:
            return address.removeprefix("grpc://") if len(jobs) == 1 else None
    return None


def read_membership(environ: Mapping[str, str]) -> Membership | None:
    """The cluster that this process belongs to, or None if it trains alone."""
    if environ.get("TF_CONFIG", "").strip() not in ("", "{}"):
        return None if remote_address(environ) else _from_tf_config(environ["TF_CONFIG"])
    if int(environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return _from_slurm(environ)
    return None


def _malformed(fault: str) -> NoReturn:
    raise UserError(f"TF_CONFIG is malformed: {fault}.\nUnset it, or write it like {_EXAMPLE}")


def _from_tf_config(text: str) -> Membership | None:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        _malformed(f"it is not JSON ({error.msg} at character {error.pos})")
    jobs = config.get("cluster") if isinstance(config, dict) else None
    if not (jobs and isinstance(jobs, dict) and all(isinstance(j, list) for j in jobs.values())):
        _malformed('"cluster" must map each job to a list of addresses')
    if others := sorted(jobs.keys() - {"chief", "master", "worker"}):
        _malformed(f'the recipes train with "chief" and "worker" jobs, not "{others[0]}"')
    order = [job for job in ("chief", "master", "worker") if job in jobs]
    tasks = {(job, i): address for job in order for i, address in enumerate(jobs[job])}
    addresses = tuple(tasks.values())
    for address in addresses or [""]:
        match = re.fullmatch(r"\S+:(\d+)", address) if isinstance(address, str) else None
        if not match or not 0 < int(match[1]) < 65536:
            _malformed(f"{address!r} is not a HOST:PORT")
        if addresses.count(address) > 1:
            _malformed(f"{address!r} is listed twice")
    task = config.get("task")
    if not task:
        _malformed('it has no "task", which says which of the hosts this process is')
    ours = (task.get("type"), task.get("index", 0)) if isinstance(task, dict) else None
    if ours not in list(tasks):
        _malformed(f'"task" is {json.dumps(task)}, which is not in "cluster"')
    return Membership(addresses, [*tasks].index(ours)) if len(addresses) > 1 else None


def _from_slurm(environ: Mapping[str, str]) -> Membership:
    """TensorFlow's SlurmClusterResolver fails without GPUs, so only its parsers are used."""
    from common.base import internals  # It imports TensorFlow, which nothing else here needs.

    nodes = internals.slurm_hosts(environ["SLURM_STEP_NODELIST"])
    counts = internals.slurm_task_counts(environ["SLURM_STEP_TASKS_PER_NODE"])
    # Jobs that share a node get different ports, all below Linux's range for outgoing ones.
    base = 20000 + int(environ["SLURM_JOB_ID"]) % 750 * 16
    addresses = [f"{n}:{base + i}" for n, k in zip(nodes, counts, strict=True) for i in range(k)]
    index = sum(counts[: int(environ["SLURM_NODEID"])]) + int(environ["SLURM_LOCALID"])
    return Membership(tuple(addresses), index)
