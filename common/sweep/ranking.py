"""Chooses the score that ranks a sweep's runs, after checking that it compares across them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from common.base import console, flags
from common.base.settings.run import RunSettings
from common.runs import table
from common.runs.stored import StoredRun, comparable_flags, read_arrays
from common.sweep.grid import Trial

LIMITS = ("train_steps", "train_epochs")

# These are the loss per unit of text, so they compare across vocabularies.
_PER_UNIT_OF_TEXT = ("bits_per_byte", "bits_per_char")
_COUNTS = ("pairs", "rows", "examples")  # A "score" with such a name says how much was scored.
# If a recipe does not record the unit of its loss, only the name of an axis can show a change.
_MAY_CHANGE_THE_UNIT = re.compile(r"\w*(vocab|tokenizer)\w*|label|task|loss")


@dataclass(frozen=True)
class Outcome(StoredRun):
    """One run of a sweep. Its results are empty unless they are from the current flags and code."""

    trial: Trial
    state: str  # finished, unfinished or failed.
    earlier_limits: list[str]


class NotComparable(Exception):
    """The message says why, and what to do."""


Ranking = tuple[str, list[float]]  # The name of a score, and each run's value. Lower is better.


def of_scripts(runs: Sequence[Outcome]) -> Ranking:
    modules = [run.record.get("modules", {}) for run in runs]  # Those in the script's folder.
    for name in table.keys_of(modules):
        if _differ(own[name] for own in modules if name in own):
            raise NotComparable(
                f"{name} was edited between them. To train them all again, put --clean before the "
                "script's name."
            )
    if not any(run.scores for run in runs):
        console.warn(
            "the script's last `fit` has no validation data, so the runs are ranked by their "
            "training loss, which favors overfitting. Give `fit` validation_data."
        )
        return "train_loss", [run.results["train"]["loss"] for run in runs]
    if _differ(filter(None, (run.validation_rows for run in runs))):
        raise NotComparable(
            "they were validated on different examples. Make the script split its data with a "
            "fixed seed that is not an axis. Then put --clean before the script's name."
        )
    return "val_loss", [run.scores["loss"] for run in runs]


def of_recipes(runs: Sequence[Outcome]) -> Ranking:
    fix = (
        "Run a separate sweep for each value of a flag that chooses or splits the data. If the "
        "data has changed since the earlier runs, add --clean."
    )
    if _differ(run.record.get("fingerprint") for run in runs):
        raise NotComparable(f"they were given different data. {fix}")
    _require_same_flags(runs)
    if _have_same_validation_rows(runs):
        name = _comparable_score(runs)
        return f"val_{name}", [run.scores[name] for run in runs]
    if ranking := _on_shared_rows(runs):
        return ranking
    raise NotComparable(f"they were validated on different examples. {fix}")


def _have_same_validation_rows(runs: Sequence[Outcome]) -> bool:
    # A recipe that scores other examples than its validation split records which ones.
    examples = [run.results.get("validation_examples") for run in runs]
    splits = [run.record.get("split", {}).get("validation") for run in runs]
    counts = ([run.scores.get(name) for run in runs] for name in _COUNTS)
    evidence = (examples, [] if all(examples) else splits, *counts)
    return not any(_differ(filter(None, values)) for values in evidence)


def _on_shared_rows(runs: Sequence[Outcome]) -> Ranking | None:
    """Scores the rows that every run held out, if all the runs saved their loss on each row.

    An array of losses ends with the validation split, and has NaN for a row that was not held out.
    """
    names = ("losses", "metric", "target")
    saved = [read_arrays(run.path / "row_losses.npz", *names) for run in runs]
    if not all(saved):
        return None
    if _differ(run.record.get("split") for run in runs) or _differ(s["target"] for s in saved):
        return None
    length = min(len(each["losses"]) for each in saved)
    losses = np.stack([each["losses"][-length:] for each in saved])
    losses = losses[:, ~np.isnan(losses).any(axis=0)]
    if not losses.size:
        return None
    name = f"shared_{saved[0]['metric']}"
    rows = console.count(losses.shape[1], "row")
    console.say(f"The runs held out different rows. {name} is on the {rows} that all held out.")
    return name, losses.mean(axis=1).tolist()


def _comparable_score(runs: Sequence[Outcome]) -> str:
    """The name of a validation score that has the same meaning in all these runs."""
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

    assets = table.differing([run.record.get("checksums", {}) for run in runs])
    causes = [f"assets/{name}" for name in assets]
    causes += [f"--{axis}" for axis in runs[0].trial.point if _MAY_CHANGE_THE_UNIT.fullmatch(axis)]
    if causes and len(runs) > 1:
        raise NotComparable(
            f"they differ in {causes[0]}, which may change the unit of the loss. Compare a column "
            "that does not depend on it. For a language model, make the recipe report "
            "bits_per_byte."
        )
    return "loss"


def _require_same_flags(runs: Sequence[Outcome]) -> None:
    axes = set(runs[0].trial.point)
    if "preset" in axes:
        axes.update(*(run.trial.preset for run in runs))
    if not axes.isdisjoint(LIMITS):  # Setting one limit removes the other.
        axes.update(LIMITS)
    # An automatic default may follow an axis, so it counts as the value that asked for it.
    saved = comparable_flags(runs)
    saved = [own | run.record.get("automatic", {}) for run, own in zip(runs, saved, strict=True)]
    names = [name for name in table.differing(saved) if name not in axes]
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
