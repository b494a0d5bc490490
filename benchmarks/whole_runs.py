"""Running a whole command as a user would, and noting its wall time and peak memory."""

import compileall
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from common.base import console
from common.base.errors import UserError
from common.hardware.gpus.cores import usable_cores
from common.hardware.gpus.inventory import read_inventory

OUTPUT = Path("build/benchmarks")


def write_bytecode() -> None:
    """Python normally does this on the first import, but PYTHONDONTWRITEBYTECODE may forbid it."""
    for package in ("common", "recipes"):
        compileall.compile_dir(package, quiet=1)


def timed(*command: object) -> dict[str, Any]:
    """`first_step` is when a recipe's first step ended, counted from the start of the process."""
    words = list(map(str, command))
    console.say(f"Running {' '.join(words[1:])}")
    write_bytecode()
    started, first_step, log = time.perf_counter(), None, ""
    with tempfile.TemporaryFile("w+") as out:
        process = subprocess.Popen(words, stdout=out, stderr=subprocess.PIPE, text=True)
        for line in process.stderr or ():
            log += line
            if first_step is None and line.startswith("step "):
                first_step = time.perf_counter() - started
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            raise SystemExit(log)
        out.seek(0)
        peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return {"seconds": seconds, "first_step": first_step, "peak_mb": peak_mb, "out": out.read()}


def train(name: str, folder: Path, *flags: str, python: str = sys.executable) -> dict[str, Any]:
    """A recipe's results.json, with the measures of `timed`."""
    measures = timed(python, "-m", f"recipes.{name}", f"--model_dir={folder}", "--clean", *flags)
    del measures["out"]
    return json.loads((folder / "results.json").read_text()) | measures


def chosen(only: str, parts: Collection[str]) -> list[str]:
    """The parts that --only names. Unset, all of them."""
    names = only.split(",") if only else list(parts)
    if strangers := [name for name in names if name not in parts]:
        raise UserError(f"--only names {strangers[0]}. Choose from {', '.join(parts)}.")
    return names


def fetch_data() -> None:
    """Fails without the real data, and keeps its one-time preparation out of the timings."""
    timed(sys.executable, "-m", "common.data.catalogue.fetch")


def save(name: str, report: dict[str, Any]) -> Path:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    machine = {
        "cpu": model[1] if model else platform.processor(),
        "cores": usable_cores(),
        "gpus": [gpu.name for gpu in read_inventory().gpus],
    }
    path = OUTPUT / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, **report}, indent=2) + "\n")
    print(f"\nWrote {path}")
    return path
