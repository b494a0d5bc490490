"""This checkout beside an earlier commit, in one run: start-up, steps and the character model."""

import contextlib
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import contest, whole_runs, workloads
from common.base import errors, flags

HERE = Path.cwd()
TRIALS = 5  # Of each start-up.


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    commit: str = flags.flag("02dd3c4", "What to compare with.")
    only: str = flags.flag("start,steps,quick,default", "Which parts to run.")
    seeds: int = flags.flag(3, "Runs of this checkout's character model.", low=1, high=100)


def seconds_to_first_step(name: str, scratch: Path) -> float:
    """Of a new run with the defaults, in the current folder's code."""
    command = [sys.executable, "-m", f"recipes.{name}", f"--model_dir={scratch / name}", "--clean"]
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if line.startswith("step "):
                process.kill()
                return time.perf_counter() - started
    raise SystemExit(f"{' '.join(command)} failed.")


def start_up(earlier: Path, scratch: Path) -> dict[str, float]:
    """Medians of runs after the first, taken in turns. The import alone is the floor."""
    importing = "import os, common.base.backend; os._exit(0)"
    report: dict[str, float] = {}
    for name in ("shakespeare", "census", "chatbot"):
        seconds_to_first_step(name, scratch)
        now, before, floor = [], [], []
        for _ in range(TRIALS):
            now.append(seconds_to_first_step(name, scratch))
            with contextlib.chdir(earlier):
                before.append(seconds_to_first_step(name, earlier / "runs"))
            floor.append(whole_runs.timed(sys.executable, "-c", importing)["seconds"])
        ratios = list(map(operator.truediv, now, before))
        trials = {"now": now, "before": before, "ratio": ratios, "import alone": floor}
        report |= {f"{name}, {label}": statistics.median(each) for label, each in trials.items()}
    return report


def steps(earlier: Path, scratch: Path) -> dict[str, float]:
    """Throughput in float32, as a processor with no bfloat16 has it, over that of before."""
    report = {}
    whole_runs.timed(sys.executable, "-m", "benchmarks.inputs", scratch)
    tasks = {cell: ("char_rnn", cell) for cell in workloads.GATES}
    for name, task in (tasks | {"chatbot": ("seq2seq", str(scratch / "pairs.npz"))}).items():
        command = [sys.executable, "-m", "benchmarks.ours", *task]
        commands = {
            "now": [*workloads.IN_FLOAT32, *command],
            "before": ["env", f"--chdir={earlier}", *command],
        }
        now, before = (each["rates"] for each in contest.hold(commands, 7).values())
        report[f"{name}, ratio"] = statistics.median(map(operator.truediv, now, before))
    return report


def characters(earlier: Path, scratch: Path, seeds: int, *preset: str) -> dict[str, float]:
    report: dict[str, float] = {}
    runs = [(f"seed {seed}", HERE, seed) for seed in range(seeds)]
    runs.insert(1, ("before", earlier, 0))
    for label, code, seed in runs:
        with contextlib.chdir(code):
            run = whole_runs.train("shakespeare", scratch / label, f"--seed={seed}", *preset)
        report |= {f"{label}, {split}": run[split]["loss"] for split in ("validation", "test")}
        report[f"{label}, seconds"] = run["seconds"]
    return report


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    whole_runs.fetch_data()
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        scratch, earlier = Path(folder), Path(folder, "earlier")
        earlier.mkdir()
        archive = subprocess.check_output(["git", "archive", settings.commit])
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        whole_runs.timed(sys.executable, "-m", "compileall", "-q", earlier)
        parts = {
            "start": lambda: start_up(earlier, scratch),
            "steps": lambda: steps(earlier, scratch),
            "quick": lambda: characters(earlier, scratch, settings.seeds, "--preset=quick"),
            "default": lambda: characters(earlier, scratch, settings.seeds),
        }
        for part in whole_runs.chosen(settings.only, parts):
            report[part] = parts[part]()
            for name, value in report[part].items():
                print(f"{part:9}{name:28}{value:9.4g}", flush=True)
    whole_runs.save("release", report)


if __name__ == "__main__":
    with errors.reported():
        main()
