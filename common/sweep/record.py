"""The sweep's folder: which of its runs are done, and what they scored."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.base import atomic, flags
from common.base.errors import UserError
from common.base.flags import Value
from common.base.settings.devices import DeviceSettings
from common.sweep.grid import Trial, as_typed

_NO_EFFECT_ON_A_FINISHED_RUN = {*flags.specs(DeviceSettings), "max_minutes", "checkpoint_secs"}


class SweepFolder:
    """sweep.json holds the flags that each run last ended well with."""

    def __init__(self, path: Path):
        self.path, self._file = path, path / "sweep.json"
        self._ended: dict[str, dict[str, Value]] = {}
        self._to_clean: dict[str, int] = {}  # Run -> when its run.json was written.

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if self.path.is_file() or (self.path / "run.json").exists():
            raise UserError(f"{self.path} is a file or a single run. Choose another --model_dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / ".lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"A sweep, or a run that one started, is still at work in {self.path}. "
                    "Wait for it to end, or choose another --model_dir."
                ) from None
            except OSError:  # A disk without locks, which each run warns of.
                pass
            os.set_inheritable(lock.fileno(), True)  # Its runs keep the lock if it is killed.
            saved = _json(self._file)  # If it is lost, each run says for itself that it has ended.
            self._ended, self._to_clean = saved.get("ended", {}), saved.get("to_clean", {})
            yield

    def start_over(self, trials: Sequence[Trial]) -> None:
        """Remembers --clean, so that a sweep which resumes without it shows no earlier result."""
        for trial in trials:
            self._ended.pop(trial.name, None)
            self._to_clean[trial.name] = self._written_at(trial)
        self._save()

    def must_clean(self, trial: Trial) -> bool:
        return 0 != self._to_clean.get(trial.name, 0) == self._written_at(trial)

    def _written_at(self, trial: Trial) -> int:
        record = self.path / trial.name / "run.json"
        return record.stat().st_mtime_ns if record.exists() else 0

    def note(self, trial: Trial, ended_well: bool) -> None:
        self._ended.pop(trial.name, None)
        if ended_well:
            self._ended[trial.name] = _terms(trial)
        self._save()

    def results(self, trial: Trial) -> dict:
        """Those of results.json, unless they are from other flags."""
        is_current = self._ended.get(trial.name) == _terms(trial)
        return _json(self.path / trial.name / "results.json") if is_current else {}

    def fingerprint(self, trial: Trial) -> str | None:
        return _json(self.path / trial.name / "run.json").get("fingerprint")

    def log(self, trial: Trial) -> Path:
        """Not in the run folder, which must be empty for a run to begin in it."""
        return self.path / f"{trial.name}.log"

    def _save(self) -> None:
        record = {"ended": self._ended, "to_clean": self._to_clean}
        atomic.write(self._file, json.dumps(record, indent=2) + "\n")


def _terms(trial: Trial) -> dict[str, Value]:
    return {n: v for n, v in as_typed(trial.flags).items() if n not in _NO_EFFECT_ON_A_FINISHED_RUN}


def _json(path: Path) -> dict:
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}
