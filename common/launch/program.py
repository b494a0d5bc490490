"""Runs a file as `python FILE` would, inside this process.

`runpy.run_path` would not do: it leaves the file's folder off `sys.path`, takes `__main__` away
before exit handlers run, and shows in tracebacks.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from common.base import console
from common.base.errors import UserError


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
                "Give the path of a Python file, after the device flags."
            ) from None

    def run(self) -> None:
        main = ModuleType("__main__")
        loader = SourceFileLoader("__main__", self._path)
        vars(main).update(__file__=self._path, __loader__=loader, __builtins__=builtins)
        sys.modules["__main__"] = main
        sys.argv = self._argv
        folder = os.path.dirname(os.path.realpath(self._path))
        sys.path[: 0 if sys.flags.safe_path else 1] = [folder]
        _give_up_our_name(folder)
        try:
            exec(compile(self.source, self._path, "exec", dont_inherit=True), vars(main))
        except UserError as error:
            console.say(f"Error: {error}")
            sys.exit(1)
        except BaseException as error:
            _report_only(_without_ours(error.__traceback__))
            raise


def _give_up_our_name(folder: str) -> None:
    """Many projects have a `common` of their own. Ours has imported all that it needs by now."""
    theirs = PathFinder.find_spec("common", [folder])
    if not theirs or theirs.origin == sys.modules["common"].__file__:
        return
    if not theirs.origin and not any(Path(folder, "common").rglob("*.py")):
        return  # A folder of data.
    for name in [name for name in sys.modules if name.partition(".")[0] == "common"]:
        del sys.modules[name]


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    entries = []
    while frames:
        if Path(frames.tb_frame.f_code.co_filename).parent != Path(__file__).parent:
            entries.append(frames)
        frames = frames.tb_next
    for entry in reversed(entries):
        frames = TracebackType(frames, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return frames


def _report_only(frames: TracebackType | None) -> None:
    """Python itself still ends the process, so that Ctrl-C has its usual status."""
    report = sys.excepthook
    sys.excepthook = lambda kind, error, _: report(kind, error.with_traceback(frames), frames)
