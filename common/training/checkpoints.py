"""Checkpoint files: the last few, and the best.

Each is one NumPy archive, so it is written atomically, carries checksums, and holds no code. A
checkpoint whose validation loss is the lowest so far has `.best` in its name.
"""

import dataclasses
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.base import atomic, console
from common.base.errors import UserError

KEEP_LAST, KEEP_BEST = 3, 2
_NAME = re.compile(r"step-(\d+)(\.best)?\.npz")

Metrics = dict[str, float]


@dataclasses.dataclass
class State:
    """What a checkpoint holds besides arrays."""

    step: int = 0
    train_loss: float | None = None  # The mean over the steps between the last two evaluations.
    train_totals: tuple[float, float] = (0.0, 0.0)  # The sum and the count of the losses since.
    validation: Metrics | None = None  # The latest validation scores.
    best_loss: float | None = None
    best_step: int = 0
    stale: int = 0  # The number of evaluations since the best one, for --patience.
    loop: int = 0  # Which of the recipe's calls of `Run.batches` this is from.
    first_loss: float | None = None  # The first loss of that loop.
    sound_step: int = 0  # The last step whose loss was no worse than `first_loss`.
    models: dict[str, str] = dataclasses.field(default_factory=dict)  # Each group's model's name.
    first_batch: list[list[float]] | None = None  # A digest of that loop's first batch.
    sources: str = ""  # The fingerprint of the files and arrays of that loop's tf.data pipeline.


class Checkpoint(NamedTuple):
    values: Mapping[str, np.ndarray]
    progress: dict[str, Any]  # The fields of `State`, as JSON has them.


class Checkpoints:
    def __init__(self, folder: Path):
        self.folder = folder

    def paths(self) -> list[Path]:
        """Newest first."""
        matches = [m for path in self.folder.glob("step-*") if (m := _NAME.fullmatch(path.name))]
        matches.sort(key=lambda match: (int(match[1]), bool(match[2])), reverse=True)
        return [self.folder / match[0] for match in matches]

    def save(self, checkpoint: Checkpoint, best: bool) -> Path:
        name = f"step-{checkpoint.progress['step']:08}{'.best' if best else ''}.npz"
        arrays = {"progress": np.array(json.dumps(checkpoint.progress)), **checkpoint.values}
        with atomic.replacing(self.folder / name) as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
        paths = self.paths()
        for path in set(paths[KEEP_LAST:]) - set(_best(paths)[:KEEP_BEST]):
            path.unlink()
        for path in self.folder.glob(f"step-*{atomic.PARTIAL}"):  # Left by an interrupted save.
            path.unlink()
        return self.folder / name

    def set_aside_after(self, step: int) -> int:
        """Renames the diverged checkpoints of later steps. Returns the newest step left, or 0."""
        for path in self.paths():
            if (saved := int(path.name.removeprefix("step-").partition(".")[0])) <= step:
                return saved
            path.replace(path.with_name(path.name + ".diverged"))
        return 0

    def latest(self) -> Checkpoint:
        """The newest readable checkpoint, to resume from. Newer, damaged ones are renamed."""
        paths = self.paths()
        path, checkpoint = self._first_readable(paths)
        for damaged in paths[: paths.index(path)]:
            damaged.replace(damaged.with_name(damaged.name + ".damaged"))
        return checkpoint

    def chosen(self, best: bool = True) -> Checkpoint:
        """The best readable checkpoint if `best` is set and one exists, or else the newest.

        Unlike `latest`, this renames no file, so it is safe while another process trains.
        """
        while True:
            paths = self.paths()
            try:
                preferred = _best(paths) if best else []
                return self._first_readable(list(dict.fromkeys(preferred + paths)))[1]
            except FileNotFoundError:  # A training process has just replaced it.
                if paths == self.paths():
                    raise

    def _first_readable(self, paths: list[Path]) -> tuple[Path, Checkpoint]:
        for path in paths:
            try:
                with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                    values = dict(archive)
                return path, Checkpoint(values, json.loads(str(values.pop("progress"))))
            except (FileNotFoundError, PermissionError):
                raise
            except (zipfile.BadZipFile, OSError, ValueError, EOFError, KeyError, RuntimeError):
                console.warn(f"{path} is damaged. Falling back to the checkpoint before it.")
        raise UserError(
            f"{self.folder} holds no readable checkpoint. "
            "Restore a copy, or train a new run in another --model_dir."
        )


def _best(paths: list[Path]) -> list[Path]:
    return [path for path in paths if ".best" in path.name]
