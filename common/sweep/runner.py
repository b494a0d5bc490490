"""Starts the runs of a sweep, each in its own process, and forwards signals to them."""

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from common.base import console, flags
from common.base.errors import UserError
from common.base.flags import Values
from common.base.settings.devices import GpuSettings
from common.hardware.gpus import claims
from common.hardware.gpus.choice import Choice
from common.hardware.gpus.grants import CVD, INHERITED
from common.sweep import gpus
from common.sweep.folder import SweepFolder
from common.sweep.grid import Trial
from common.training import signals

POLL_SECONDS = 2  # How often to look for a free GPU.


@dataclass
class _Running:
    trial: Trial
    label: str
    process: subprocess.Popen[bytes]
    gpus: list[str]
    log: BinaryIO
    unfinished_line: bytes = b""


class Runner:
    def __init__(self, folder: SweepFolder):
        self._folder = folder
        self._running: list[_Running] = []
        self._waiting_since: float | None = None
        self.failed: list[Trial] = []
        self.stopped_by = 0  # The number of the signal that stopped the sweep.

    def run(self, trials: Sequence[Trial]) -> None:
        pending, next_poll = list(trials), 0.0
        with self._forwarding_signals():
            while self._running or (pending and not self.stopped_by):
                if pending and not self.stopped_by and time.monotonic() >= next_poll:
                    if (choice := self._place(pending[0])) is None:
                        next_poll = time.monotonic() + POLL_SECONDS
                    else:
                        label = f"[{len(trials) - len(pending) + 1}/{len(trials)}]"
                        self._start(pending.pop(0), label, choice)
                time.sleep(0.05)
                if self._watch():
                    next_poll = 0.0

    @contextlib.contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        def forward(number: int, frame: object) -> None:
            if number != signals.SUSPENSION:
                self.stopped_by = self.stopped_by or number
            for running in self._running:
                running.process.send_signal(number)

        with signals.handled_by(forward):
            try:
                yield
            finally:
                for running in self._running:  # Runs are left only if the sweep itself failed.
                    running.process.terminate()

    def _place(self, trial: Trial) -> Choice | None:
        """Chooses the trial's GPUs, or returns None to wait. A run on the CPU runs alone."""
        if any(not running.gpus for running in self._running):
            return None
        settings = _gpu_settings(trial)
        choice = gpus.take(settings, [uuid for r in self._running for uuid in r.gpus])
        if not gpus.is_busy(choice):
            self._waiting_since = None
            return choice if choice.gpus or not self._running else None
        if self._running:
            return None
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            cause = choice.obstacle and choice.obstacle.cause
            console.say(f"Waiting for a free GPU: {cause}. --gpus=0 uses the CPU.")
        patience = settings.gpu_wait if "gpu_wait" in trial.flags else math.inf
        return Choice() if time.monotonic() - self._waiting_since >= patience else None

    def _start(self, trial: Trial, label: str, choice: Choice) -> None:
        values = self._folder.flags_for(trial)
        if not values.get("remote"):
            values.pop("gpu_wait", None)  # The sweep has done the waiting.
        if values.get("export_dir"):
            values["export_dir"] = os.path.join(str(values["export_dir"]), trial.name)
        uuids = [gpu.uuid for gpu in choice.gpus]
        # A script that sets no seed must still split its data in the same way in every run.
        environ = {"PYTHONUNBUFFERED": "1", "RECIPES_DEFAULT_SEED": "0"}
        if uuids:
            environ[CVD] = environ[INHERITED] = ",".join(uuids)
            values.pop("gpu_ids", None)
            if not str(values.get("gpus")).isdecimal():
                values["gpus"] = len(uuids)
        where = " + ".join(f"GPU {gpu.index}" for gpu in choice.gpus)
        console.say(f"{label} Starting {trial.name}{where and ' on '}{where}.")
        self._folder.mark(trial, succeeded=False)
        path = self._folder.log(trial)
        claims.keep_across_exec()
        with path.open("ab") as output:
            log = path.open("rb")
            log.seek(0, os.SEEK_END)
            process = subprocess.Popen(
                [sys.executable, *self._command(trial, values)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | environ,
                close_fds=False,
            )
        claims.release(uuids)  # The run holds them now, until it ends.
        self._running.append(_Running(trial, label, process, uuids, log))
        if self.stopped_by:
            process.send_signal(self.stopped_by)

    def _command(self, trial: Trial, values: Values) -> list[str]:
        program = self._folder.program
        if program.is_recipe:
            return [*program.words, *_as_arguments(values)]
        launcher = ["-m", "common.launch", *_as_arguments({"resume": True, **values})]
        return [*launcher, *program.words, *self._folder.arguments_for(trial)]

    def _watch(self) -> bool:
        """Shows what the runs have written. Returns whether any has ended."""
        before = len(self._running)
        for running in list(self._running):
            status = running.process.poll()
            written = running.unfinished_line + running.log.read()
            if status is not None:
                written += b"\n"  # The last line may have no line break.
            *lines, running.unfinished_line = written.split(b"\n")
            for line in filter(bytes.strip, lines):
                console.say(f"{running.label} {line.decode(errors='replace')}")
            if status is not None:
                self._running.remove(running)
                self._conclude(running, status)
        return len(self._running) < before

    def _conclude(self, running: _Running, status: int) -> None:
        running.log.close()
        trial = running.trial
        if status == 0:
            self._folder.mark(trial, succeeded=True)
        elif not self.stopped_by:
            self.failed.append(trial)
            how = f"with status {status}" if status > 0 else f"on signal {-status}"
            console.warn(f"{trial.name} failed {how}. Its log is {self._folder.log(trial)}.")


def _gpu_settings(trial: Trial) -> GpuSettings:
    if trial.flags.get("remote") or trial.flags.get("cpu_replicas"):
        return GpuSettings(gpus="0")
    given = {name: v for name, v in trial.flags.items() if name in flags.specs(GpuSettings)}
    try:
        return GpuSettings(**flags.from_keywords(GpuSettings, given))
    except UserError:  # The run will say what is wrong.
        return GpuSettings(gpus="0")


def _as_arguments(values: Values) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no{name}"
        else:
            yield from (f"--{name}={v}" for v in (value if isinstance(value, tuple) else [value]))
