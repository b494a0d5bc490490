"""The recipes beside stock Keras, PyTorch, the Estimator and boosted trees, in one run."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from benchmarks import contest, whole_runs, workloads
from benchmarks.whole_runs import OUTPUT, timed, train
from common import devices
from common.base import errors, flags

ESTIMATOR_PYTHON = ".venv-estimator/bin/python"
TORCH_PYTHON = ".venv-benchmark/bin/python"
CONTENDERS = {
    "recipe": (sys.executable, "benchmarks.ours"),
    "stock Keras": (sys.executable, "benchmarks.stock_keras"),
    "PyTorch": (TORCH_PYTHON, "benchmarks.pytorch"),
    "matmuls only": (sys.executable, "benchmarks.matmuls"),
}


@dataclass(frozen=True)
class Settings(devices.GpuSettings):
    """The benchmark."""

    rounds: int = flags.flag(9, "Turns that each contender gets.", low=1)
    only: str = flags.flag(
        "", "Some of lstm,gru,seq2seq,sampling,finetuning,replying,quality,census."
    )


def race(settings: Settings, *task: str, among: int = 4, **more: list[str]) -> dict[str, Any]:
    entries = list(CONTENDERS.items())[:among]
    commands = {name: [python, "-m", module, *task] for name, (python, module) in entries}
    if task[0] != "sampling":
        commands["in float32"] = [*workloads.IN_FLOAT32, *commands["recipe"]]
    return contest.hold(commands | more, settings.rounds)


def char_rnn(settings: Settings, cell: str) -> dict[str, Any]:
    matmuls = [sys.executable, "-m", "benchmarks.ours", "large_matmuls"]
    results = race(settings, "char_rnn", cell, matmuls=matmuls)
    flops = results.pop("matmuls")["rate"]
    for result in results.values():
        result["machine_gflops"] = flops / 1e9
        result["share_of_matmul_rate"] = result["rate"] * workloads.char_flops(cell) / flops
    return results


def seq2seq(settings: Settings) -> dict[str, Any]:
    task = "seq2seq", str(OUTPUT / "pairs.npz")
    matmuls = [*workloads.IN_FLOAT32, sys.executable, "-m", "benchmarks.matmuls", *task]
    return race(settings, *task, float32_matmuls=matmuls)


def pretrained(settings: Settings, task: str) -> dict[str, Any]:
    """Against transformers in both types, since the faster one depends on the processor."""
    theirs = [TORCH_PYTHON, "-m", "benchmarks.huggingface", task]
    others = {f"torch {precision}": [*theirs, precision] for precision in ("float32", "bfloat16")}
    return race(settings, task, among=1, **others)


def time_to_quality(settings: Settings) -> dict[str, Any]:
    """--preset=quick, with stock Keras's step timed just before it and just after."""
    keras = {"": [sys.executable, "-m", "benchmarks.stock_keras", "char_rnn", "lstm"]}
    before = contest.hold(keras, 3)[""]["rates"]
    run = train("shakespeare", OUTPUT / "quick", "--preset=quick")
    rate = statistics.median(before + contest.hold(keras, 3)[""]["rates"])
    return {
        "held_out_loss": (run["validation"]["loss"] + run["test"]["loss"]) / 2,
        "seconds": run["seconds"],
        "seconds_of_100_keras_steps": 100 * workloads.ROWS * workloads.TIME / rate,
        **{name: run["timings"][name] for name in ("input_share", "saving_share")},
    }


def census(settings: Settings) -> dict[str, Any]:
    """Whole commands, start-up included. The recipe's three seeds surround the others."""
    runs = [train("census", OUTPUT / "census", "--seed=0")]
    estimator = train("census_estimator", OUTPUT / "estimator", python=ESTIMATOR_PYTHON)
    runs.append(train("census", OUTPUT / "census", "--seed=1"))
    trees = timed(sys.executable, "-m", "benchmarks.trees", OUTPUT / "adult.npz")
    trees["test"] = json.loads(trees["out"])
    runs.append(train("census", OUTPUT / "census", "--seed=2"))
    return {
        name: {key: statistics.mean(run[key] for run in group) for key in ("seconds", "peak_mb")}
        | {key: statistics.mean(run["test"][key] for run in group) for key in ("accuracy", "auc")}
        for name, group in {"recipe": runs, "Estimator": [estimator], "trees": [trees]}.items()
    }


def show(task: str, results: dict[str, Any]) -> None:
    print(f"\n{task}")
    for name, result in results.items():
        if not isinstance(result, dict):
            print(f"  {name:28}{result:.4g}")
            continue
        cells = [f"{key} {value:.5g}" for key, value in result.items() if key != "rates"]
        if "rates" in result and name != "recipe":
            pairs = zip(results["recipe"]["rates"], result["rates"], strict=True)
            ratios = [ours / theirs for ours, theirs in pairs]
            result["recipe_speedup"] = statistics.median(ratios)
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            cells.append(f"recipe {result['recipe_speedup']:.2f}x ({spread})")
        print(f"  {name:21}{'  '.join(cells)}", flush=True)


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    tasks = {
        "lstm": lambda: char_rnn(settings, "lstm"),
        "gru": lambda: char_rnn(settings, "gru"),
        "seq2seq": lambda: seq2seq(settings),
        "sampling": lambda: race(settings, "sampling", among=2),
        "finetuning": lambda: pretrained(settings, "finetuning"),
        "replying": lambda: pretrained(settings, "replying"),
        "quality": lambda: time_to_quality(settings),
        "census": lambda: census(settings),
    }
    chosen = whole_runs.chosen(settings.only, tasks)
    devices.claim_gpus(settings)  # One GPU, for all the contenders.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYTHONWARNINGS", "ignore")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    whole_runs.fetch_data()
    timed(sys.executable, "-m", "benchmarks.inputs", OUTPUT)
    report = {}
    for task in chosen:
        report[task] = tasks[task]()
        show(task, report[task])
    path = whole_runs.save("speed", report)
    subprocess.run([TORCH_PYTHON, "-m", "benchmarks.plot", "speed", path], check=True)


if __name__ == "__main__":
    with errors.reported():
        main()
