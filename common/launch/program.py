"""Runs a file as `python FILE` would, inside this process.

`runpy.run_path` is not enough. It leaves the file's folder off `sys.path`, removes `__main__`
before exit handlers run, and appears in tracebacks.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from common.base import console
from common.base.errors import UserError
from common.launch import imports


class Program:
    def __init__(self, argv: Sequence[str]):
        self._argv = list(argv)
        self._path = os.path.abspath(argv[0])
        if self._path.endswith(".ipynb"):
            raise UserError(
                f"{argv[0]} is a notebook. Put this in its first cell, and run it as usual:\n"
                "  from common import devices; devices.setup()"
            )
        try:
            self.source = Path(self._path).read_bytes()
        except OSError as error:
            raise UserError(
                f"Cannot read the script {argv[0]}: {error.strerror}.\n"
                "Give the path of a Python file, after the launcher's flags."
            ) from None

    def run(self) -> None:
        main = ModuleType("__main__")
        loader = SourceFileLoader("__main__", self._path)
        vars(main).update(__file__=self._path, __loader__=loader, __builtins__=builtins)
        sys.modules["__main__"] = main
        sys.argv = self._argv
        folder = os.path.dirname(os.path.realpath(self._path))
        sys.path[: 0 if sys.flags.safe_path else 1] = [folder]
        imports.yield_package_name(folder)
        try:
            exec(compile(self.source, self._path, "exec", dont_inherit=True), vars(main))
        except UserError as error:
            console.say(f"Error: {error}")
            sys.exit(1)
        except BaseException as error:
            _report_only(_without_ours(error.__traceback__))
            raise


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
