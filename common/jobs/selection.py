"""Which files go to the other machine, and which stay."""

import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from common.jobs import sensitive

SUPERSEDED = ".superseded"  # In a run folder: the files of a run that was started over.
_CLUTTER = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".DS_Store", ".lock"}
_CLUTTER |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", SUPERSEDED}
_ENVIRONMENTS = {".venv", "venv", ".tox", ".nox", ".pixi", "node_modules", "site-packages"}

SECRET, IGNORED, ENVIRONMENT = "look like secrets", "ignored by git", "environments"
UNREADABLE = "unreadable"


class Selection:
    def __init__(self) -> None:
        self.files: set[str] = set()
        self.folders: set[str] = set()
        self._left_out: dict[str, str] = {}  # Path -> why.

    def add_project(self, folder: str) -> None:
        """A folder of code, less what git ignores."""
        self._walk(folder, _ignored_in(folder), uses_git=True)

    def add_named(self, path: str, is_data: bool = False) -> None:
        """What a flag names, whatever git says. A data file is sent whatever it is called, too."""
        if is_data and os.path.isfile(path):
            self.files.add(path)
        elif sensitive.is_in_secret_folder(path):
            self._left_out[path] = SECRET
        else:
            self._add(path, set(), uses_git=False, above=())

    def left_out(self) -> dict[str, list[str]]:
        """The paths, by reason."""
        reasons = defaultdict(list)
        for path, why in sorted(self._left_out.items()):
            if path not in self.files and path not in self.folders:
                reasons[why].append(path)
        return reasons

    def _add(self, path: str, ignored: set[str], uses_git: bool, above: Collection[str]) -> None:
        name, is_folder = os.path.basename(path), os.path.isdir(path)
        if name in _CLUTTER or not (is_folder or os.path.isfile(path)):
            return
        if is_folder and _is_environment(path):
            self._left_out[path] = ENVIRONMENT
        elif sensitive.looks_secret(path):
            self._left_out[path] = SECRET
        elif not os.access(path, os.R_OK):
            self._left_out[path] = UNREADABLE
        elif path in ignored and not (is_folder and not os.listdir(path)):
            self._left_out[path] = IGNORED
        elif is_folder:
            if uses_git and os.path.exists(f"{path}/.git"):
                ignored = _ignored_in(path)
            self._walk(path, ignored, uses_git, above)
        else:
            self.files.add(path)

    def _walk(
        self, folder: str, ignored: set[str], uses_git: bool, above: Collection[str] = ()
    ) -> None:
        """Links are followed, as what they lead to is not on the other machine."""
        real = os.path.realpath(folder)
        if any(Path(parent).is_relative_to(real) for parent in above):  # A loop.
            return
        self.folders.add(folder)
        is_home = real == os.path.realpath(Path.home())
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            if is_home and name.startswith("."):
                self._left_out[path] = SECRET
            else:
                self._add(path, ignored, uses_git, (*above, real))


def _is_environment(folder: str) -> bool:
    marks = ("pyvenv.cfg", "conda-meta")
    return os.path.basename(folder) in _ENVIRONMENTS or any(
        os.path.exists(f"{folder}/{mark}") for mark in marks
    )


def _ignored_in(folder: str) -> set[str]:
    if not shutil.which("git"):
        return set()
    listing = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    done = subprocess.run(["git", *listing], cwd=folder, capture_output=True)
    if done.returncode or b"./" in done.stdout.split(b"\0"):
        # It is in no repository, or in one that ignores all of it. Its own .gitignore still counts.
        with tempfile.TemporaryDirectory() as empty:
            subprocess.run(["git", "init", "--bare", empty], capture_output=True, check=True)
            git = ["git", f"--git-dir={empty}", "--work-tree=."]
            done = subprocess.run([*git, *listing], cwd=folder, capture_output=True)
    names = map(os.fsdecode, filter(None, done.stdout.split(b"\0")))
    return {os.path.normpath(os.path.join(folder, name)) for name in names}
