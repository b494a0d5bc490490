"""The sweep's folder: which of its runs are done, and what each was trained with."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.base import atomic, flags
from common.base.errors import UserError
from common.base.flags import Value
from common.base.settings.devices import DeviceSettings
from common.base.settings.run import RunSettings
from common.sweep.grid import Trial, with_original_paths
from common.sweep.ranking import LIMITS, Outcome
from common.training import migrations
from common.training.folder import RunFolder

_NO_EFFECT_ON_A_FINISHED_RUN = {*flags.specs(DeviceSettings), "max_minutes", "checkpoint_secs"}


class SweepFolder:
    """Keeps sweep.json. Each of its tables has the name of a run as its key."""

    def __init__(self, path: Path, settings: type[RunSettings], recipe_file: Path):
        self.path, self._file = path, path / "sweep.json"
        self._specs = flags.specs(settings)
        self._code = hashlib.sha256(recipe_file.read_bytes()).hexdigest()[:16]
        self._split_version: Value | None = None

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
                    f"A sweep, or a run that one started, is still running in {self.path}. "
                    "Wait for it to end, or choose another --model_dir."
                ) from None
            except OSError:  # The disk has no locks. Each run warns of that.
                pass
            os.set_inheritable(lock.fileno(), True)  # If the sweep is killed, its runs keep it.
            saved = _json(self._file)  # If it is lost, each run finds for itself that it has ended.
            # The flags, and the hash of the recipe's file, with which the run last succeeded.
            self._ended: dict[str, dict[str, Value]] = saved.get("ended", {})
            self._codes: dict[str, str] = saved.get("codes", {})
            # For a run that --clean has yet to reach, the time of the run.json to replace.
            self._to_clean: dict[str, int] = saved.get("to_clean", {})
            # The limits on its training that the run had before they were raised.
            self._earlier_limits: dict[str, list[str]] = saved.get("earlier_limits", {})
            yield

    def prepare(self, trials: Sequence[Trial], clean: bool) -> list[Trial]:
        """Returns the trials that have to run. If one cannot be resumed, nothing is changed."""
        if clean:  # This is remembered, in case the sweep is stopped and resumed without --clean.
            for trial in trials:
                self._ended.pop(trial.name, None)
                self._earlier_limits.pop(trial.name, None)
                self._to_clean[trial.name] = self._written_at(trial)
        pending = [trial for trial in trials if not self._results(trial).get("finished")]
        for trial in pending:
            self._check_flags(trial)
        # A new run must split the data as the stored runs did, or their scores would not compare.
        stored = filter(None, map(self._record, trials))
        versions = {record["settings"].get("split_version", 1) for record in stored}
        self._split_version = versions.pop() if len(versions) == 1 else None
        self._save()
        return pending

    def _check_flags(self, trial: Trial) -> None:
        """A run would accept a new learning rate, say, and report the old weights' scores."""
        record = self._record(trial)
        if not record or self._ended.get(trial.name) == _relevant_flags(trial):
            return
        saved, automatic = record["settings"], record.get("automatic", {})
        asked = {**trial.preset, **_relevant_flags(trial)}
        if trial.name in self._ended:  # A run does not save flags made with absl's DEFINE_*.
            ended = self._ended[trial.name]
            plain = (ended.keys() | asked.keys()) - self._specs.keys()
            saved = saved | {name: ended.get(name, "(its default)") for name in plain}
            asked = dict.fromkeys(plain, "(its default)") | asked
        for name, value in asked.items():
            is_path = name in record.get("paths", migrations.PATH_FLAGS)  # The run checks the data.
            if is_path or name not in saved or value in (saved[name], automatic.get(name)):
                continue
            if not (name in LIMITS and isinstance(value, int | float) and 0 < saved[name] < value):
                raise UserError(
                    f"{self.path / trial.name} was trained with --{name}={saved[name]}, not "
                    f"{value}, so it does not belong to this sweep.\nChoose another --model_dir, "
                    "or add --clean to start every run over."
                )
            limits = self._earlier_limits.setdefault(trial.name, [])
            limits += {f"--{name}={saved[name]}"}.difference(limits)

    def flags_for(self, trial: Trial) -> dict[str, Value]:
        values = dict(trial.flags, model_dir=str(self.path / trial.name))
        if self._must_clean(trial):
            values["clean"] = True
        if self._split_version:
            values.setdefault("split_version", self._split_version)
        return values

    def mark(self, trial: Trial, succeeded: bool) -> None:
        self._ended.pop(trial.name, None)
        if succeeded:
            self._ended[trial.name], self._codes[trial.name] = _relevant_flags(trial), self._code
        self._save()

    def outcomes(self, trials: Sequence[Trial], failed: Sequence[Trial]) -> list[Outcome]:
        records, found = [self._record(trial) for trial in trials], []
        has_mixed_formats = len({record.get("format") for record in records if record}) > 1
        for trial, record in zip(trials, records, strict=True):
            if record and has_mixed_formats:
                migrated = RunFolder(self.path / trial.name, "").saved_settings()
                record["settings"] = {
                    name: v for name, v in migrated.items() if name in self._specs
                }
            results = self._results(trial)
            state = "finished" if results.get("finished") else "unfinished"
            limits = self._earlier_limits.get(trial.name, [])
            found.append(
                Outcome(trial, "failed" if trial in failed else state, results, record, limits)
            )
        return found

    def log(self, trial: Trial) -> Path:
        """It lies beside the run folder, which must be empty for a run to begin in it."""
        return self.path / f"{trial.name}.log"

    def _results(self, trial: Trial) -> dict:
        """The contents of results.json, unless the flags or the recipe have changed since."""
        is_current = self._ended.get(trial.name) == _relevant_flags(trial)
        is_current &= self._codes.get(trial.name, self._code) == self._code
        return _json(self.path / trial.name / "results.json") if is_current else {}

    def _record(self, trial: Trial) -> dict:
        """The contents of run.json, unless the run has yet to save weights or is to start over."""
        run = self.path / trial.name
        is_trained = (run / "results.json").exists() or any(run.glob("checkpoints/*.npz"))
        record = _json(run / "run.json") if is_trained and not self._must_clean(trial) else {}
        return record if "settings" in record else {}

    def _must_clean(self, trial: Trial) -> bool:
        return 0 != self._to_clean.get(trial.name, 0) == self._written_at(trial)

    def _written_at(self, trial: Trial) -> int:
        record = self.path / trial.name / "run.json"
        return record.stat().st_mtime_ns if record.exists() else 0

    def _save(self) -> None:
        tables = {
            "ended": self._ended,
            "codes": self._codes,
            "to_clean": self._to_clean,
            "earlier_limits": self._earlier_limits,
        }
        atomic.write(self._file, json.dumps(tables, indent=2) + "\n")


def _relevant_flags(trial: Trial) -> dict[str, Value]:
    """The flags that can change a run's results, in the form that they have in JSON."""
    values = json.loads(json.dumps(with_original_paths(trial.flags)))
    return {name: v for name, v in values.items() if name not in _NO_EFFECT_ON_A_FINISHED_RUN}


def _json(path: Path) -> dict:
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}
