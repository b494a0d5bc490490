"""The doctor: which GPUs there are, which would be chosen, and whether TensorFlow works on them."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

from common.base import console
from common.hardware.gpus import checks, claims, diagnosis
from common.hardware.gpus.checks import CHECKS, Outcome
from common.hardware.gpus.choice import Choice, Obstacle, Request, choose
from common.hardware.gpus.cores import usable_cores
from common.hardware.gpus.grants import CVD, read_grant
from common.hardware.gpus.installation import as_tensorflow_sees_it, environ_for
from common.hardware.gpus.inventory import Gpu, read_inventory


class Check(TypedDict):
    gpu: int
    name: str  # A key of `CHECKS`.
    result: str  # A key of `_RESULTS`.
    obstacle: dict[str, str] | None


class Findings(TypedDict):
    driver: str | None
    nvml_error: str | None
    cards: list[dict]  # The fields of a `Gpu`, and "claimed_by".
    lost: list[dict]
    grant: dict  # The fields of a `Grant`.
    cores: int
    offered: list[str]
    chosen: list[str]
    reason: str
    checks: list[Check]
    obstacle: dict[str, str] | None
    cautions: list[str]


_RESULTS = {
    "ok": "ok",
    "failed": "FAILED",
    "wrong_value": "ran, but gave a wrong value",
    "claimed": "not run, because another job has claimed this GPU",
    "not_run": "not run, because the time limit was reached",
}


def examine(request: Request, time_limit: float = checks.TIME_LIMIT) -> Findings:
    """Returns the findings in a form that suits JSON. It holds claims only while it runs."""
    inventory, grant = read_inventory(), read_grant(os.environ)
    uuids = {gpu.uuid for gpu in inventory.gpus}
    with contextlib.ExitStack() as stack:
        with claims.turn() if uuids else contextlib.nullcontext():
            claimed = claims.holders(uuids)
            offered = choose(request, inventory, grant, claimed)
            others = claimed.keys() - set(grant.inherited)
            # A GPU that is known only by its index could be any of the claimed ones.
            free = [
                gpu
                for gpu in offered.gpus
                if (gpu.uuid not in others if gpu.uuid in uuids else not others)
            ]
            stack.enter_context(claims.for_checks({g.uuid for g in free} & uuids - claimed.keys()))
        choice, outcomes = _try_tensorflow(offered, free, time_limit)
    results = list(_results(choice, free, outcomes))
    faults = (result["obstacle"] for result in results if result["obstacle"])
    return {
        "driver": inventory.driver or None,
        "nvml_error": inventory.error or None,
        "cards": [
            {**dataclasses.asdict(gpu), "claimed_by": claimed.get(gpu.uuid)}
            for gpu in inventory.gpus
        ],
        "lost": [
            {"index": gpu.index, "uuid": gpu.uuid or None, "fault": gpu.fault}
            for gpu in inventory.lost
        ],
        "grant": dataclasses.asdict(grant),
        "cores": usable_cores(),
        "offered": [gpu.uuid for gpu in offered.gpus],
        "chosen": [gpu.uuid for gpu in choice.gpus],
        "reason": choice.reason,
        "checks": results,
        "obstacle": next(faults, _as_dict(choice.obstacle)),
        "cautions": list(choice.cautions),
    }


def _try_tensorflow(
    offered: Choice, free: Sequence[Gpu], time_limit: float
) -> tuple[Choice, dict[str, Outcome]]:
    """Returns the part of the choice that TensorFlow lists, and the checks of the `free` GPUs."""
    if not offered.gpus:
        return as_tensorflow_sees_it(offered, 0), {}
    environ = environ_for(offered)
    if fault := diagnosis.driver_fault(environ, time_limit):
        return as_tensorflow_sees_it(offered, 0, cause=fault), {}
    steps = [f"{name}:{offered.gpus.index(gpu)}" for gpu in free for name in CHECKS]
    outcomes = checks.run(["listing", *steps], environ, time_limit)
    listing = outcomes["listing"]
    listed = listing.value if isinstance(listing.value, list) else []
    cause = diagnosis.explain(listing) if len(listed) < len(offered.gpus) else None
    return as_tensorflow_sees_it(offered, len(listed), listed, cause), outcomes


def _results(
    choice: Choice, free: Sequence[Gpu], outcomes: Mapping[str, Outcome]
) -> Iterator[Check]:
    for position, gpu in enumerate(choice.gpus):
        for name in CHECKS:
            outcome, fault = outcomes.get(f"{name}:{position}"), None
            if outcome is None:
                result = "not_run" if gpu in free else "claimed"
            elif outcome.error:
                result, fault = "failed", diagnosis.explain(outcome)
            else:
                result = "ok" if outcome.value else "wrong_value"
            yield {"gpu": gpu.index, "name": name, "result": result, "obstacle": _as_dict(fault)}


def _as_dict(obstacle: Obstacle | None) -> dict[str, str] | None:
    return dataclasses.asdict(obstacle) if obstacle else None


def render(findings: Findings) -> str:
    driver = findings["driver"] or "none"
    if findings["nvml_error"]:
        driver = f"NVML failed ({findings['nvml_error']}), so GPUs cannot be compared or claimed"
    lines = [f"Driver  {driver}", f"Grant   {_grant(findings['grant'])}"]
    lines.append(f"Cores   {findings['cores']}")
    if findings["cards"]:
        rows = [("GPU", "Name", "UUID", "Memory, MiB", "Load", "Claimed by")]
        rows += [_row(gpu) for gpu in findings["cards"]]
        lines += ["", console.aligned(rows), ""]
    lines += [f"Fault   GPU {gpu['index']} {gpu['fault']}" for gpu in findings["lost"]]
    chosen = ", ".join(findings["chosen"])
    lines.append(f"Choice  {chosen}: {findings['reason']}" if chosen else "Choice  the CPU")
    obstacles = [findings["obstacle"]]
    for check in findings["checks"]:
        name, result = CHECKS[check["name"]], _RESULTS[check["result"]]
        lines.append(f"Check   {name} on GPU {check['gpu']}: {result}")
        obstacles.append(check["obstacle"])
    for cause, fix in {each["cause"]: each["fix"] for each in obstacles if each}.items():
        lines += [f"Cause   {cause}", f"Fix     {fix}"]
    lines += [f"Warning {caution}" for caution in findings["cautions"]]
    if any(check["result"] == "wrong_value" for check in findings["checks"]):
        lines.append("Warning Do not trust this GPU's results until `make verify-gpu` passes.")
    return "\n".join(lines)


def _grant(grant: dict) -> str:
    parts = [grant["scheduler"] or "no scheduler"]
    if grant["visible"] is not None:
        parts.append(f"{CVD} shows {', '.join(grant['visible']) or 'none'}")
    if grant["assigned"] is not None:
        parts.append(f"assigned {', '.join(grant['assigned']) or 'none'}")
    if grant["count"] is not None:
        parts.append(f"any {grant['count']}")
    return "; ".join(parts)


def _row(gpu: dict) -> tuple[str, str, str, str, str, str]:
    used, total, load = gpu["memory_used"], gpu["memory_total"], gpu["utilization"]
    return (
        str(gpu["index"]),
        gpu["name"],
        gpu["uuid"][:12],
        f"{used >> 20} / {total >> 20}" if total else "?",
        "?" if load is None else f"{load}%",
        gpu["claimed_by"] or "",
    )
