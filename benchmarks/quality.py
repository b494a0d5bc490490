"""Each recipe's default run, and runs on large data: scores, wall time and peak memory."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from benchmarks import whole_runs
from benchmarks.speed import TORCH_PYTHON
from benchmarks.whole_runs import OUTPUT, timed, train
from common.base import errors, flags
from common.data.tables.synthetic import synthetic_census

BOTS = ("chatbot", "finetune")


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    only: str = flags.flag("shakespeare,chatbot,census,scale", "Which parts to run.")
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


def write_large(name: str, size: int, path: Path) -> None:
    """Synthetic data: `size` characters, pairs or rows."""
    if name == "census":
        pyarrow.csv.write_csv(pa.table(synthetic_census(size)), path)
        return
    random = np.random.default_rng(0)
    letters = np.frombuffer(b"etaoinshrdlu   ", np.uint8)
    text = letters[random.integers(len(letters), size=size * (80 if name == "chatbot" else 1))]
    text[79::80] = ord("\n")
    text[39::80] = ord("\t")
    path.write_bytes(text.tobytes())


def scale() -> dict[str, Any]:
    """The time from the start of the process to the end of its first step, at two sizes."""
    report = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, largest in {"shakespeare": 10**8, "chatbot": 300_000, "census": 10**6}.items():
            runs = []
            for size in (largest // 10, largest):
                with ProcessPoolExecutor(1) as other:  # Or the run would inherit our peak memory.
                    other.submit(write_large, name, size, Path(scratch, "data")).result()
                length = "--train_epochs=1" if name == "census" else "--train_steps=20"
                runs.append(train(name, Path(scratch, name), f"--data={scratch}/data", length))
            report[name] = {
                "sizes": [largest // 10, largest],
                "seconds_to_first_step": [run["first_step"] for run in runs],
                "peak_mb": [run["peak_mb"] for run in runs],
            }
    return report


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    names = whole_runs.chosen(settings.only, ("shakespeare", *BOTS, "census", "template", "scale"))
    whole_runs.fetch_data()
    report: dict[str, Any] = {}
    for name in names:
        more = [f"--eval_data={settings.pairs}"] if name in BOTS and settings.pairs else []
        report[name] = scale() if name == "scale" else default_run(name, *more)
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
