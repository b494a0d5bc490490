"""A sweep from start to end: its recipe, its runs and its table."""

import importlib.util
import os
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from common.base import command, console
from common.base.errors import UserError
from common.base.flags import Value
from common.base.settings.run import RunSettings
from common.jobs import entry
from common.sweep import grid, report
from common.sweep.grid import Trial
from common.sweep.record import SweepFolder
from common.sweep.runner import Runner

# The loss is for each token or each label, so these change its unit.
_CHANGE_THE_UNIT = {"vocab_size", "pretrained", "label", "task"}


def run(recipe: str, words: Sequence[str]) -> int:
    """Returns the exit status."""
    program, file = _find(recipe)
    entry.for_recipe(f"{file.stem}-sweep", file)
    given = grid.read(_settings_of(program, file), words)
    folder = SweepFolder(
        Path(str(_one(given, "model_dir") or f"runs/{file.stem}-sweep")).expanduser()
    )
    if _one(given, "mode") not in (None, "train"):
        raise UserError("A sweep trains. Use other modes on one of its run folders.")
    clean = _one(given, "clean")
    _one(given, "run_on")
    trials = grid.trials(given)
    if len(trials) == 1:
        console.warn("no flag has several values, so this is one run. Try --seed=1 --seed=2.")

    def write_hparams(trial: Trial) -> None:
        if results := folder.results(trial):
            report.write_hparams(folder.path / trial.name, trial, results)

    with folder.opened():
        if clean:
            folder.start_over(trials)
        pending = [trial for trial in trials if not folder.results(trial).get("finished")]
        done = f", of which {len(trials) - len(pending):,} finished earlier" * (pending != trials)
        console.say(f"Sweeping {console.count(len(trials), 'run')} in {folder.path}{done}.")
        runner = Runner(program, folder, write_hparams)
        runner.run(pending)
        rows = [_row(trial, folder, runner.failed) for trial in trials]
    print(report.table(rows), flush=True)
    _advise(rows, folder)
    return 128 + runner.stopped_by if runner.stopped_by else int(bool(runner.failed))


def _find(recipe: str) -> tuple[list[str], Path]:
    """What follows `python` to run it, and its file."""
    if os.path.isfile(recipe):
        return [recipe], Path(recipe)
    for module in (f"recipes.{recipe}", recipe) if re.fullmatch(r"\w+(\.\w+)*", recipe) else ():
        try:
            spec = importlib.util.find_spec(module)
        except (ImportError, ValueError):
            continue
        if spec and spec.has_location and spec.origin and not spec.submodule_search_locations:
            return ["-m", module], Path(spec.origin)
    raise UserError(
        f"There is no recipe {recipe}. Name it first, as in census, recipes.census or my_recipe.py."
    )


def _settings_of(program: Sequence[str], file: Path) -> type[RunSettings]:
    """Imports the recipe, so that a mistyped flag is refused once, and not by every run."""
    if program[0] == "-m":
        names = vars(importlib.import_module(program[1]))
    else:
        sys.path.insert(0, str(file.resolve().parent))
        if b"__main__" not in file.read_bytes():  # Importing it would run it.
            raise _no_recipe(file)
        names = runpy.run_path(str(file))
    declared = [getattr(names.get("recipe"), "settings", None), names.get("Settings")]
    for found in (*declared, *reversed(names.values())):
        if isinstance(found, type) and issubclass(found, RunSettings):
            return found
    raise _no_recipe(file)


def _no_recipe(file: Path) -> UserError:
    return UserError(
        f"{file} is not a recipe, so it has no --model_dir and no validation loss to rank by.\n"
        "docs/writing-a-recipe.md shows how to make it one."
    )


def _one(given: dict[str, list[Value]], name: str) -> Value | None:
    """Takes out a flag that is the sweep's own."""
    values = given.pop(name, [])
    if len(values) > 1 and name != "clean":
        raise UserError(f"--{name} cannot be an axis. Give it once.")
    return values[-1] if values else None


def _row(trial: Trial, folder: SweepFolder, failed: Sequence[Trial]) -> report.Row:
    results = folder.results(trial)
    state = "failed" if trial in failed else "finished" if results.get("finished") else "unfinished"
    return report.Row(trial, state, report.validation_scores(results))


def _advise(rows: Sequence[report.Row], folder: SweepFolder) -> None:
    scored = [row for row in report.ranked(rows) if "loss" in row.scores]
    if len({folder.fingerprint(row.trial) for row in scored}) > 1:
        console.warn("these runs read different data, so their losses do not compare.")
    elif units := _CHANGE_THE_UNIT & rows[0].trial.point.keys():
        console.warn(f"--{min(units)} changes what the loss measures. Compare by another column.")
    if scored:
        console.say(f"The best run is {folder.path / scored[0].trial.name}.")
    if any(row.state != "finished" for row in rows):
        console.say(f"To run the rest: {command.to_resume()}")
