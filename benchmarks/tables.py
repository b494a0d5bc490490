"""Wide & deep beside CatBoost, each with its defaults. Every fifth row of a table is a test row."""

import csv
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import whole_runs
from benchmarks.speed import TORCH_PYTHON
from common.base import errors, flags
from common.base.errors import UserError


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The benchmark."""

    tables: str = flags.flag(
        "../shared/data/tables",
        "A folder of CSV files, with an INDEX.tsv whose columns are file, task, label and exclude.",
    )
    only: str = flags.flag("", "Some of those files, as in letter.csv,diamonds.csv.")
    rounds: int = flags.flag(3, "Runs of each command, in turns. Each time is their median.", low=1)


def split(source: Path, folder: Path) -> tuple[Path, Path]:
    header, *rows = (line + b"\n" for line in source.read_bytes().splitlines() if line.strip())
    train, test = folder / "train.csv", folder / "test.csv"
    held_out = rows[4::5]
    del rows[4::5]
    trained = set(rows)  # The recipe scores no copy of a trained row, so neither may CatBoost.
    test.write_bytes(b"".join([header, *(row for row in held_out if row not in trained)]))
    train.write_bytes(b"".join([header, *rows]))
    return train, test


def compare(source: Path, task: str, label: str, excluded: str, rounds: int) -> dict[str, float]:
    our_seconds, their_seconds = [], []
    with tempfile.TemporaryDirectory() as scratch:
        train, test = split(source, Path(scratch))
        given = [f"--data={train}", f"--eval_data={test}", f"--task={task}", f"--label={label}"]
        given.append(f"--exclude_columns={excluded}")
        peer = TORCH_PYTHON, "-m", "benchmarks.catboost_defaults"
        for _ in range(rounds):
            ours = whole_runs.train("census", Path(scratch, "run"), *given)
            theirs = whole_runs.timed(*peer, train, test, task, label, excluded)
            our_seconds.append(ours["seconds"])
            their_seconds.append(theirs["seconds"])
    error, their_error = (
        ours["test"]["rmse" if task == "regression" else "loss"],
        float(theirs["out"]),
    )
    return {
        "ours": error,
        "catboost": their_error,
        "ratio": error / their_error,
        "seconds": statistics.median(our_seconds),
        "catboost_seconds": statistics.median(their_seconds),
        "peak_mb": ours["peak_mb"],
    }


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    index = Path(settings.tables, "INDEX.tsv")
    if not index.exists():
        raise UserError(f"{index} does not exist. Give --tables a folder that has one.")
    entries = csv.DictReader(index.read_text().splitlines(), delimiter="\t")
    listed = {entry["file"]: entry for entry in entries}
    names = whole_runs.chosen(settings.only, listed)
    os.environ["RECIPES_CACHE_DIR"] = ""  # A new table always has to compile its step.
    report = {}
    titles = "our error", "CatBoost's", "ratio", "our seconds", "CatBoost's", "our MB"
    print(" " * 26 + "".join(title.rjust(13) for title in titles))
    for name in names:
        task, label, excluded = (listed[name][key] for key in ("task", "label", "exclude"))
        report[name] = compare(index.parent / name, task, label, excluded, settings.rounds)
        print(
            f"{name:26}" + "".join(f"{value:13.5g}" for value in report[name].values()), flush=True
        )
    mean = statistics.geometric_mean(each["ratio"] for each in report.values())
    print(f"The geometric mean of the ratios is {mean:.3f}. Below 1, wide & deep is ahead.")
    time = statistics.geometric_mean(e["seconds"] / e["catboost_seconds"] for e in report.values())
    print(f"In the geometric mean, wide & deep takes {time:.2f} times as long.")
    whole_runs.save("tables", {"tables": report, "geometric_mean": mean, "time_ratio": time})


if __name__ == "__main__":
    with errors.reported():
        main()
