"""A command to run on a remote host, and the files that it needs there."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from common.base import console
from common.base.errors import UserError
from common.jobs import consent, packages, path_arguments, sensitive, sync_state
from common.jobs.path_arguments import PathArgument
from common.jobs.selection import Reason, Selection, is_inside, shown


@dataclass(frozen=True)
class Job:
    host: str
    script: Path  # The user's code.
    words: Sequence[str]  # What follows `python`.
    identity: Sequence[str] = ()  # Two commands with the same identity are the same job.
    resume_command: str = ""  # It attaches to the job, or else resumes it.
    implied: Sequence[str] = ()  # Flags for paths that the command uses without naming them.
    send: Sequence[str] = ()
    max_send_gb: float = 1.0
    python: str = ""  # If this is empty, an environment is built.
    tf_version: str = ""  # If this is empty, that environment gets the version that runs here.

    @property
    def key(self) -> str:
        return sync_state.digest(*self.identity)


class Plan:
    """What to send for a job, and its command as the remote host runs it."""

    def __init__(self, job: Job, mirror: str, find_remote: Callable[[list[str]], list[str]]):
        """`find_remote` returns those of the given paths that the remote host has of its own."""
        self._job, self._mirror = job, mirror
        self.words = list(job.words)
        self.selection = Selection()
        self.roots = {os.getcwd()}  # The job's files are fetched from these paths only.
        self.python_path: list[str] = []
        self.modules: set[str] = set()  # The third-party modules that the script imports.

        arguments = list(path_arguments.find([*job.words, *job.implied]))
        for argument in arguments:
            if argument.inputs() and sensitive.is_named_as_secret(argument.flag, argument.path):
                self.selection.forbid(argument.path)
        self._add_send_flags()
        self._add_code()
        absent = [a.value for a in arguments if a.is_absolute and not os.path.exists(a.path)]
        remote_paths = find_remote(absent)
        for argument in arguments:
            self._add_argument(argument, exists_remotely=argument.value in remote_paths)

    def _add_send_flags(self) -> None:
        paths = {pattern: path_arguments.absolute(pattern) for pattern in self._job.send if pattern}
        for path in paths.values():
            self.selection.allow(path)
        for pattern, path in paths.items():
            if os.path.exists(path):
                self.selection.add_named(path)
                self.roots.add(path)
            elif not self.selection.add_matches(os.path.expanduser(pattern)):
                raise UserError(
                    f"--send={pattern} matches no file. A pattern starts from the working folder, "
                    "and **/ matches any folder below it."
                )

    def _add_code(self) -> None:
        selection, script = self.selection, os.path.abspath(self._job.script)
        folder, is_in_project = os.path.dirname(script), is_inside(script, os.getcwd())
        selection.add_project(os.getcwd())
        library = _library(is_in_project)
        for package in library:
            selection.add_package(package)
        is_added = is_in_project or any(is_inside(script, package) for package in library)
        if not (is_added or path_arguments.is_broad(folder)):
            selection.add_project(folder)
            self.roots.add(folder)

        selection.add_named(script)
        self._require(script, "The script")
        sources, self.modules = packages.imports_of(Path(script))
        for source in map(str, sources):
            selection.add_named(source, boundary=folder)

        inherited = map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(":")))
        folders = [*filter(selection.has, inherited), *map(os.path.dirname, library)]
        self.python_path = [self._mirror + path for path in dict.fromkeys(folders)]

    def _add_argument(self, argument: PathArgument, exists_remotely: bool) -> None:
        selection, path = self.selection, argument.path
        inputs = argument.inputs()
        for each in inputs:
            selection.add_named(each, boundary=path if each == path else os.path.dirname(path))
        if argument.is_pattern:
            inputs = selection.add_matches(os.path.expanduser(argument.value))
        elif inputs and argument.is_data:
            self._require(path, "The data in")
        if inputs and not any(map(selection.has, inputs)):
            return  # It is held back, so the argument means the remote host's own file.
        if (
            argument.is_absolute
            and not inputs
            and (exists_remotely or not argument.can_be_written())
        ):
            if argument.flag in ("model_dir", "export_dir"):
                console.warn(f"{argument.value} is only on {self._job.host}, and is not fetched.")
            return

        if inputs or argument.is_absolute or not is_inside(os.path.realpath(path), os.getcwd()):
            self.roots.add(path)
        if argument.existing_folder() != path or not inputs:
            selection.folders.add(argument.existing_folder())
        if argument.is_absolute and argument.index < len(self.words):
            flag = self.words[argument.index].removesuffix(argument.value)
            slash = "/" if argument.value.endswith("/") else ""
            self.words[argument.index] = flag + self._mirror + path + slash

    def _require(self, path: str, what: str) -> None:
        """Stops if a file that the job cannot do without is held back."""
        if path in self.selection.left_out(Reason.SECRET):
            raise UserError(
                f"{what} {shown(path)} looks like a secret, or has a key or a password in it, so "
                f"nothing was sent to {self._job.host}.\nTake the secret out, or send it "
                f"as it is with {consent.send_flag(shown(path))}"
            )


def _library(script_is_in_project: bool) -> list[str]:
    """The packages that are sent as source, so that both machines run the same version.

    They are this project's, and PACKAGE if the command is `python -m PACKAGE.NAME`.
    """
    found = [str(packages.SOURCE / name) for name in ("common", "recipes")]
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if spec and spec.parent and not script_is_in_project:
        package = importlib.util.find_spec(spec.parent.partition(".")[0])
        found += (package and package.submodule_search_locations) or ()
    return [path for path in dict.fromkeys(found) if os.path.isdir(path)]
