"""A command to run as a job, and the files that it needs."""

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from common.base import console
from common.base.errors import UserError
from common.jobs import consent, overlay, packages, path_arguments, sensitive
from common.jobs.path_arguments import PathArgument
from common.jobs.paths import is_inside, shown
from common.jobs.selection import Reason, Selection


@dataclass(frozen=True)
class Job:
    host: str  # This is empty for a job that is queued from this machine.
    script: Path  # The user's code.
    words: Sequence[str]  # What follows `python`.
    key: str = ""  # Two commands with the same key are the same job.
    name: str = ""  # If this is empty, the job is named after its script.
    resume_command: str = ""  # It attaches to the job, or else resumes it.
    model_dir: str = ""  # The absolute path of the folder that the command trains in, if any.
    starts_over: bool = False  # Whether the command has --clean.
    implied: Sequence[str] = ()  # Flags for paths that the command uses without naming them.
    send: Sequence[str] = ()
    max_send_gb: float = 1.0
    python: str = ""  # If this is empty, an environment is built.
    tf_version: str = ""  # If this is empty, that environment gets the version that runs here.
    variables: Mapping[str, str] = field(default_factory=dict)
    detach: bool = False
    submit_options: list[str] | None = None  # With None, the job is not queued.
    gpus: int | None = 0  # The number to ask the scheduler for, or None for --gpus=auto.


class Plan:
    """What goes into a job's snapshot, and its command as it runs there."""

    def __init__(self, job: Job, root: str, find_remote: Callable[[list[str]], list[str]]):
        """`root` is the snapshot. `find_remote` picks the paths that the host has of its own."""
        self.job, self._root = job, root
        self.words = list(job.words)
        self.selection = Selection()
        self.roots = {os.getcwd()}  # The job's files are fetched from these paths only.
        self._script = os.path.abspath(job.script)
        self._library = _library(is_inside(self._script, os.getcwd()))
        command = [*job.words, *map("=".join, job.variables.items())]
        sources, self.modules = packages.imports_of(Path(self._script), command)
        self._sources = list(map(str, sources))

        arguments = list(path_arguments.find([*job.words, *job.implied]))
        self.data_paths = [argument.path for argument in arguments if argument.is_data]
        if job.host:
            self._plan_for_another_host(arguments, find_remote)
        else:
            self._plan_for_this_host(arguments)
        given = job.variables.get("PYTHONPATH", os.getenv("PYTHONPATH", ""))
        inherited = filter(self.selection.has, map(os.path.abspath, filter(None, given.split(":"))))
        folders = dict.fromkeys([*inherited, *map(os.path.dirname, self._library)])
        own = [job.variables["PYTHONPATH"]] if "PYTHONPATH" in job.variables else []
        self.python_path = [*(root + path for path in folders), *own]

    def _plan_for_this_host(self, arguments: Sequence[PathArgument]) -> None:
        """Nothing leaves this machine, so the job may see every file, and no question is asked."""
        for package in self._library:
            self.selection.add_package(package)
        named = [argument.path for argument in arguments if not argument.is_data]
        overlay.add(self.selection, self._script, self._sources, named, self.job.model_dir)
        self.roots = {"/"}
        for argument in arguments:
            if argument.is_absolute and argument.path in self.selection.files:
                self._replace(argument, self._root + argument.path)
            elif argument.value.startswith("../") and argument.path not in self.selection.files:
                self._replace(argument, argument.path)

    def _plan_for_another_host(
        self, arguments: Sequence[PathArgument], find_remote: Callable[[list[str]], list[str]]
    ) -> None:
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
        paths = {pattern: path_arguments.absolute(pattern) for pattern in self.job.send if pattern}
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
        selection, script, library = self.selection, self._script, self._library
        folder, is_in_project = os.path.dirname(script), is_inside(script, os.getcwd())
        selection.add_project(os.getcwd())
        for package in library:
            selection.add_package(package)
        for data in packages.SOURCE.glob("common/**/*.tsv"):  # A downloaded copy has no git.
            selection.add_named(str(data))
        is_added = is_in_project or any(is_inside(script, package) for package in library)
        if not (is_added or path_arguments.is_broad(folder)):
            selection.add_project(folder)
            self.roots.add(folder)

        selection.add_named(script)
        self._require(script, "The script")
        for source in self._sources:
            selection.add_named(source, boundary=folder)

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
                console.warn(f"{argument.value} is only on {self.job.host}, and is not fetched.")
            return

        if inputs or argument.is_absolute or not is_inside(os.path.realpath(path), os.getcwd()):
            self.roots.add(path)
        if argument.existing_folder() != path or not inputs:
            selection.folders.add(argument.existing_folder())
        if argument.is_absolute:
            self._replace(argument, self._root + path)

    def _replace(self, argument: PathArgument, path: str) -> None:
        if argument.index < len(self.words):
            flag = self.words[argument.index].removesuffix(argument.value)
            self.words[argument.index] = flag + path + ("/" if argument.value.endswith("/") else "")

    def _require(self, path: str, what: str) -> None:
        """Stops if a file that the job cannot do without is held back."""
        if path in self.selection.left_out(Reason.SECRET):
            raise UserError(
                f"{what} {shown(path)} looks like a secret, or has a key or a password in it, so "
                f"nothing was sent to {self.job.host}.\nTake the secret out, or send it "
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
