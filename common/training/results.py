"""The end of training: `results.json`, and the table of scores."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from common.base import atomic, command, console, mirrored
from common.training import hparams
from common.training.folder import RunFolder
from common.training.probes import EXACT, ROUNDED

FILE = "results.json"
TRAINED = "training_examples"  # The key for scores on a split that was trained on.
Scores = Mapping[str, object]  # The table shows the numbers. Other values go only in the file.
_TITLES = {
    TRAINED: "training data",
    "validation": "validation",
    "test": "test",
    "baseline": "trivial guess",
}


def to_json(value: object, indent: int | None = None) -> str:
    """JSON, with NumPy's and TensorFlow's numbers as plain ones."""
    return json.dumps(value, indent=indent, default=lambda number: np.asarray(number).item())


def write(folder: RunFolder, results: Mapping[str, object], devices: tuple[str, ...]) -> None:
    """`results` has `step`, `best_step`, `finished`, `train`, `validation` and `test`."""
    whole = {**results, "data": mirrored.original(folder.read_record().data), "devices": devices}
    atomic.write(folder.path / FILE, to_json(whole, indent=2) + "\n")
    hparams.write(folder, json.loads(to_json(whole)))


def by_split(validation: Scores, test: Scores, held_out: Collection[str]) -> dict[str, Scores]:
    """A score counts as a validation or test score only if that split was held out."""
    given = {"validation": validation, "test": test}
    trained = {k: v for name in given.keys() - held_out for k, v in given[name].items()}
    found = {name: scores if name in held_out else {} for name, scores in given.items()}
    return found | ({TRAINED: trained} if trained else {})


def change_in_loss(folder: RunFolder, results: Mapping[str, object], devices: Sequence[str]) -> str:
    """Describes a change in the validation loss of the same weights. It ignores rounding."""
    try:
        old, new = read(folder), json.loads(to_json(results))
        before, now = old["validation"]["loss"], new["validation"]["loss"]
    except (FileNotFoundError, ValueError, KeyError):
        return ""
    if any(old[key] != new[key] for key in ("step", "best_step")):
        return ""
    hardware = f"{old['devices']} {devices} {old.get('precision')} {new['precision']}"
    is_rounded = re.search(r"GPU|\bfloat16", hardware)
    if math.isclose(before, now, rel_tol=ROUNDED if is_rounded else EXACT, abs_tol=1e-6):
        return ""
    return f"the validation loss was {before:.4f}, and is now {now:.4f}"


def read(folder: RunFolder) -> dict:
    return json.loads((folder.path / FILE).read_bytes())


def show(folder: RunFolder, sample: str = "", then: str = "") -> None:
    """Prints the scores and a sample, and suggests the flags in `then`."""
    results = read(folder)
    data = console.printable(results["data"])
    print(f"\nStep {results['best_step']} of {results['step']}, on {data}")
    _show_table({key: _numbers(results[key]) for key in _TITLES if results.get(key)})
    if "note" in results:
        print(console.printable(results["note"]))
    print(f"\n{console.printable(sample)}\n" if sample else "", flush=True)
    if 2 * results["best_step"] < results["step"]:
        console.say(
            "The validation loss did not improve after this step, so its weights are used.\n"
            "To use the final weights instead, pass --checkpoint=last."
        )
    if then:
        is_default = str(folder.path) == f"runs/{folder.recipe}"
        where = [] if is_default else [f"--model_dir={folder.path}"]
        console.say(f"Try next: {command.with_flags(*then.split(), *where)}")


def _show_table(columns: Mapping[str, Mapping[str, float]]) -> None:
    """Prints a row for each score that the model has. The baseline adds no rows of its own."""
    names = [name for key, scores in columns.items() if key != "baseline" for name in scores]
    if names:
        print(f"  {'':24}{''.join(_TITLES[key].rjust(15) for key in columns)}")
    for name in dict.fromkeys(names):
        cells = (f"{scores[name]:12.4f}" if name in scores else "" for scores in columns.values())
        print(f"  {console.printable(name):24}{''.join(cell.rjust(15) for cell in cells)}")


def _numbers(scores: Scores) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, float)}
