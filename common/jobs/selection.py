"""Decides which files are sent to the remote host.

A file is sent only for a reason: it is source code, git tracks it, the command names it, or the
user has agreed. Even then it is held back if it looks like a secret, unless --send names that file.
"""

import enum
import glob
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from common.jobs import sensitive
from common.jobs.paths import is_inside

SUPERSEDED = ".superseded"  # In a run folder, this holds the files of a run that was started over.
STAGING = ".fetched-"  # The name of a folder that files are being fetched into starts with this.

_SOURCE_SUFFIXES = {".py", ".pyi", ".pyx", ".pxd", ".sh", ".proto", ".html", ".css", ".js"}
_SOURCE_SUFFIXES |= {".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh"}
_SOURCE_NAMES = {"pyproject.toml", "setup.cfg", "requirements.txt", "Makefile", ".gitignore"}
_CLUTTER = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".DS_Store", ".lock"}
_CLUTTER |= {".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", SUPERSEDED}
_ENVIRONMENTS = {".venv", "venv", ".tox", ".nox", ".pixi", "node_modules", "site-packages"}


class Reason(enum.Enum):
    """Why a path is not sent."""

    SECRET = "look like secrets"
    LINK = "links that lead out of the project"
    IGNORED = "ignored by git"
    ENVIRONMENT = "environments"
    UNREADABLE = "unreadable"
    UNTRACKED = "not source code, not tracked by git, and not named by an argument"


@dataclass(frozen=True)
class _Git:
    """What git says of a folder. The paths have their links resolved."""

    tracked: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)


class Selection:
    """All paths are absolute."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.folders: set[str] = set()  # These are created there, even if they stay empty.
        self.links: dict[str, str] = {}  # Each link to make there, with its text.
        self._left_out: dict[str, Reason] = {}
        self._inner_links: set[str] = set()  # Each is sent only if what it leads to is.
        self._allowed: set[str] = set()
        self._forbidden: set[str] = set()

    def allow(self, path: str) -> None:
        """Exempts this very path, not the files inside it, from the checks of `add_named`."""
        self._allowed.add(os.path.realpath(path))

    def forbid(self, path: str) -> None:
        """Treats this as a secret whatever it looks like. Call it before adding anything."""
        self._forbidden.add(os.path.realpath(path))

    def add_project(self, folder: str) -> None:
        """Adds the source code in a folder, and the files that git tracks there."""
        self._walk(folder, folder, _ask_git(folder), ())

    def add_package(self, folder: str) -> None:
        """Adds a Python package: all of an installed one, or else its code and tracked files."""
        if {"site-packages", "dist-packages"}.intersection(folder.split("/")):
            return self.add_named(folder)
        undecided = set(self.left_out(Reason.UNTRACKED))
        self.add_project(folder)
        for path in set(self.left_out(Reason.UNTRACKED)) - undecided:  # They are not asked about.
            del self._left_out[path]

    def add_named(self, path: str, boundary: str = "") -> None:
        """Adds a file or a whole folder, whatever git says.

        Links are followed only within the working folder and `boundary`, which is by default the
        path itself. So naming a link adds what it leads to.
        """
        self._add(path, boundary or path, None, ())

    def add_matches(self, pattern: str) -> list[str]:
        """Adds what a glob pattern matches, and returns those paths."""
        fixed = next(p for p in Path(pattern).parents if not glob.has_magic(str(p)))
        matches = [os.path.abspath(path) for path in glob.glob(pattern, recursive=True)]
        for path in matches:
            self.add_named(path, boundary=str(fixed))
        return matches

    def keep_inner_links(self) -> None:
        """A link to another selected path stays a link. Other links are sent as copies."""
        for path in filter(os.path.islink, sorted(self.files | self.folders | self._inner_links)):
            real, folder = os.path.realpath(path), os.path.dirname(path)
            if self.has(real) and folder == os.path.realpath(folder):
                below = self.files | self.folders if os.path.isdir(path) else [path]
                inside = {each for each in below if is_inside(each, path)}
                if all(self.has(real + each.removeprefix(path)) for each in inside):
                    self.links[path] = os.path.relpath(real, folder)
                    self.files -= inside
                    self.folders -= inside

    def left_out(self, reason: Reason) -> list[str]:
        paths = (path for path, why in self._left_out.items() if why is reason)
        return sorted(path for path in paths if not self.has(path))

    def has(self, path: str) -> bool:
        return path in self.files or path in self.folders

    def _add(self, path: str, boundary: str, git: _Git | None, above: tuple[str, ...]) -> None:
        """`git` is None where everything is wanted. `above` holds the folders being walked."""
        is_folder = os.path.isdir(path)
        if is_clutter(path) or not (is_folder or os.path.isfile(path)):
            return
        reason = self._reason_to_leave_out(path, boundary, git)
        is_inner = git and os.path.islink(path) and is_inside(os.path.realpath(path), boundary)
        if is_inner and reason in (None, Reason.UNTRACKED):
            self._inner_links.add(path)
        elif reason:
            self._left_out[path] = reason
        elif is_folder:
            is_repository = git and os.path.exists(f"{path}/.git")
            self._walk(path, boundary, _ask_git(path) if is_repository else git, above)
        else:
            self.files.add(path)

    def _reason_to_leave_out(self, path: str, boundary: str, git: _Git | None) -> Reason | None:
        real, is_folder = os.path.realpath(path), os.path.isdir(path)
        if real in self._allowed and os.access(path, os.R_OK) and not git:
            return None
        if is_folder and is_environment(path):
            return Reason.ENVIRONMENT
        if not (is_inside(real, os.getcwd()) or is_inside(real, os.path.realpath(boundary))):
            return Reason.LINK
        if not os.access(path, os.R_OK):
            return Reason.UNREADABLE
        if git and real in git.ignored and not (is_folder and not os.listdir(path)):
            return Reason.IGNORED
        if any(is_inside(real, other) for other in self._forbidden) or sensitive.looks_secret(path):
            return Reason.SECRET
        if git and not (is_folder or _is_source(real) or real in git.tracked):
            return Reason.UNTRACKED
        return None

    def _walk(self, folder: str, boundary: str, git: _Git | None, above: tuple[str, ...]) -> None:
        real = os.path.realpath(folder)
        if any(is_inside(parent, real) for parent in above):  # A link has made a loop.
            return
        self.folders.add(folder)
        is_home = real == os.path.realpath(Path.home())
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            if is_home and name.startswith("."):
                self._left_out[path] = Reason.SECRET
            else:
                self._add(path, boundary, git, (*above, real))


def is_clutter(path: str) -> bool:
    name = os.path.basename(path)
    return name in _CLUTTER or name.startswith(STAGING)


def _is_source(path: str) -> bool:
    return os.path.splitext(path)[1] in _SOURCE_SUFFIXES or os.path.basename(path) in _SOURCE_NAMES


def is_environment(folder: str) -> bool:
    return os.path.basename(folder) in _ENVIRONMENTS or any(
        os.path.exists(f"{folder}/{marker}") for marker in ("pyvenv.cfg", "conda-meta")
    )


def _ask_git(folder: str) -> _Git:
    if not shutil.which("git"):
        return _Git()
    folder = os.path.realpath(folder)
    list_ignored = ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    ignored = _git_paths(folder, *list_ignored)
    if ignored is not None and folder not in ignored:
        return _Git(_git_paths(folder, "ls-files", "-z") or set(), ignored)
    # The folder is in no repository, or in one that ignores all of it. Its .gitignore still counts.
    with tempfile.TemporaryDirectory() as empty:
        subprocess.run(["git", "init", "--bare", empty], capture_output=True, check=True)
        ignored = _git_paths(folder, f"--git-dir={empty}", "--work-tree=.", *list_ignored)
    return _Git(ignored=ignored or set())


def _git_paths(folder: str, *arguments: str) -> set[str] | None:
    """Returns None if git fails."""
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    names = map(os.fsdecode, filter(None, done.stdout.split(b"\0")))
    return None if done.returncode else {os.path.normpath(f"{folder}/{name}") for name in names}
