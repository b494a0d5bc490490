"""Trains a recipe once for each combination of flags, and ranks the runs on the validation data.

    python -m common.sweep RECIPE [flags]
    python -m common.sweep census --dropout=0 --dropout=0.3 --seed=1 --seed=2

RECIPE is a name, a module or a file, and the flags are that recipe's. A flag that is given several
times is an axis of the sweep. Each run gets a folder under --model_dir (default: runs/NAME-sweep),
and starts as soon as a GPU is free. The same command resumes the sweep. See docs/sweeps.md.
"""

import importlib.util
import os
import re
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from common.base import arguments, command, console, errors, privacy
from common.base.errors import UserError
from common.base.flags import Value, Values
from common.base.settings.run import RunSettings
from common.jobs import entry
from common.sweep import grid, ranking
from common.sweep.folder import SweepFolder
from common.sweep.runner import Runner


def main() -> None:
    console.tolerate_any_text()
    with errors.reported():
        if len(sys.argv) == 1 or arguments.wants_help(sys.argv[1:]):
            print(__doc__.strip())
        else:
            sys.exit(sweep(sys.argv[1], sys.argv[2:]))


def sweep(recipe: str, words: Sequence[str]) -> int:
    """Returns the exit status."""
    program, file = _find(recipe)
    entry.for_recipe(f"{file.stem}-sweep", file)
    settings, presets = _import_recipe(program, file)
    given = grid.read(settings, words)
    path = Path(str(_take(given, "model_dir") or f"runs/{file.stem}-sweep")).expanduser()
    if _take(given, "mode") not in (None, "train"):
        raise UserError("A sweep only trains. For other modes, run the recipe on one run folder.")
    clean = _take(given, "clean")
    _take(given, "run_on")
    given.pop("send", None)
    trials = grid.trials(given, presets)
    if len(trials) == 1:
        console.warn("no flag has several values, so this is one run. Try --seed=1 --seed=2.")

    # The logs hold samples of the data. Earlier runs may remember data that no flag names now.
    inputs = [value for values in given.values() for value in values if isinstance(value, str)]
    inputs += [*map(str, path.glob("*/run.json")), os.environ.get("RECIPES_RAW_DATA", "")]
    folder = SweepFolder(path, settings, file)
    with privacy.as_private_as(inputs, path), folder.opened():
        privacy.restrict([*path.glob("*.log"), path / "sweep.json"], privacy.mask_for(inputs, path))
        pending = folder.prepare(trials, bool(clean))
        done = f", of which {len(trials) - len(pending):,} finished earlier" * (pending != trials)
        console.say(f"Sweeping {console.count(len(trials), 'run')} in {path}{done}.")
        runner = Runner(program, folder)
        runner.run(pending)
        runs = folder.outcomes(trials, runner.failed)
    ranking.report(runs, path)
    if any(run.state != "finished" for run in runs):
        console.say(f"To run the rest: {command.to_resume()}")
    return 128 + runner.stopped_by if runner.stopped_by else int(bool(runner.failed))


def _find(recipe: str) -> tuple[list[str], Path]:
    """Returns the words after `python` that run the recipe, and its file."""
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


def _import_recipe(
    program: Sequence[str], file: Path
) -> tuple[type[RunSettings], Mapping[str, Values]]:
    """Returns its settings and presets, so that a mistyped flag is refused before any run."""
    names = {}
    if program[0] == "-m":
        names = vars(importlib.import_module(program[1]))
    elif b"__main__" in file.read_bytes():  # Without that guard, importing the file would run it.
        sys.path.insert(0, str(file.resolve().parent))
        names = runpy.run_path(str(file))
    declared = [getattr(names.get("recipe"), "settings", None), names.get("Settings")]
    for found in (*declared, *reversed(names.values())):
        if isinstance(found, type) and issubclass(found, RunSettings):
            return found, getattr(names.get("recipe"), "presets", {})
    raise UserError(
        f"{file} is not a recipe, so it has no --model_dir and no validation loss to rank by.\n"
        "docs/writing-a-recipe.md shows how to make it one."
    )


def _take(given: dict[str, list[Value]], name: str) -> Value | None:
    """Removes a flag that applies to the sweep as a whole, and returns its value."""
    values = given.pop(name, [])
    if len(values) > 1 and name != "clean":
        raise UserError(f"--{name} cannot be an axis. Give it once.")
    return values[-1] if values else None


if __name__ == "__main__":
    main()
