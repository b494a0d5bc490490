"""The sweep's folder: which of its runs are done, and what each was trained with."""

import contextlib
import fcntl
import hashlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.base import atomic, flags
from common.base.errors import UserError
from common.base.flags import Flags, Value
from common.base.settings.devices import DeviceSettings
from common.runs.stored import StoredRun, read_json
from common.sweep.grid import Trial, comparable, with_original_paths
from common.sweep.program import Program
from common.sweep.ranking import LIMITS, Outcome
from common.training import migrations

_NO_EFFECT_ON_A_FINISHED_RUN = {*flags.specs(DeviceSettings), "max_minutes", "checkpoint_secs"}
_NO_EFFECT_ON_A_FINISHED_RUN |= {"resume", "profile"}


class SweepFolder:
    """Keeps sweep.json. Each of its tables has the name of a run as its key."""

    def __init__(self, path: Path, settings: type[Flags], program: Program):
        self.path, self.program, self._file = path, program, path / "sweep.json"
        self._settings, self._specs = settings, flags.specs(settings)
        self._code = hashlib.sha256(program.file.read_bytes()).hexdigest()[:16]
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
            # If this file is lost, every run is started again, and a finished one ends at once.
            saved = read_json(self._file)
            # The flags, and the hash of the program's file, with which the run last succeeded.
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
        pending = [trial for trial in trials if not self.is_finished(trial)]
        check = self._check_flags if self.program.is_recipe else self._check_script
        for trial in pending:
            check(trial)
        # A new run must split the data as the stored runs did, or their scores would not compare.
        records = [self._stored(trial).record for trial in trials]
        versions = {r["settings"].get("split_version", 1) for r in records if "settings" in r}
        self._split_version = versions.pop() if len(versions) == 1 else None
        self._save()
        return pending

    def _check_flags(self, trial: Trial) -> None:
        """Refuses changed flags. The run would accept them, and report its old weights' scores."""
        run, ended = self._stored(trial), self._ended.get(trial.name)
        if "settings" not in run.record or ended == _relevant_flags(trial):
            return
        # A flag that the recipe has gained since the run was trained had its default then.
        saved = {n: getattr(self._settings, n) for n, spec in self._specs.items() if spec.saved}
        saved |= run.flags(migrated=True)
        asked = {**trial.preset, **_relevant_flags(trial)}
        if ended is not None:  # A run does not save flags made with absl's DEFINE_*.
            plain = (ended.keys() | asked.keys()) - self._specs.keys()
            saved |= {name: ended.get(name, "(its default)") for name in plain}
            asked = dict.fromkeys(plain, "(its default)") | asked
        asked = json.loads(json.dumps(asked))
        paths = run.record.get("paths", migrations.PATH_FLAGS)  # The run checks the data itself.
        for name in sorted((asked.keys() & saved.keys()) - set(paths)):
            old, new = saved[name], asked[name]
            if new in (old, run.record.get("automatic", {}).get(name)):
                continue
            if not (name in LIMITS and isinstance(new, int | float) and 0 < old < new):
                raise self._conflict(trial, f"--{name}={old}, not {new}")
            limits = self._earlier_limits.setdefault(trial.name, [])
            if (limit := f"--{name}={old}") not in limits:
                limits.append(limit)

    def _check_script(self, trial: Trial) -> None:
        """Refuses a changed script or changed flags, which would replace the run's results."""
        ended, record = self._ended.get(trial.name), self._stored(trial).record
        if not record or self._is_current(trial):
            return
        if not record.get("checksum", "").startswith(self._code):
            raise self._conflict(trial, f"an earlier version of {self.program.file}")
        words = record["arguments"]
        if ended is not None or comparable(words) != comparable(self.arguments_for(trial)):
            raise self._conflict(trial, f"other flags ({shlex.join(words)})")

    def _conflict(self, trial: Trial, difference: str) -> UserError:
        clean = "add --clean" if self.program.is_recipe else "put --clean before the script's name"
        return UserError(
            f"{self.path / trial.name} was trained with {difference}, so it does not belong to "
            f"this sweep.\nChoose another --model_dir, or {clean} to start every run over."
        )

    def flags_for(self, trial: Trial) -> dict[str, Value]:
        values = dict(trial.flags, model_dir=str(self.path / trial.name))
        if self._must_clean(trial):
            values["clean"] = True
        if self._split_version:
            values.setdefault("split_version", self._split_version)
        return values

    def arguments_for(self, trial: Trial) -> list[str]:
        folder = str(self.path / trial.name)
        return [word.replace("{model_dir}", folder) for word in trial.arguments]

    def log(self, trial: Trial) -> Path:
        """The log lies beside the run folder, because a new run needs an empty folder."""
        return self.path / f"{trial.name}.log"

    def mark(self, trial: Trial, succeeded: bool) -> None:
        self._ended.pop(trial.name, None)
        if succeeded:
            self._ended[trial.name], self._codes[trial.name] = _relevant_flags(trial), self._code
        self._save()

    def is_finished(self, trial: Trial) -> bool:
        """A run also succeeds, without finishing, when it stops at --max_minutes."""
        return self._is_current(trial) and bool(self._stored(trial).results.get("finished"))

    def outcomes(self, trials: Sequence[Trial], failed: Sequence[Trial]) -> list[Outcome]:
        found = []
        for trial in trials:
            run = self._stored(trial)
            results = run.results if self._is_current(trial) else {}
            state = "finished" if self.is_finished(trial) else "unfinished"
            state = "failed" if trial in failed else state
            limits = self._earlier_limits.get(trial.name, [])
            found.append(Outcome(run.path, run.record, results, trial, state, limits))
        return found

    def _is_current(self, trial: Trial) -> bool:
        """Whether the run last succeeded with these flags and this code."""
        has_same_code = self._codes.get(trial.name, self._code) == self._code
        return has_same_code and self._ended.get(trial.name) == _relevant_flags(trial)

    def _stored(self, trial: Trial) -> StoredRun:
        """The run is empty if it has yet to save weights or results, or is to start over."""
        run = self.path / trial.name
        is_trained = (run / "results.json").exists() or any(run.glob("checkpoints/**/*.npz"))
        is_kept = is_trained and not self._must_clean(trial)
        return StoredRun.read(run) if is_kept else StoredRun(run, {}, {})

    def _must_clean(self, trial: Trial) -> bool:
        """Whether the folder still has the run.json that --clean was to replace."""
        outdated = self._to_clean.get(trial.name, 0)
        return outdated != 0 and outdated == self._written_at(trial)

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
    if trial.arguments:
        values["script arguments"] = comparable(trial.arguments)
    return {name: v for name, v in values.items() if name not in _NO_EFFECT_ON_A_FINISHED_RUN}
