"""Reads what a run folder records. This works for any recipe or script, and changes nothing."""

import contextlib
import json
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.base import disk
from common.base.errors import UserError
from common.training.checkpoints import Checkpoints
from common.training.folder import RunFolder


@dataclass(frozen=True)
class StoredRun:
    path: Path
    record: dict  # The contents of run.json.
    results: dict  # The contents of results.json.

    @classmethod
    def read(cls, path: Path) -> "StoredRun":
        """The record is empty if run.json is damaged or another program's."""
        record = read_json(path / "run.json")
        is_ours = isinstance(record.get("settings"), dict) or "script" in record
        return cls(path, record if is_ours else {}, read_json(path / "results.json"))

    @property
    def program(self) -> str:
        """The name of the recipe or script."""
        return str(self.record.get("recipe") or self.record.get("script") or "")

    @property
    def scores(self) -> dict[str, float]:
        """The scores on held-out validation data in results.json."""
        # A run of format 1 or 2 has a note if its "validation" data was trained on.
        was_trained_on = self.record.get("format") in (1, 2) and self.results.get("note")
        return {} if was_trained_on else finite(self.results.get("validation"))

    @property
    def validation_rows(self) -> str | None:
        """A fingerprint of what was scored. A recipe may score other rows than its split."""
        split = self.record.get("split", {}).get("validation")
        return self.results.get("validation_examples") or split

    def flags(self, migrated: bool) -> dict:
        """With `migrated`, the flags of an earlier format are converted to the current one."""
        if "script" in self.record:
            return _as_flags(self.record.get("arguments", []))
        if migrated:
            with contextlib.suppress(UserError):
                return RunFolder(self.path, self.program).saved_settings()
        return self.record.get("settings", {})

    def progress(self) -> tuple[str, int | None, dict[str, float]]:
        """The state, the step, and the best validation scores so far."""
        step, scores = self.results.get("step"), self.scores
        state = "finished" if self.results.get("finished") else "unfinished"
        paths = Checkpoints(self.path / "checkpoints").paths() if "recipe" in self.record else []
        if paths and (latest := _progress(paths[0]).get("step", 0)) > (step or 0):
            state, step, scores = "unfinished", latest, {}  # results.json is missing or outdated.
            if not (self.path / "events/training_examples").exists():  # Some data is held out.
                best = next((path for path in paths if ".best" in path.name), paths[0])
                scores = finite(_progress(best).get("validation"))
        if state == "unfinished" and any(self.path.glob("checkpoints/*.diverged")):
            state = "diverged"
        return "running" if disk.is_locked(self.path / ".lock") else state, step, scores


def comparable_flags(runs: Sequence[StoredRun]) -> list[dict]:
    """Each run's flags. If their formats differ, only the flags that all formats have are kept."""
    has_mixed_formats = len({run.record.get("format") for run in runs}) > 1
    flags = [run.flags(migrated=has_mixed_formats) for run in runs]
    if has_mixed_formats:
        return [{n: v for n, v in own.items() if all(n in f for f in flags)} for own in flags]
    return flags


def read_json(path: Path) -> dict:
    """A file that is missing or damaged counts as empty."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Reads only the named arrays of an .npz file. A missing or damaged file counts as empty."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return {name: archive[name] for name in names}
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return {}


def finite(scores: object) -> dict[str, float]:
    items = scores.items() if isinstance(scores, Mapping) else ()
    return {name: v for name, v in items if type(v) in (int, float) and math.isfinite(v)}


def _as_flags(arguments: Sequence[str]) -> dict[str, str]:
    """Each flag gets the words up to the next flag. Words before the first are "arguments"."""
    values: dict[str, list[str]] = {}
    name = "arguments"
    for word in arguments:
        if match := re.fullmatch(r"--?([^\W\d][^=]*)(?:=(.*))?", word, re.DOTALL):
            name = match[1]
            values.setdefault(name, []).extend([] if match[2] is None else [match[2]])
        else:
            values.setdefault(name, []).append(word)
    return {name: " ".join(words) if words else "True" for name, words in values.items()}


def _progress(checkpoint: Path) -> dict:
    return json.loads(str(read_arrays(checkpoint, "progress").get("progress", "{}")))
