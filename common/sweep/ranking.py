"""Ranks a sweep's runs, after checking that their scores compare. No test score is shown."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from common.base import console, flags
from common.base.settings.run import RunSettings
from common.sweep.grid import Trial

LIMITS = ("train_steps", "train_epochs")

# These are the loss per unit of text, so they compare across vocabularies.
_PER_UNIT_OF_TEXT = ("bits_per_byte", "bits_per_char")
_COUNTS = ("pairs", "rows", "examples")  # A "score" with such a name says how much was scored.
# If a recipe records nothing that shows the unit of its loss, only an axis's name can give it away.
_MAY_CHANGE_THE_UNIT = re.compile(r"\w*(vocab|tokenizer)\w*|label|task|loss")


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    state: str  # finished, unfinished or failed.
    results: dict  # The contents of results.json, if it is current.
    record: dict  # The contents of run.json.
    earlier_limits: list[str]

    @property
    def scores(self) -> dict[str, float]:
        """The finite scores on held-out validation data."""
        # A run of format 1 or 2 has a note if its "validation" data was trained on.
        is_held_out = self.record.get("format", 0) > 2 or not self.results.get("note")
        scores = (is_held_out and self.results.get("validation")) or {}
        return {k: v for k, v in scores.items() if type(v) in (int, float) and math.isfinite(v)}


class NotComparable(Exception):
    """The message says why, and what to do."""


def report(runs: Sequence[Outcome], folder: Path) -> None:
    """Prints the table, and names the best run or the reason that there is none."""
    scored = [run for run in runs if "loss" in run.scores]
    try:
        measure = _measure(scored) if scored else ""
    except NotComparable as reason:
        print(_table(runs, []), flush=True)
        return console.warn(f"the runs are not ranked, because {reason}")
    ranked = sorted(scored, key=lambda run: run.scores[measure])
    print(_table(runs, ranked), flush=True)
    if unscored := [run.trial.name for run in runs if run.results and not run.scores]:
        console.warn(
            f"{console.count(len(unscored), 'run')} could not be ranked for lack of scores on "
            f"held-out validation data, including {unscored[0]}. If the data is too small to hold "
            "any out by default, pass --hold_out=always."
        )
    if ranked:
        so_far = " so far" * any(run.state == "unfinished" for run in runs)
        console.say(f"The best run{so_far}, by val_{measure}, is {folder / ranked[0].trial.name}.")


def _measure(runs: Sequence[Outcome]) -> str:
    """The name of a score that compares across these runs. Lower is better."""
    _require_same_data(runs)
    _require_same_flags(runs)
    for name in _PER_UNIT_OF_TEXT:
        if all(name in run.scores for run in runs):
            return name

    # A trivial guess gets the same score in every run if the score means the same in every run.
    baselines = [run.results.get("baseline") or {} for run in runs]
    if all(baselines):
        for name in ("loss", "rmse"):
            values = [baseline.get(name, math.nan) for baseline in baselines]
            is_same = all(math.isclose(value, values[0], rel_tol=1e-5) for value in values)
            if is_same and all(name in run.scores for run in runs):
                return name
        raise NotComparable(
            "a trivial guess scores differently in them, so they differ in the label, the task or "
            "the rows that are scored. Run a separate sweep for each."
        )

    causes = [f"assets/{name}" for name in _differing(r.record.get("checksums", {}) for r in runs)]
    causes += [f"--{axis}" for axis in runs[0].trial.point if _MAY_CHANGE_THE_UNIT.fullmatch(axis)]
    if causes and len(runs) > 1:
        raise NotComparable(
            f"they differ in {causes[0]}, which may change the unit of the loss. Compare a column "
            "that does not depend on it. For a language model, make the recipe report "
            "bits_per_byte."
        )
    return "loss"


def _require_same_data(runs: Sequence[Outcome]) -> None:
    fix = (
        "Run a separate sweep for each value of a flag that chooses or splits the data. If the "
        "data has changed since the earlier runs, add --clean."
    )
    if _differ(run.record.get("fingerprint") for run in runs):
        raise NotComparable(f"they were given different data. {fix}")
    # A recipe that scores other examples than its validation split records which ones.
    examples = [run.results.get("validation_examples") for run in runs]
    splits = [run.record.get("split", {}).get("validation") for run in runs]
    counts = ([run.scores.get(name) for run in runs] for name in _COUNTS)
    for values in (examples, [] if all(examples) else splits, *counts):
        if _differ(filter(None, values)):
            raise NotComparable(f"they were validated on different examples. {fix}")


def _require_same_flags(runs: Sequence[Outcome]) -> None:
    axes = set(runs[0].trial.point)
    if "preset" in axes:
        axes.update(*(run.trial.preset for run in runs))
    if not axes.isdisjoint(LIMITS):  # Setting one limit removes the other.
        axes.update(LIMITS)
    # An automatic default may follow an axis, so it counts as the value that asked for it.
    saved = [run.record.get("settings", {}) | run.record.get("automatic", {}) for run in runs]
    names = [name for name in _differing(saved) if name not in axes]
    names = [name for name in names if name not in ("data", "data_dir")]  # Those may have moved.
    if "init_from" in axes:  # Each run takes the recipe's own flags from the run it starts from.
        names = [name for name in names if name in flags.specs(RunSettings)]
    if names:
        values = " and ".join(dict.fromkeys(str(each.get(names[0], "unset")) for each in saved))
        raise NotComparable(
            f"they differ in --{names[0]} ({values}), which is not an axis. Some were trained by "
            "an earlier command. Add --clean to start them all over."
        )
    if _differ(run.earlier_limits for run in runs) and axes.isdisjoint(LIMITS):
        limit = next(run.earlier_limits[0] for run in runs if run.earlier_limits)
        raise NotComparable(
            f"only some of them began with {limit} and were then extended, which changes the "
            "learning rate schedule. Add --clean to start them all over."
        )


def _differ(values: Iterable[object]) -> bool:
    return len(set(map(repr, values))) > 1


def _differing(tables: Iterable[Mapping[str, object]]) -> list[str]:
    """The keys that do not have the same value in all the tables."""
    tables = list(tables)
    keys = sorted({key for table in tables for key in table})
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def _table(runs: Sequence[Outcome], ranked: Sequence[Outcome]) -> str:
    """The columns are plain and never wrapped, so that `sort`, `head` and `awk` can read them."""
    ranks = {run.trial.name: str(rank) for rank, run in enumerate(ranked, 1)}
    metrics = dict.fromkeys(["loss", *(name for run in runs for name in run.scores)])
    lines = [["rank", *runs[0].trial.point, *(f"val_{name}" for name in metrics), "state", "run"]]
    for run in [*ranked, *(run for run in runs if run.trial.name not in ranks)]:
        scores = [_number(run.scores[name]) if name in run.scores else "-" for name in metrics]
        values = (" ".join(str(value).split()) for value in run.trial.point.values())
        point = [console.printable(value) or "''" for value in values]
        lines.append([ranks.get(run.trial.name, "-"), *point, *scores, run.state, run.trial.name])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _number(value: float) -> str:
    return f"{value:.4f}" if isinstance(value, float) and abs(value) >= 0.01 else f"{value:.4g}"
