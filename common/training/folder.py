"""The run folder: what it holds, who may write to it, and what --clean may delete."""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from common.base import atomic, command, mirrored, privacy
from common.base.errors import UserError
from common.base.flags import Value
from common.hardware.hosts import Hosts
from common.training import migrations
from common.training.checkpoints import Checkpoints

FORMAT = 3

# What a recipe may write about the trained model, before `Run.finish` has checked that model.
_REPORTS = ("row_losses.npz", "validation.npz", "drift.json")
# Everything that a run writes, except run.json and the assets that it lists.
_OUTPUTS = (
    "results.json",
    "flags.txt",
    "examples.npz",
    *_REPORTS,
    "vectors.npz",
    "checkpoints/step-*.npz*",
    "events/**/events.out.tfevents.*",
    "events/plugins/profile/*/*",
    "estimator/checkpoint*",
    "estimator/graph.pbtxt*",
    "estimator/model.ckpt-*/*",
    "estimator/model.ckpt-*",
    "estimator/**/events.out.tfevents.*",
)


@dataclasses.dataclass
class Record:
    """The contents of run.json."""

    recipe: str
    settings: dict[str, Value]
    data: str  # The name of the data, as messages show it.
    fingerprint: str
    assets: list[str] = dataclasses.field(default_factory=list)
    format: int = FORMAT
    id: str = ""  # Random, and fixed for the life of the run. Formats 1 and 2 have none.
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)  # Of assets, by SHA-256.
    precision: str = "float32"
    emulated: bool = False  # That precision was asked for on devices that lack it.
    split: dict[str, str] = dataclasses.field(default_factory=dict)  # Each split's fingerprint.
    paths: list[str] = dataclasses.field(default_factory=migrations.PATH_FLAGS.copy)
    # The flags that the recipe resolved, each with the value that asked for that, such as 0.
    automatic: dict[str, Value] = dataclasses.field(default_factory=dict)
    program: list[str] = dataclasses.field(default_factory=list)  # As in ["-m", "recipes.x"].
    fallback: bool = True  # If the data is built in, it replaced a missing standard data set.

    def with_paths(self, moved: Callable[[str], str]) -> "Record":
        """Under --run_on, the file holds each path as the user's own machine has it."""
        paths = {name: moved(str(v)) for name, v in self.settings.items() if name in self.paths}
        return dataclasses.replace(self, settings=self.settings | paths, data=moved(self.data))


class RunFolder:
    def __init__(self, path: Path, recipe: str):
        self.path, self.recipe = path, recipe
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.events = path / "events"
        self.examples = path / "examples.npz"
        self._record = path / "run.json"

    def is_trained(self) -> bool:
        return bool(self.checkpoints.paths()) or (self.path / "estimator/checkpoint").exists()

    def require_trained(self) -> None:
        if self._record.exists():
            self.read_record()
        if not self.is_trained():
            train = command.with_flags(f"--model_dir={self.path}")
            raise UserError(f"There is no trained model in {self.path}. Train one with: {train}")

    def read_record(self) -> Record:
        record = self.any_record()
        if record.recipe != self.recipe:
            raise UserError(
                f"{self.path} holds a run of {record.recipe}, not of {self.recipe}. "
                f"Choose another --model_dir, or use that recipe: {_command_of(record)}"
            )
        return record

    def saved_settings(self) -> dict[str, Value]:
        """The run's flags, migrated to the current format."""
        record, assets = self.any_record(), self.path / "assets"
        if record.format == FORMAT:
            return record.settings
        try:
            return migrations.settings(record.recipe, record.settings, assets)
        except (OSError, ValueError, LookupError, TypeError):
            raise UserError(
                f"A file in {assets} is missing or damaged. Restore it from a copy of the run "
                "folder, or train a new run in another --model_dir."
            ) from None

    def any_record(self) -> Record:
        """The record as it was written, whichever recipe wrote it."""
        try:
            fields = json.loads(self._record.read_bytes())
            if fields["format"] > FORMAT:
                raise UserError(
                    f"{self.path} has format {fields['format']}, and this release reads up to "
                    f"{FORMAT}. Update the recipes to open it."
                )
            return Record(**fields).with_paths(mirrored.copy_of)
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            raise UserError(
                f"{self._record} is missing, damaged or another program's. "
                "Restore it, or choose another --model_dir."
            ) from None

    def write_record(self, record: Record) -> None:
        record = record.with_paths(mirrored.original)
        atomic.write(self._record, json.dumps(dataclasses.asdict(record), indent=2) + "\n")
        lines = [
            _flagfile_line(f"--{name}={each}")
            for name, value in record.settings.items()
            for each in (value if isinstance(value, list | tuple) else [value])
        ]
        atomic.write(self.path / "flags.txt", "".join(lines).encode(errors="surrogateescape"))

    def asset_path(self, name: str) -> Path:
        return self.path / "assets" / Path(name).name

    def clear(self) -> None:
        """Deletes what a run wrote, and nothing else. The record stays until it is replaced."""
        for path in self._files():
            path.unlink(missing_ok=True)

    def copy_aside(self, suffix: str) -> Path:
        """Copies what the run wrote to a new folder beside this one, and returns that folder."""
        here = self.path.resolve()
        names = (f"{here.name}-{suffix}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        target = next(path for path in map(here.with_name, names) if not path.exists())
        for path in (self._record, *filter(Path.exists, self._files())):
            copy = target / path.relative_to(self.path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)
        return target

    def restrict(self, mask: int) -> None:
        """Takes these permissions away from the files that the run has written."""
        privacy.restrict([self._record, *self._files()], mask)

    def _files(self) -> list[Path]:
        if not self._record.exists():
            return []
        return [*self._outputs(), *map(self.asset_path, self.any_record().assets)]

    def read_reports(self) -> dict[Path, bytes | None]:
        paths = (self.path / name for name in _REPORTS)
        return {path: path.read_bytes() if path.is_file() else None for path in paths}

    def restore_reports(self, reports: dict[Path, bytes | None]) -> None:
        for path, content in reports.items():
            if content is None:
                path.unlink(missing_ok=True)
            else:
                atomic.write(path, content)

    def _outputs(self) -> list[Path]:
        found = (path for pattern in _OUTPUTS for path in sorted(self.path.glob(pattern)))
        return [path for path in found if not path.is_dir()]

    @contextlib.contextmanager
    def opened_for_training(self, hosts: Hosts, clean: bool) -> Iterator["RunFolder"]:
        """Yields this folder, locked. Hosts other than the chief get a throwaway copy of it."""
        with contextlib.ExitStack() as stack:
            if hosts.is_chief:
                stack.enter_context(self._locked(clean))
            yield stack.enter_context(self.as_the_chief_has_it(hosts, empty=clean))

    @contextlib.contextmanager
    def as_the_chief_has_it(self, hosts: Hosts, empty: bool = False) -> Iterator["RunFolder"]:
        """Yields this folder on the chief, and a temporary copy of the chief's on other hosts."""
        if hosts.is_chief:
            hosts.from_chief(self._pack() if hosts.count > 1 and not empty else b"")
            yield self
            return
        with tempfile.TemporaryDirectory(prefix="run-copy-") as scratch:
            if packed := hosts.from_chief(b""):
                zipfile.ZipFile(io.BytesIO(packed)).extractall(scratch)
            yield RunFolder(Path(scratch), self.recipe)

    def _pack(self) -> bytes:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            if self.is_trained():
                assets = [self.examples, *map(self.asset_path, self.any_record().assets)]
                for path in (self._record, *filter(Path.exists, assets), *self.checkpoints.paths()):
                    archive.write(path, path.relative_to(self.path))
        return packed.getvalue()

    @contextlib.contextmanager
    def _locked(self, clean: bool) -> Iterator[None]:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--model_dir={self.path} is a file. Name a folder.")
        if self._record.exists():
            self.read_record()
        else:
            ours = (".lock", self._record.name + atomic.PARTIAL)
            other_files = [path for path in self.path.glob("*") if path.name not in ours]
            if (clean and other_files) or self._outputs() or (self.path / "assets").exists():
                raise UserError(
                    f"{self.path} is not a run folder (it has no run.json), so its files are "
                    "left alone. Choose another --model_dir."
                )
        with atomic.locked(self.path):
            yield


def _flagfile_line(flag: str) -> str:
    """A flagfile cannot hold a line break, so such a flag becomes a comment. run.json has it."""
    if flag.splitlines() != [flag]:
        return f"# Give this flag on the command line: {flag!r}\n"
    return f"{flag}\n"


def _command_of(record: Record) -> str:
    """The running command, given to the recipe that made the record."""
    script = f"{record.recipe}.py"
    usual = [script] if Path(script).exists() else ["-m", f"recipes.{record.recipe}"]
    return command.run_by(record.program or usual)


def unused_name(folder: str | Path) -> str:
    """The first of FOLDER-2, FOLDER-3 and so on that does not exist."""
    return next(name for n in itertools.count(2) if not os.path.exists(name := f"{folder}-{n}"))
