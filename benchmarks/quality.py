"""The recipes' default runs: scores, wall time and peak memory."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from benchmarks import whole_runs
from benchmarks.speed import TORCH_PYTHON
from benchmarks.whole_runs import OUTPUT, timed, train
from common.base import errors, flags

BOTS = ("chatbot", "finetune")


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    only: str = flags.flag("shakespeare,chatbot,census", "Which parts to run.")
    pairs: str = flags.flag("", "Pairs to test the chatbots on, in place of their test split.")


def default_run(name: str, *more: str) -> dict[str, Any]:
    run = train(name, OUTPUT / name, *more)
    run["curves"] = {}
    for split in ("train", "validation"):
        events = EventAccumulator(str(OUTPUT / name / "events" / split), {"tensors": 0}).Reload()
        losses = events.Tensors("loss")
        run["curves"][split] = [(e.step, make_ndarray(e.tensor_proto).item()) for e in losses]
    return run


def seconds_a_reply(folder: Path) -> float:
    """Once the model is loaded: the time of 101 replies less that of one, over 100."""
    chat = f'yes "Where were you last night?" | head -n "$1" | {sys.executable} -m recipes.chatbot'
    chat += f" --mode=chat --model_dir={folder}"
    one, many = (timed("sh", "-c", chat, "sh", lines)["seconds"] for lines in (1, 101))
    return (many - one) / 100


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    names = whole_runs.chosen(settings.only, ("shakespeare", *BOTS, "census", "template"))
    whole_runs.fetch_data()
    report: dict[str, Any] = {}
    for name in names:
        more = [f"--eval_data={settings.pairs}"] if name in BOTS and settings.pairs else []
        report[name] = default_run(name, *more)
        if name == "chatbot":
            report[name]["seconds_a_reply"] = seconds_a_reply(OUTPUT / name)
        print(
            name, json.dumps({k: v for k, v in report[name].items() if k != "curves"}), flush=True
        )
    path = whole_runs.save("quality", report)
    subprocess.run([TORCH_PYTHON, "-m", "benchmarks.plot", "quality", path], check=True)


if __name__ == "__main__":
    with errors.reported():
        main()
