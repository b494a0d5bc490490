"""A command to run elsewhere, and all that it needs there."""

import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from common.base import console
from common.jobs import arguments, packages
from common.jobs.selection import Selection


@dataclass(frozen=True)
class Job:
    host: str
    python: str  # Empty, to have an environment built.
    max_send_gb: float
    words: Sequence[str]  # What follows `python`.
    identity: Sequence[str]  # Commands that agree in this are one job.
    script: Path  # The user's code.
    again: str  # The command that attaches to the job, or else resumes it.
    implied: Sequence[str] = ()  # Flags that the command stands for, such as its run folder.

    @property
    def key(self) -> str:
        return digest(*self.identity)


@dataclass(frozen=True)
class Plan:
    words: list[str]
    selection: Selection
    roots: set[str]  # Where the job's files may come back to.
    library: list[Path]  # Packages that are installed here, and go along as source.
    modules: set[str]  # Those that it imports from other packages.


def digest(*words: str) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:16]


def plan(job: Job, mirror: str, existing_there: Callable[[list[str]], list[str]]) -> Plan:
    selection, roots, words = Selection(), {os.getcwd()}, list(job.words)
    selection.add_project(os.getcwd())
    script = Path(os.path.abspath(job.script))
    sources, modules = packages.imports_of(script)
    library = _library(script)
    if not any(script.is_relative_to(package) for package in library):
        selection.add_named(str(script), is_data=True)
        if arguments.is_broad(str(script.parent)):
            for source in sources:
                if not source.is_relative_to(os.getcwd()):
                    selection.add_named(str(source))
        elif not script.is_relative_to(os.getcwd()):
            selection.add_project(str(script.parent))
            roots.add(str(script.parent))

    named = list(arguments.candidates([*job.words, *job.implied]))
    absent = [name.value for name in named if name.is_absolute and not os.path.exists(name.path)]
    theirs = existing_there(absent)
    for name in named:
        inputs = name.inputs()
        for path in inputs:
            selection.add_named(path, name.is_data)
        if inputs and not any(p in selection.files or p in selection.folders for p in inputs):
            continue  # It is left out, so it means that machine's own.
        if name.is_absolute and not inputs and (name.value in theirs or not name.can_be_written()):
            if name.flag in ("model_dir", "export_dir"):
                console.warn(f"{name.value} is a folder of {job.host} alone, and is not fetched.")
            continue
        if inputs or name.is_absolute or not Path(name.path).is_relative_to(os.getcwd()):
            roots |= {name.path}
        if name.existing_folder() != name.path or not inputs:
            selection.folders.add(name.existing_folder())
        if name.is_absolute and name.index < len(words):
            slash = "/" if name.value.endswith("/") else ""
            flag = words[name.index].removesuffix(name.value)
            words[name.index] = flag + mirror + name.path + slash
    return Plan(words, selection, roots, library, modules)


def _library(script: Path) -> list[Path]:
    """This project, so that both machines run one version, and the package of `-m PACKAGE.NAME`."""
    found = [packages.SOURCE / name for name in ("common", "recipes")]
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec and spec.parent and not script.is_relative_to(os.getcwd()):
        package = importlib.util.find_spec(spec.parent.partition(".")[0])
        found += map(Path, (package and package.submodule_search_locations) or ())
    return [path for path in dict.fromkeys(found) if path.is_dir()]
