"""One run of a script, and its folder: run.json, results.json, and who may write there.

This imports neither NumPy nor TensorFlow, because the script must import them first.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from common.base import atomic, command, console, mirrored, scheduler
from common.base.errors import UserError
from common.launch import seeds
from common.launch.command_line import LaunchSettings
from common.launch.program import Program
from common.training import signals

FORMAT = 3

current: "ScriptRun | None" = None  # It is None in a script that calls `devices.setup` itself.


@dataclasses.dataclass
class Record:
    """The contents of run.json."""

    id: str
    script: str
    arguments: list[str]
    seed: str  # It seeds the generators that the script does not seed itself.
    checksum: str  # The script's SHA-256.
    # The SHA-256 of each module that the script imports from its own folder.
    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    format: int = FORMAT


class ScriptRun:
    def __init__(self, settings: LaunchSettings, program: Program, resume_command: str):
        self.settings, self._program, self._resume_command = settings, program, resume_command
        self._keeps_record = bool(settings.resume or settings.model_dir)
        self._path = Path(settings.model_dir or f"runs/{program.name}").expanduser()
        self.folder = self._path if self._keeps_record or settings.profile else None
        absolute = self._path.absolute()  # The script may change the working directory.
        self.checkpoints, self.events = absolute / "checkpoints", absolute / "events"
        self._record_file, self._results_file = absolute / "run.json", absolute / "results.json"
        arguments = [word.replace(_mirror(), "/") for word in program.arguments]
        title, checksum = mirrored.original(program.title), _checksum(program.source)
        identity = uuid.uuid4().hex
        seed = os.environ.get("RECIPES_DEFAULT_SEED", identity)  # A sweep's runs share one.
        self._record = Record(identity, title, arguments, seed, checksum)
        self._results: dict[str, object] = {}
        self.started = time.time()
        self.fits = 0  # How many calls of `fit` have begun.
        self.stop: SystemExit | None = None  # Set once a signal or the time limit has ended a fit.

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """The script runs inside this block."""
        global current
        current, process = self, os.getpid()
        with contextlib.ExitStack() as stack:
            if self._keeps_record:
                self._open_folder(stack)
            try:
                yield
            except SystemExit as ending:
                if not ending.code and os.getpid() == process:
                    self._finish()
                raise
            if os.getpid() == process:  # A forked child can also reach the script's last line.
                self._finish()

    def _open_folder(self, stack: contextlib.ExitStack) -> None:
        command.resume_with(self._resume_command)
        self._earlier_record()  # Another program's folder gets no lock file.
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It can hold parts of the data.
        stack.enter_context(atomic.locked(self._path))
        is_clean = self.settings.clean and not scheduler.was_restarted(os.environ)
        before = self._earlier_record()
        if before and not is_clean and any(self.checkpoints.glob("fit-*/step-*.npz")):
            self._require_same(before)
            self._record = before
        else:
            for folder in self.checkpoints.glob("fit-*"):
                shutil.rmtree(folder)
            self._results_file.unlink(missing_ok=True)
            self._write_record()
        if self.settings.resume:
            signals.survive_suspension_warnings()
            seeds.set_defaults(self._record.seed)
            console.say(
                f"Each Keras fit is saved in {self._path}. Any other training loop cannot be saved."
            )

    def _earlier_record(self) -> Record | None:
        if self._path.exists() and not self._path.is_dir():
            raise UserError(f"--model_dir={self._path} is a file. Name a folder.")
        ours = (self._record_file, self._results_file, *self.checkpoints.glob("fit-*"))
        if not any(path.exists() for path in ours):
            return None
        try:
            record = Record(**json.loads(self._record_file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            record = None
        if not record or record.format != FORMAT:
            raise UserError(
                f"{self._path} holds the files of a recipe, of another release or of another "
                "program, so they are left alone. Choose another --model_dir."
            )
        return record

    def _require_same(self, before: Record) -> None:
        if not self.settings.resume:
            raise self.refusal("this command lacks --resume", "pass --resume")
        if before.checksum != self._record.checksum:
            raise self.refusal(f"the script has changed (it was {before.script})")
        if before.arguments != self._record.arguments:
            old = " ".join(before.arguments) or "none"
            raise self.refusal(f"the script's arguments have changed (they were: {old})")
        for name, checksum in before.modules.items():
            path = self._program.folder / name
            if not path.is_file() or _checksum(path.read_bytes()) != checksum:
                raise self.refusal(f"{name}, which the script imports, has changed")

    def refusal(self, reason: str, remedy: str = "undo the change") -> UserError:
        return UserError(
            f"Cannot resume the run in {self._path}, because {reason}.\nTo resume it, {remedy}. To "
            "start over, put --clean or another --model_dir before the script's name."
        )

    def _write_record(self) -> None:
        text = json.dumps(dataclasses.asdict(self._record), indent=2)
        atomic.write(self._record_file, text + "\n")

    def begin_fit(self) -> None:
        if self.stop:  # The script has caught the exit, but its last fit is unfinished.
            raise self.stop
        self.fits += 1
        if self.settings.resume and (added := dict(self._new_modules())):
            self._record.modules |= added
            self._write_record()

    def _new_modules(self) -> Iterator[tuple[str, str]]:
        """The names and checksums of the modules that were imported from the script's folder."""
        folder = f"{self._program.folder}{os.sep}"
        libraries = (f"{Path(__file__).parents[1]}{os.sep}", os.path.dirname(os.__file__))
        for title, module in list(sys.modules.items()):
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            name = file.removeprefix(folder)
            is_own = name != file and "-packages/" not in name and not file.startswith(libraries)
            is_new = title != "__main__" and name not in self._record.modules
            if is_own and is_new and os.path.isfile(file):
                yield name, _checksum(Path(file).read_bytes())

    def write_results(self, results: Mapping[str, object]) -> None:
        self._results = {"finished": False, **results}
        if self._keeps_record:
            atomic.write(self._results_file, json.dumps(self._results, indent=2) + "\n")

    def _finish(self) -> None:
        if self.stop:
            raise self.stop
        self.write_results({"train": {}, "validation": {}, **self._results, "finished": True})
        if self.folder and not self.fits:
            console.warn(
                f"{self._path} has no checkpoints, metrics or trace. They come from Keras's fit on "
                "TensorFlow, which the script did not call in its main thread."
            )


def _mirror() -> str:
    """Under --run_on, this prefix of absolute paths differs from one job to the next."""
    return os.environ.get(mirrored.ROOT, "") + "/"


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
