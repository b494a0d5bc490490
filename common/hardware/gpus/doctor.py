"""The doctor: what is there, what would be chosen, and why not a GPU."""

import dataclasses
import json
import os
import subprocess
import sys
from typing import TypedDict

from common.hardware.gpus import claims
from common.hardware.gpus.choice import Choice, Request, choose
from common.hardware.gpus.cores import usable_cores
from common.hardware.gpus.grants import CVD, read_grant
from common.hardware.gpus.installation import as_tensorflow_sees_it
from common.hardware.gpus.inventory import read_inventory

_LISTING = """
import json, tensorflow as tf
gpus = tf.config.list_physical_devices("GPU")
print(json.dumps([None] * len(gpus)), flush=True)  # This stands if CUDA fails on the details.
details = map(tf.config.experimental.get_device_details, gpus)
print(json.dumps([each.get("compute_capability") for each in details]))
"""


class Findings(TypedDict):
    driver: str | None
    nvml_error: str | None
    gpus: list[dict]  # The fields of a `Gpu`, and "claimed_by".
    lost: list[dict]
    grant: dict  # The fields of a `Grant`.
    cores: int
    offered: list[str]
    chosen: list[str]
    reason: str
    obstacle: dict[str, str] | None
    cautions: list[str]


def examine(request: Request) -> Findings:
    """The findings, fit for JSON. Claims nothing."""
    inventory, grant = read_inventory(), read_grant(os.environ)
    claimed = {}
    if inventory.gpus:
        with claims.turn():
            claimed = claims.holders(gpu.uuid for gpu in inventory.gpus)
    offered = choose(request, inventory, grant, claimed)
    found = _found_by_tensorflow(offered)
    choice = as_tensorflow_sees_it(offered, len(found), found)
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
        "obstacle": dataclasses.asdict(choice.obstacle) if choice.obstacle else None,
        "cautions": list(choice.cautions),
    }


def _found_by_tensorflow(choice: Choice) -> list[list[int] | None]:
    """The compute capability of each GPU that it lists."""
    if not choice.gpus:
        return []
    environ = {**os.environ, CVD: ",".join(gpu.uuid for gpu in choice.gpus)}
    done = subprocess.run([sys.executable, "-c", _LISTING], env=environ, capture_output=True)
    answers = [line for line in done.stdout.splitlines() if line.startswith(b"[")]
    return json.loads(answers[-1]) if answers else []


def render(findings: Findings) -> str:
    driver = findings["driver"] or "none"
    if findings["nvml_error"]:
        driver = f"NVML failed ({findings['nvml_error']}), so GPUs cannot be compared or claimed"
    lines = [f"Driver  {driver}", f"Grant   {_grant(findings['grant'])}"]
    lines.append(f"Cores   {findings['cores']}")
    if findings["cards"]:
        rows = [("GPU", "Name", "UUID", "Memory, MiB", "Load", "Claimed by")]
        rows += [_row(gpu) for gpu in findings["cards"]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    lines += [f"Fault   GPU {gpu['index']} {gpu['fault']}" for gpu in findings.get("lost", ())]
    chosen = ", ".join(findings["chosen"])
    lines.append(f"Choice  {chosen}: {findings['reason']}" if chosen else "Choice  the CPU")
    if obstacle := findings["obstacle"]:
        lines += [f"Cause   {obstacle['cause']}", f"Fix     {obstacle['fix']}"]
    lines += [f"Warning {caution}" for caution in findings.get("cautions", ())]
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
