"""Draws a benchmark's JSON as a PNG beside it. Runs in .venv-benchmark.

python -m benchmarks.plot speed|quality REPORT.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

BLUE, GREY = "#1456a0", "#a8adb4"
PANELS = {
    "lstm": ("LSTM training", "rate", "characters a second"),
    "gru": ("GRU training", "rate", "characters a second"),
    "seq2seq": ("Chatbot training", "rate", "real tokens a second"),
    "sampling": ("Sampling", "rate", "characters a second"),
    "finetuning": ("Fine-tuning", "rate", "tokens a second"),
    "replying": ("Replying", "rate", "tokens a second"),
    "census": ("Census, whole command", "seconds", "seconds (less is better)"),
}


def speed(report: dict[str, Any], figure: Figure) -> None:
    tasks = [task for task in PANELS if task in report]
    for i, task in enumerate(tasks, 1):
        axes, (title, key, unit) = figure.add_subplot(1, len(tasks), i), PANELS[task]
        colours = [BLUE if name == "recipe" else GREY for name in report[task]]
        names = [name.replace(" ", "\n") for name in report[task]]
        bars = axes.bar(names, [result[key] for result in report[task].values()], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}")
        axes.set(title=title, xlabel=unit, yticks=[])
        axes.spines[["top", "right", "left"]].set_visible(False)


def quality(report: dict[str, Any], figure: Figure) -> None:
    names = [name for name, run in report.items() if "curves" in run]
    for i, name in enumerate(names, 1):
        axes = figure.add_subplot(1, len(names), i)
        for split, colour in (("train", GREY), ("validation", BLUE)):
            points = report[name]["curves"][split][2 if split == "train" else 0 :]
            axes.plot(*zip(*points, strict=True), color=colour, label=split)
        axes.set(title=name, xlabel="step", ylabel="loss")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)


if __name__ == "__main__":
    kind, path = sys.argv[1], Path(sys.argv[2])
    figure = Figure((12, 3), layout="constrained")
    {"speed": speed, "quality": quality}[kind](json.loads(path.read_text()), figure)
    figure.savefig(path.with_suffix(".png"), dpi=100)
    print(f"Wrote {path.with_suffix('.png')}")
