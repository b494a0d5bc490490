"""Prints a sweep's table, with the best run first. No test score is shown."""

import math
from collections.abc import Sequence

from common.base import console
from common.runs import table
from common.runs.stored import finite
from common.sweep import ranking
from common.sweep.ranking import Outcome


def show(runs: Sequence[Outcome], is_recipe: bool) -> None:
    """Prints the table, and names the best run or the reason that there is none."""
    by_training = not is_recipe and not any(run.results.get("validation") for run in runs)
    prefix = "train_" if by_training else "val_"
    scores = {}
    for run in runs:
        own = finite(run.results.get("train")) if by_training else run.scores
        scores[run.path] = {prefix + name: value for name, value in own.items()}
    scored = [run for run in runs if f"{prefix}loss" in scores[run.path]]

    ranked = []
    try:
        if scored:
            compare = ranking.of_recipes if is_recipe else ranking.of_scripts
            measure, values = compare(scored)
            for run, value in zip(scored, values, strict=True):
                scores[run.path] = {measure: value} | scores[run.path]
            ranked = sorted(scored, key=lambda run: scores[run.path][measure])
    except ranking.NotComparable as reason:
        console.warn(f"the runs are not ranked, because {reason}")

    ranks = {run.path: rank for rank, run in enumerate(ranked, 1)}
    names = table.keys_of(scores[run.path] for run in [*ranked, *runs]) or ["val_loss"]
    lines: list[Sequence[object]] = [["rank", *runs[0].trial.point, *names, "state", "run"]]
    for run in sorted(runs, key=lambda run: ranks.get(run.path, math.inf)):
        numbers = [table.score(scores[run.path].get(name)) for name in names]
        point = run.trial.point.values()
        lines.append([ranks.get(run.path), *point, *numbers, run.state, run.trial.name])
    print(table.formatted(lines), flush=True)

    finished = (run for run in runs if run.state == "finished")
    if unscored := [run for run in finished if f"{prefix}loss" not in scores[run.path]]:
        advice = "If the data is too small to hold any out by default, pass --hold_out=always."
        console.warn(
            f"{console.count(len(unscored), 'run')} could not be ranked for lack of a finite loss "
            f"on held-out validation data, including {unscored[0].trial.name}. "
            + (advice if is_recipe else "A script is ranked by what its last Keras `fit` reports.")
        )
    if ranked:
        so_far = " so far" if any(run.state == "unfinished" for run in runs) else ""
        console.say(f"The best run{so_far}, by {measure}, is {ranked[0].path}.")
