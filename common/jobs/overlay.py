"""Chooses the snapshot of a job that is queued from this machine, and so can reach its disks.

Code and other small files are copied, so that a later edit does not reach a waiting job. Everything
else beside them becomes a link to the original, so data is read in place.
"""

import collections
import os
from collections.abc import Iterable, Iterator

from common.jobs import path_arguments, sensitive
from common.jobs.paths import folders_above, is_inside
from common.jobs.selection import Selection, is_clutter, is_environment

_LARGEST_COPY = 1_000_000  # In bytes.
_MOST_COPIES = 1000
_MOST_IN_A_FOLDER = 200  # A folder with more entries holds data.


def add(
    selection: Selection, script: str, sources: Iterable[str], named: Iterable[str], model_dir: str
) -> None:
    """`sources` are the script's modules, and `named` the paths among its arguments."""
    projects = {os.getcwd()}
    if not path_arguments.is_broad(folder := os.path.dirname(script)):
        projects.add(folder)
    small = list(_small_files_and_folders(projects, model_dir))
    wanted = [*sources, *filter(_is_small, [*named, *small])]
    selection.files.update(
        p for p in wanted if os.access(p, os.R_OK) and not sensitive.looks_secret(p)
    )
    if model_dir and not is_inside(os.getcwd(), model_dir):  # The job trains in the folder itself.
        selection.files = {path for path in selection.files if not is_inside(path, model_dir)}
        os.makedirs(model_dir, mode=0o700, exist_ok=True)  # It will hold parts of the data.

    holders = {os.getcwd(), *map(os.path.dirname, selection.files)}
    holders.update(filter(os.path.isdir, small))  # shutil.rmtree would refuse a link to one.
    selection.folders = {f for holder in holders for f in (holder, *folders_above(holder))}
    near = {*holders, *map(os.path.dirname, holders)}
    for folder in selection.folders:
        is_near = folder in near or any(is_inside(folder, project) for project in projects)
        for name in os.listdir(folder) if is_near and os.access(folder, os.R_OK) else ():
            path = os.path.join(folder, name)
            if not (selection.has(path) or name == "__pycache__"):
                selection.links[path] = path


def _is_small(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_COPY


def _small_files_and_folders(projects: Iterable[str], model_dir: str) -> Iterator[str]:
    """Walks the projects breadth first, so that the limit leaves out the deepest files."""
    pending, seen = collections.deque(projects), 0
    runs = {os.path.dirname(model_dir)}.difference(pending)  # Other jobs may be training there.
    while pending and seen < _MOST_COPIES:
        folder = pending.popleft()
        paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
        for path in (p for p in paths if not (is_clutter(p) or os.path.islink(p))):
            if seen < _MOST_COPIES and _is_small(path):
                seen += 1
                yield path
            elif path != model_dir and folder not in runs and _may_hold_code(path):
                seen += 1
                pending.append(path)
                yield path


def _may_hold_code(path: str) -> bool:
    if os.path.basename(path).startswith(".") or not os.path.isdir(path) or is_environment(path):
        return False
    if not os.access(path, os.R_OK | os.X_OK):
        return False
    names = os.listdir(path)
    return len(names) <= _MOST_IN_A_FOLDER and {"run.json", "sweep.json"}.isdisjoint(names)
