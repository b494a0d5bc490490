"""The text classifier's accuracy, its declining, and its speed beside sentence-transformers."""

import csv
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import contest, whole_runs
from benchmarks.speed import TORCH_PYTHON
from common.base import errors, flags
from common.base.errors import UserError

Rows = list[list[str]]  # Each has a text and its label.
Figures = dict[str, float]

SAMPLES = Path("data/samples")
FILES = {"all": "train.csv", "few": "train_10_per_class.csv"}
PEER = TORCH_PYTHON, "-m", "benchmarks.sbert"
FOLDS = 5  # Each leaves out another fifth of the classes.
CONTEST_ROWS = {"encoding": 600, "tuning": 300}

_vectors: dict[str, np.ndarray] = {}  # The frozen encoder's, by text.


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    texts: str = flags.flag(
        "../shared/data/banking77",
        "A folder with train.csv, train_10_per_class.csv and test.csv. Each has a header, and "
        "then a text and its label on each row.",
    )
    only: str = flags.flag("", "Some of all,few,faq,declining,encoding,tuning.")
    rounds: int = flags.flag(3, "Turns that each side gets in encoding and tuning.", low=1)


def read(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def write(path: Path, rows: Rows, header: Sequence[str] = ("text", "label")) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def faq_rows() -> tuple[Rows, Rows]:
    """The sample FAQ, and its model-written test rewordings."""
    faq, rewordings = read(SAMPLES / "faq.csv"), read(SAMPLES / "faq_rewordings.csv")
    answers = {row[0]: row[1] for row in faq}
    return faq, [[text, answers[asked]] for split, text, asked in rewordings if split == "test"]


def whole_commands(train: Path, test: Path, scratch: Path) -> Figures:
    """Each side trains and scores the test file in one command, and predicts it in another."""
    folder, head = scratch / "run", scratch / "head.pickle"
    ours = whole_runs.train("classify", folder, f"--data={train}", f"--eval_data={test}")
    theirs = whole_runs.timed(*PEER, "train", train, test, head)
    predict = "-m", "recipes.classify", "--mode=predict", f"--data={test}", f"--model_dir={folder}"
    return {
        **{name: value for name, value in ours["test"].items() if isinstance(value, float)},
        "their_accuracy": float(theirs["out"]),
        "train_seconds": ours["seconds"],
        "their_train_seconds": theirs["seconds"],
        "predict_seconds": whole_runs.timed(sys.executable, *predict)["seconds"],
        "their_predict_seconds": whole_runs.timed(*PEER, "predict", test, head)["seconds"],
        "peak_mb": ours["peak_mb"],
        "their_peak_mb": theirs["peak_mb"],
    }


def declined_at_nine_in_ten(confidences: np.ndarray, is_known: np.ndarray) -> float:
    return float((confidences[~is_known] < np.quantile(confidences[is_known], 0.1)).mean())


def declining(train: Rows, test: Rows, scratch: Path) -> Figures:
    """Trains without a fifth of the classes, and predicts all test texts. Returns mean shares.

    The recipe runs in this process, so that each text is encoded only once for all the folds.
    """
    from common.data import TextVectors
    from recipes.classify import recipe

    def cached(encoder: TextVectors, texts: Sequence[str]) -> np.ndarray:
        if new := sorted({text.strip() for text in texts} - _vectors.keys()):
            _vectors.update(zip(new, encode(encoder, new), strict=True))
        return np.array([_vectors[text.strip()] for text in texts])

    encode, folds, folder = TextVectors.of, [], scratch / "run"
    classes = np.random.default_rng(0).permutation(sorted({label for _, label in train}))
    labels, test_path = np.array([label for _, label in test]), write(scratch / "test.csv", test)
    for fold in range(FOLDS):
        left_out = set(classes[fold::FOLDS])
        rows = [row for row in train if row[1] not in left_out]
        with mock.patch.object(TextVectors, "of", cached):
            recipe.run(data=write(scratch / "train.csv", rows), model_dir=folder, clean=True)
            found = recipe.run(mode="predict", data=test_path, model_dir=folder)
        known, asked = (
            np.array([_vectors[key] for text, _ in each if (key := text.strip()) in _vectors])
            for each in (rows, test)
        )
        is_known, answered = ~np.isin(labels, list(left_out)), found["confident"]
        similarities = (asked @ known.T).max(axis=1)
        folds.append(
            {
                "declined": declined_at_nine_in_ten(found["probability"], is_known),
                "declined_by_nearest_neighbour": declined_at_nine_in_ten(similarities, is_known),
                "declined_by_default": 1 - answered[~is_known].mean(),
                "answered_by_default": answered[is_known].mean(),
            }
        )
    return {name: statistics.fmean(each[name] for each in folds) for name in folds[0]}


def race(task: str, rows: Rows, rounds: int, scratch: Path) -> Figures:
    """Texts per second after a warm-up, and the median of the rounds' ratios."""
    path = write(scratch / "texts.csv", rows[:: max(len(rows) // CONTEST_ROWS[task], 1)])
    sides = {"ours": (sys.executable, "-m", "benchmarks.classify_steps"), "theirs": PEER}
    commands = {name: [*command, task, str(path)] for name, command in sides.items()}
    ours, theirs = contest.hold(commands, rounds).values()
    ratio = float(np.median(np.divide(ours["rates"], theirs["rates"])))
    return {"texts_per_second": ours["rate"], "theirs": theirs["rate"], "ratio": ratio}


def parts(settings: Settings, scratch: Path) -> dict[str, Callable[[], object]]:
    folder, (faq, rewordings) = Path(settings.texts), faq_rows()
    if not (test := folder / "test.csv").exists():
        raise UserError(f"{test} does not exist. Give --texts a folder that has it.")
    reworded = write(scratch / "reworded.csv", rewordings, ("question", "answer"))
    sets = {name: (read(folder / file), read(test)) for name, file in FILES.items()}
    sets["faq"] = faq, rewordings
    return {
        "all": lambda: whole_commands(folder / FILES["all"], test, scratch),
        "few": lambda: whole_commands(folder / FILES["few"], test, scratch),
        "faq": lambda: whole_commands(SAMPLES / "faq.csv", reworded, scratch),
        "encoding": lambda: race("encoding", sets["all"][0], settings.rounds, scratch),
        "tuning": lambda: race("tuning", sets["all"][0], settings.rounds, scratch),
        "declining": lambda: {name: declining(*rows, scratch) for name, rows in sets.items()},
    }


def main() -> None:
    settings, report = Settings(**flags.parse(Settings, sys.argv, __doc__)), {}
    with tempfile.TemporaryDirectory() as scratch:
        measures = parts(settings, Path(scratch))
        for name in whole_runs.chosen(settings.only, measures):
            report[name] = measures[name]()
            print(name, json.dumps(report[name], indent=2), flush=True)
    whole_runs.save("classify", report)


if __name__ == "__main__":
    with errors.reported():
        main()
