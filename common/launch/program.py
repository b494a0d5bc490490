"""Runs a script as `python FILE` or `python -m MODULE` would, inside this process.

`runpy` is not enough. It leaves the file's folder off `sys.path`, removes `__main__`
before exit handlers run, and appears in tracebacks.
"""

import builtins
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from common.base import console
from common.base.errors import UserError
from common.launch import imports


class Program:
    def __init__(self, words: Sequence[str]):
        """`words` are what would follow `python`."""
        self._spec = _find_module(words[1]) if words[0] == "-m" else None
        self._argv = [str(self._spec.origin), *words[2:]] if self._spec else list(words)
        self.arguments = self._argv[1:]
        self.path = Path(os.path.abspath(self._argv[0]))
        self.title = " ".join(words[:2]) if self._spec else words[0]
        self.name = words[1].rpartition(".")[2] if self._spec else self.path.stem
        # The first entry of the script's `sys.path`.
        self.folder = Path.cwd() if self._spec else self.path.resolve().parent
        if self.path.suffix == ".ipynb":
            raise UserError(
                f"{self.title} is a notebook. Put this in its first cell, and run it as usual:\n"
                "  from common import devices; devices.setup()"
            )
        try:
            self.source = self.path.read_bytes()
        except OSError as error:
            raise UserError(
                f"Cannot read the script {self.title}: {error.strerror}.\n"
                "Give the path of a Python file, after the launcher's flags."
            ) from None

    def run(self) -> None:
        main, path = ModuleType("__main__"), str(self.path)
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins)
        sys.modules["__main__"] = main
        sys.argv = self._argv
        sys.path[: 0 if sys.flags.safe_path else 1] = [str(self.folder)]
        imports.yield_package_name(str(self.folder))
        try:
            if self._spec:
                vars(main).update(__spec__=self._spec, __package__=self._spec.parent)
                if self._spec.parent:
                    __import__(self._spec.parent)
            exec(compile(self.source, path, "exec", dont_inherit=True), vars(main))
        except UserError as error:
            console.say(f"Error: {error}")
            sys.exit(1)
        except BaseException as error:
            _report_only(_without_ours(error.__traceback__))
            raise


def _find_module(name: str) -> ModuleSpec:
    """Imports none of its packages, which may start TensorFlow before the GPUs are claimed."""
    top, *inner = name.split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    for part in inner:
        spec = _submodule(spec, part)
    if spec and spec.submodule_search_locations is not None:
        spec = _submodule(spec, "__main__")
    if not (spec and spec.has_location):
        raise UserError(
            f"Cannot run -m {name}: there is no such module, or it is a package without a "
            "__main__.py.\nGive a dotted name without .py, from the folder that holds its package."
        )
    return spec


def _submodule(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    if not (package and package.submodule_search_locations):
        return None
    # Given a dotted name, PathFinder would need the parent of a namespace package to be imported.
    if spec := PathFinder.find_spec(name, list(package.submodule_search_locations)):
        spec.name = f"{package.name}.{name}"
    return spec


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    entries = []
    while frames:
        if Path(__file__).parent not in Path(frames.tb_frame.f_code.co_filename).parents:
            entries.append(frames)
        frames = frames.tb_next
    for entry in reversed(entries):
        frames = TracebackType(frames, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return frames


def _report_only(frames: TracebackType | None) -> None:
    """Sets the frames to print. Python still ends the process, so Ctrl-C keeps its exit status."""
    report = sys.excepthook
    sys.excepthook = lambda kind, error, _: report(kind, error.with_traceback(frames), frames)
