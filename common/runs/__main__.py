"""Lists run folders with their state, their validation scores and the flags that differ.

    python -m common.runs [FOLDER ...] [--json]

Each FOLDER is a run folder, or is searched for them. The default is runs. There is one table for
each recipe or script. --json prints a list with one object for each run. See docs/sweeps.md.
"""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common.base import arguments, console, errors
from common.base.errors import UserError
from common.runs import table
from common.runs.stored import StoredRun, comparable_flags


class Row(NamedTuple):
    run: str
    program: str
    state: str
    step: int | None
    validation: dict[str, float]
    flags: dict[str, object]  # Only those that differ among the runs of this program.


def main() -> None:
    console.tolerate_any_text()
    with errors.reported():
        if arguments.wants_help(sys.argv[1:]):
            print(__doc__.strip())
        else:
            list_runs(sys.argv[1:])


def list_runs(words: Sequence[str]) -> None:
    folders = [word for word in words if word != "--json"]
    for word in folders:
        if word.startswith("-"):
            raise UserError(f"There is no flag {word}. Give only folders, and --json.")
        if not os.path.isdir(word):
            raise UserError(f"{word} is not a folder. Name a run folder, or one that holds some.")
    by_program: dict[str, list[StoredRun]] = {}
    for run in map(StoredRun.read, _find(folders or ["runs"])):
        by_program.setdefault(run.program, []).append(run)
    groups = [_compare(runs) for runs in by_program.values()]
    if "--json" in words:
        print(json.dumps([row._asdict() for rows in groups for row in rows], indent=2))
    elif groups:
        print("\n\n".join(map(_table, groups)))
    else:
        console.say(f"There are no run folders in {', '.join(folders or ['runs'])}.")


def _find(folders: Sequence[str]) -> Iterator[Path]:
    """Yields each run folder once, however many names and links lead to it."""
    seen = set()
    for folder in folders:
        for path, subfolders, files in os.walk(folder, followlinks=True):
            is_new, is_run = os.path.realpath(path) not in seen, "run.json" in files
            seen.add(os.path.realpath(path))
            visible = sorted(name for name in subfolders if not name.startswith("."))
            subfolders[:] = visible if is_new and not is_run else []
            if is_new and is_run:
                yield Path(path)


def _compare(runs: Sequence[StoredRun]) -> list[Row]:
    """The runs must be of one recipe or script."""
    program = runs[0].program
    if not program:
        return [Row(str(run.path), "", "unreadable", None, {}, {}) for run in runs]
    flags = comparable_flags(runs)
    names = table.differing(flags)
    data = {run.record.get("fingerprint") for run in runs}
    rows = {run.validation_rows for run in runs if run.scores} - {None}
    if len(data) > 1 or len(rows) > 1:
        console.warn(f"the runs of {program} were not all validated on the same data.")
    return [
        Row(str(run.path), program, *run.progress(), {n: own[n] for n in names if n in own})
        for run, own in zip(runs, flags, strict=True)
    ]


def _table(rows: Sequence[Row]) -> str:
    scores = table.keys_of(row.validation for row in rows)
    flags = table.keys_of(row.flags for row in rows)
    header = ["run", "program", "state", "step", *(f"val_{name}" for name in scores), *flags]
    lines: list[Sequence[object]] = [header]
    for row in rows:
        numbers = [table.score(row.validation.get(name)) for name in scores]
        start = [row.run, row.program or None, row.state, row.step]
        lines.append([*start, *numbers, *map(row.flags.get, flags)])
    return table.formatted(lines)


if __name__ == "__main__":
    main()
