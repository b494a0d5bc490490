"""This checkout beside an earlier commit, in one run: start-up, steps and whole default runs."""

import contextlib
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import contest, whole_runs, workloads
from common.base import errors, flags

HERE = Path.cwd()
RECIPES = ("shakespeare", "census", "chatbot")
TRIALS = 3  # Of each start-up.
ROUNDS = 7  # Of each comparison of throughput.


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    commit: str = flags.flag("d5c82fe", "The commit to compare with.")
    only: str = flags.flag("", "Some of start,steps,finetune,shakespeare,census,chatbot.")
    flag: tuple[str, ...] = flags.flag((), "A flag for the whole runs, such as --train_steps=500.")


def seconds_to_first_step(name: str, scratch: Path) -> float:
    """Of a new run with the defaults, in the current folder's code."""
    command = [sys.executable, "-m", f"recipes.{name}", f"--model_dir={scratch / name}", "--clean"]
    whole_runs.write_bytecode()
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if line.startswith("step "):
                seconds = time.perf_counter() - started
                process.terminate()  # If killed, it would not add its compiled step to the cache.
                process.communicate()
                return seconds
    raise SystemExit(f"{' '.join(command)} failed.")


def start_up(earlier: Path, scratch: Path) -> dict[str, float]:
    """Medians of runs after the first, taken in turns."""
    report: dict[str, float] = {}
    for name in RECIPES:
        for code in (HERE, earlier):  # These first runs fill the compilation cache.
            with contextlib.chdir(code):
                seconds_to_first_step(name, scratch / code.name)
        now, before = [], []
        for _ in range(TRIALS):
            now.append(seconds_to_first_step(name, scratch))
            with contextlib.chdir(earlier):
                before.append(seconds_to_first_step(name, earlier / "runs"))
        ratios = list(map(operator.truediv, now, before))
        trials = {"now": now, "before": before, "ratio": ratios}
        report |= {f"{name}, {label}": statistics.median(each) for label, each in trials.items()}
    return report


def throughput_ratio(earlier: Path, *task: str) -> float:
    """This checkout's throughput, divided by the earlier commit's. The two take turns."""
    command = [sys.executable, "-m", "benchmarks.ours", *task]
    commands = {"now": command, "before": ["env", f"--chdir={earlier}", *command]}
    now, before = (each["rates"] for each in contest.hold(commands, ROUNDS).values())
    return statistics.median(map(operator.truediv, now, before))


def steps(earlier: Path, scratch: Path) -> dict[str, float]:
    whole_runs.timed(sys.executable, "-m", "benchmarks.inputs", scratch)
    tasks = {cell: ("char_rnn", cell) for cell in workloads.GATES}
    tasks["chatbot"] = ("seq2seq", str(scratch / "pairs.npz"))
    return {f"{name}, ratio": throughput_ratio(earlier, *task) for name, task in tasks.items()}


def finetune(earlier: Path) -> dict[str, float]:
    tasks = ("finetuning", "replying")
    return {f"{task}, ratio": throughput_ratio(earlier, task) for task in tasks}


def default_runs(name: str, earlier: Path, scratch: Path, *more: str) -> dict[str, float]:
    report: dict[str, float] = {}
    for label, code in (("now", HERE), ("before", earlier)):
        with contextlib.chdir(code):
            run = whole_runs.train(name, scratch / f"{name}-{label}", *more)
        scores = ("loss", "accuracy", "auc", "bits_per_byte")
        report |= {f"{label}, test {key}": run["test"][key] for key in scores if key in run["test"]}
        report[f"{label}, validation loss"] = run["validation"]["loss"]
        report |= {f"{label}, {key}": run[key] for key in ("seconds", "peak_mb")}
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
        parts: dict[str, Callable[[], dict[str, float]]] = {
            "start": lambda: start_up(earlier, scratch),
            "steps": lambda: steps(earlier, scratch),
            "finetune": lambda: finetune(earlier),
            **{
                name: partial(default_runs, name, earlier, scratch, *settings.flag)
                for name in RECIPES
            },
        }
        for part in whole_runs.chosen(settings.only, parts):
            report[part] = parts[part]()
            for name, value in report[part].items():
                print(f"{part:13}{name:28}{value:9.4g}", flush=True)
    whole_runs.save("release", report)


if __name__ == "__main__":
    with errors.reported():
        main()
