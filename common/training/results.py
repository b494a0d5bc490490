"""The end of training: `results.json`, and the table of scores."""

import json
from collections.abc import Mapping

import numpy as np

from common.base import atomic, command, console, mirrored
from common.training.folder import RunFolder

FILE = "results.json"
Scores = Mapping[
    str, object
]  # Numbers, which the table shows, or anything else that JSON can hold.


def to_json(value: object, indent: int | None = None) -> str:
    """JSON, with NumPy's and TensorFlow's numbers as plain ones."""
    return json.dumps(value, indent=indent, default=lambda number: np.asarray(number).item())


def write(folder: RunFolder, results: Mapping[str, object], devices: tuple[str, ...]) -> None:
    """`results` has `step`, `best_step`, `finished`, `train`, `validation` and `test`."""
    whole = {**results, "data": mirrored.original(folder.read_record().data), "devices": devices}
    atomic.write(folder.path / FILE, to_json(whole, indent=2) + "\n")


def read(folder: RunFolder) -> dict[str, object]:
    return json.loads((folder.path / FILE).read_bytes())


def show(folder: RunFolder, sample: str = "", then: str = "") -> None:
    """Prints the scores and a sample, and suggests the flags in `then`."""
    results = json.loads((folder.path / FILE).read_bytes())
    print(f"\nStep {results['best_step']} of {results['step']}, on {results['data']}")
    splits = {split: _numbers(results[split]) for split in ("validation", "test")}
    if "baseline" in results:
        splits["trivial guess"] = _numbers(results["baseline"])
    if names := splits["validation"] | splits["test"]:
        print(f"  {'':24}{''.join(title.rjust(15) for title in splits)}")
    for name in names:
        cells = (f"{scores[name]:12.4f}" if name in scores else "" for scores in splits.values())
        print(f"  {name:24}{''.join(cell.rjust(15) for cell in cells)}")
    if "note" in results:
        print(results["note"])
    print(f"\n{console.printable(sample)}\n" if sample else "", flush=True)
    if 2 * results["best_step"] < results["step"]:
        console.say(
            "The later steps did no better on new data, so these earlier weights are used.\n"
            "For those that know the training data best, pass --checkpoint=last."
        )
    if then:
        elsewhere = str(folder.path) != f"runs/{folder.recipe}"
        where = [f"--model_dir={folder.path}"] if elsewhere else []
        console.say(f"Try next: {command.with_flags(*then.split(), *where)}")


def _numbers(scores: Scores) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, float)}
