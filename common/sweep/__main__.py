"""Trains a recipe or a script once for each combination of flags, and ranks the runs.

    python -m common.sweep RECIPE [flags]
    python -m common.sweep [flags] SCRIPT [ARGS]

    python -m common.sweep census --dropout=0 --dropout=0.3 --seed=1 --seed=2
    python -m common.sweep --gpus=2 train.py --lr=0.1 --lr=0.01

A flag that is given several times is an axis of the sweep. RECIPE is a name, a module or a file,
and the flags are that recipe's. The flags before SCRIPT are those of common.launch. In ARGS, write
an axis as --flag=value, and write {model_dir} for the run's own folder.

Each run gets a folder under --model_dir (default: runs/NAME-sweep), and starts as soon as a GPU is
free. The same command resumes the sweep, and --clean starts it over. See docs/sweeps.md.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from common.base import arguments, command, console, errors, flags, privacy, scheduler
from common.base.errors import UserError
from common.base.flags import Value
from common.base.settings.devices import JobSettings
from common.base.settings.run import RunSettings
from common.jobs import entry
from common.launch.command_line import LaunchSettings
from common.sweep import grid, program, report
from common.sweep.folder import SweepFolder
from common.sweep.grid import Trial
from common.sweep.runner import Runner


def main() -> None:
    console.tolerate_any_text()
    with errors.reported():
        if len(sys.argv) == 1 or arguments.wants_help(sys.argv[1:]):
            print(__doc__.strip())
        else:
            sys.exit(sweep(sys.argv[1:]))


def sweep(words: Sequence[str]) -> int:
    """Returns the exit status."""
    before, name, after = _split(words)
    swept = program.find(name)
    default_name = f"{swept.file.stem}-sweep"
    settings: type[flags.Flags]
    if swept.is_recipe:
        entry.for_recipe(default_name, swept.file, program.job_settings(swept))
        settings, presets = program.settings_and_presets(swept)
        given, script_arguments = grid.read(settings, [*before, *after]), []
    else:
        settings, presets = LaunchSettings, {}
        given, script_arguments = grid.read(settings, before), after
    path = Path(str(_take(given, "model_dir") or f"runs/{default_name}")).expanduser()
    if _take(given, "mode") not in (None, "train"):
        raise UserError("A sweep only trains. For other modes, run the recipe on one run folder.")
    clean = bool(given.pop("clean", [False])[-1]) and not scheduler.was_restarted(os.environ)
    _drop_job_flags(given, settings)
    trials = grid.trials(given, presets, script_arguments)
    if not swept.is_recipe:
        entry.for_launch(words[len(before) :], script=swept.file, model_dir=str(path))
    folder = SweepFolder(path, settings, swept)
    status = _run(trials, folder, clean)
    if not all(map(folder.is_finished, trials)):
        console.say(f"To run the rest: {_resume_command(swept, before, words[len(before) :])}")
    return status


def _run(trials: Sequence[Trial], folder: SweepFolder, clean: bool) -> int:
    if len(trials) == 1:
        console.warn("no flag has several values, so this is one run. Try --seed=1 --seed=2.")
    # The logs hold samples of the data. Earlier runs may remember data that no flag names now.
    path, inputs = folder.path, {value for trial in trials for value in trial.possible_paths}
    inputs |= {*map(str, path.glob("*/run.json")), os.environ.get("RECIPES_RAW_DATA", "")}
    with privacy.as_private_as(inputs, path) as mask, folder.opened():
        privacy.restrict([*path.glob("*.log"), path / "sweep.json"], mask)
        pending = folder.prepare(trials, clean)
        done = len(trials) - len(pending)
        earlier = f", of which {done:,} finished earlier" if done else ""
        console.say(f"Sweeping {console.count(len(trials), 'run')} in {path}{earlier}.")
        runner = Runner(folder)
        runner.run(pending)
        runs = folder.outcomes(trials, runner.failed)
    report.show(runs, folder.program.is_recipe)
    return 128 + runner.stopped_by if runner.stopped_by else int(bool(runner.failed))


def _resume_command(swept: program.Program, before: Sequence[str], rest: Sequence[str]) -> str:
    if swept.is_recipe:
        return command.to_resume()
    kept = [word for word in arguments.expanded(before) if arguments.flag_name(word) != "clean"]
    return command.with_flags(*kept, *rest)  # A --clean after the script is the script's own.


def _split(words: Sequence[str]) -> tuple[list[str], str, list[str]]:
    """Returns the flags before the recipe or script, its name, and the words after it."""
    kinds = {"flagfile": str, **grid.kinds(RunSettings), **grid.kinds(LaunchSettings)}
    index = 0
    while index < len(words) and words[index].startswith("-") and words[index] != "-m":
        kind = kinds.get(arguments.flag_name(words[index]), bool)
        index += 1 if kind is bool or "=" in words[index] else 2
    rest = words[index + 1 :] if "-m" in words[index : index + 1] else words[index:]
    if not rest:
        raise UserError("Name a recipe or a script: python -m common.sweep [flags] SCRIPT [ARGS]")
    return list(words[:index]), rest[0], list(rest[1:])


def _drop_job_flags(given: dict[str, list[Value]], settings: type[flags.Flags]) -> None:
    """The whole sweep is the job. A recipe may have replaced a flag, such as --env, by its own."""
    ours = flags.specs(settings)
    names = [name for name, spec in flags.specs(JobSettings).items() if ours[name] == spec]
    values = {name: _take(given, name) for name in names}
    JobSettings(**flags.from_keywords(JobSettings, values))  # This checks them.


def _take(given: dict[str, list[Value]], name: str) -> Value | None:
    """Removes a flag that applies to the sweep as a whole, and returns its value."""
    values = given.pop(name, [])
    if len(values) > 1:
        raise UserError(f"--{name} cannot be an axis. Give it once.")
    return values[0] if values else None


if __name__ == "__main__":
    main()
