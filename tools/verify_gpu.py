"""Checks the recipes on this machine's GPUs, and prints a report to paste into a bug.

make verify-gpu
make verify-gpu ARGS="--only=census --gpu_ids=2,3"
"""

import functools
import importlib.metadata
import json
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from common import devices
from common.base import console, errors, flags
from common.base.errors import UserError
from common.hardware.gpus import doctor

# These cover an LSTM, a GRU with a mask, and a model with no recurrent layer.
RECIPES = {"shakespeare": [], "chatbot": ["--cell=gru"], "census": []}
TOO_SMALL_TO_GAIN = {"census"}
TRAINING = ["--data=builtin", "--train_steps=100"]
# How far two losses may differ. A GPU multiplies in TF32, and training compounds the rounding.
SAME_TRAINING, SAME_WEIGHTS = 0.03, 0.01
PACKAGES = ("tensorflow", "keras", "nvidia-cuda-runtime-cu12", "nvidia-cudnn-cu12")


@dataclass(frozen=True)
class Settings(flags.Flags):
    """The checks."""

    only: str = flags.flag(",".join(RECIPES), "The recipes to check, separated by commas.")
    gpu_ids: str = flags.flag("", "One or two GPUs, as in 0,2. By default, up to two free GPUs.")
    patience: float = flags.flag(600.0, "Seconds after which a run counts as hung.", low=1)


class Devices(NamedTuple):
    flags: Sequence[str]
    names: Sequence[str]  # TensorFlow's names for them.


CPU = Devices(["--gpus=0"], ["CPU:0"])
ONE_GPU = Devices(["--gpus=1", "--require_gpus"], ["GPU:0"])
TWO_GPUS = Devices(["--gpus=2", "--require_gpus"], ["GPU:0", "GPU:1"])


class Failed(Exception):
    """The message says what was seen."""


Check = Callable[[], str]  # Returns what it saw, or raises `Failed`.


def require(holds: bool, seen: str) -> str:
    if not holds:
        raise Failed(seen)
    return seen


def agree(loss: float, expected: float, where: str, tolerance: float) -> str:
    close = math.isclose(loss, expected, rel_tol=tolerance, abs_tol=tolerance / 10)
    return require(close, f"{loss:.4f}, against {expected:.4f} {where}")


def execute(recipe: str, arguments: Sequence[str], patience: float) -> tuple[str, str]:
    """Runs a recipe as a user would. Returns its output and its log."""
    command = [sys.executable, "-m", f"recipes.{recipe}", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=patience)
    except subprocess.TimeoutExpired as late:
        log = (late.stderr or b"").decode(errors="replace")
        raise Failed(
            f"it did not finish in {patience:g} s (see --patience)\n{_tail(log)}"
        ) from None
    require(not done.returncode, f"exit status {done.returncode}\n{_tail(done.stderr)}")
    return done.stdout, done.stderr


def _tail(log: str) -> str:
    return "\n".join(log.splitlines()[-20:])


class Trained(NamedTuple):
    folder: Path
    log: str

    def result(self, part: str, name: str = "loss") -> float:
        return json.loads((self.folder / "results.json").read_text())[part][name]

    @property
    def throughput(self) -> float:
        timings = json.loads((self.folder / "results.json").read_text())["timings"]
        return next(value for name, value in timings.items() if name.endswith("_per_second"))


class RecipeChecks:
    """One recipe's checks. Each run is made once, by the first check that needs it."""

    def __init__(self, recipe: str, folder: Path, patience: float):
        self._recipe, self._folder, self._patience = recipe, folder / recipe, patience
        self._runs: dict[str, Trained | None] = {}

    def checks(self, one: Devices, two: Devices | None) -> Iterator[tuple[str, Check]]:
        bind = functools.partial
        yield "placement", bind(self.placement, one)
        yield "loss", bind(self.loss, one)
        yield "saved weights", bind(self.saved_weights, one)
        yield "resume", bind(self.resume, one)
        yield "speed", bind(self.speed, one)
        if two:
            yield "placement on two GPUs", bind(self.placement, two)
            yield "loss on two GPUs", bind(self.loss, two)

    def placement(self, on: Devices) -> str:
        said = re.search(r"Weights on (.*); step on ([^ ;]+)", self._trained(on).log)
        if not said:
            raise Failed("the run did not say where it computed")
        return require(said.groups() == (", ".join(on.names), on.names[0]), said[0])

    def loss(self, on: Devices) -> str:
        ours, expected = (self._trained(each).result("validation") for each in (on, CPU))
        return agree(ours, expected, "on the CPU", SAME_TRAINING)

    def saved_weights(self, on: Devices) -> str:
        """If cuDNN got the gates in the wrong order, it would train well but fail on a CPU."""
        run = self._trained(on)
        scores, _ = self._execute("--mode=eval", f"--model_dir={run.folder}", *CPU.flags)
        loss = json.loads(scores)["loss"]
        return agree(run.result("test"), loss, "when the CPU loads them", SAME_WEIGHTS)

    def resume(self, on: Devices) -> str:
        """Resumes the run as if it had been killed before its last checkpoint."""
        unbroken, folder = self._trained(on), self._folder / "resumed"
        shutil.copytree(unbroken.folder, folder, symlinks=True)
        (folder / "results.json").unlink()
        max(folder.glob("checkpoints/step-*.npz")).unlink()
        resumed = self._train(on, folder)
        require("Resuming" in resumed.log, "it did not resume from a checkpoint")
        return agree(
            resumed.result("train"), unbroken.result("train"), "with no break", SAME_WEIGHTS
        )

    def speed(self, on: Devices) -> str:
        ours, cpu = (self._trained(each).throughput for each in (on, CPU))
        seen = f"{ours:,.0f} a second, {ours / cpu:.1f} times the CPU"
        return require(ours > cpu or self._recipe in TOO_SMALL_TO_GAIN, seen)

    def _trained(self, on: Devices) -> Trained:
        name = on.flags[0].lstrip("-")
        if name not in self._runs:
            self._runs[name] = None  # So that a run that fails is not tried again.
            self._runs[name] = self._train(on, self._folder / name)
        if not (run := self._runs[name]):
            raise Failed(f"it needs the run with --{name}, which failed")
        return run

    def _train(self, on: Devices, folder: Path) -> Trained:
        chosen = [*TRAINING, *RECIPES[self._recipe], *on.flags]
        return Trained(folder, self._execute(*chosen, f"--model_dir={folder}")[1])

    def _execute(self, *arguments: str) -> tuple[str, str]:
        # Two runs that nearly agree may have their best weights at different steps.
        return execute(self._recipe, [*arguments, "--checkpoint=last"], self._patience)


def claim(uuid: str, other_job: Mapping[str, str]) -> str:
    """A job with the environment `other_job` asks for a GPU that this process holds."""
    asking = [sys.executable, "-m", "common.devices", f"--gpu_ids={uuid}", "--require_gpus"]
    command = [*asking, "--", "true"]
    done = subprocess.run(command, env=other_job, capture_output=True, text=True)
    refusal = re.search(r"GPU \d+ is claimed", done.stderr)
    if not refusal:
        raise Failed(f"a second job was not told of the claim: {done.stderr.strip()}")
    return f"a second job is refused: {refusal[0]}"


def report(checks: Iterable[tuple[str, Check]]) -> list[str]:
    """Prints a line for each check as it ends. Returns the names of those that failed."""
    failed = []
    for name, check in checks:
        try:
            verdict, seen = "ok", check()
        except Failed as failure:
            verdict, seen = "FAILED", str(failure)
            failed.append(name)
        line, _, log = seen.partition("\n")
        print(f"{verdict:8}{name:37}{line}\n{textwrap.indent(log, 8 * ' ')}".rstrip(), flush=True)
    return failed


def versions() -> str:
    installed = {each.name.replace("_", "-"): each for each in importlib.metadata.distributions()}
    packages = [f"{name} {installed[name].version}" for name in PACKAGES if name in installed]
    return ", ".join([platform.platform(), f"Python {platform.python_version()}", *packages])


def main() -> None:
    settings = Settings(**flags.parse(Settings, sys.argv, __doc__))
    recipes = dict.fromkeys(settings.only.split(","))
    if not recipes.keys() <= RECIPES.keys():
        raise UserError(f"--only takes some of {','.join(RECIPES)}.")
    wanted = devices.GpuSettings(gpus="auto" if settings.gpu_ids else "2", gpu_ids=settings.gpu_ids)
    findings = doctor.examine(wanted.request, settings.patience)
    uuids, obstacle = findings["chosen"][:2], findings["obstacle"]
    if obstacle and not uuids:
        raise UserError(f"There is no GPU to verify: {obstacle['cause']}.\n{obstacle['fix']}")
    if obstacle and obstacle["kind"] in ("too_few", "busy") and not settings.gpu_ids:
        findings["obstacle"] = None  # The second GPU is optional.
    print(f"System  {versions()}\n{doctor.render(findings)}\n", flush=True)

    other_job = dict(os.environ)
    devices.claim_gpus(devices.GpuSettings(gpu_ids=",".join(uuids), require_gpus=True))
    # A GPU is not claimed if NVML cannot name it, or if the scheduler shares it on purpose.
    named = set() if findings["grant"]["shared"] else {gpu["uuid"] for gpu in findings["cards"]}
    checks: list[tuple[str, Check]] = [
        ("claim", functools.partial(claim, uuid, other_job)) for uuid in uuids if uuid in named
    ]
    unchecked = ["the claim"] * (not checks) + ["two GPUs"] * (len(uuids) < 2)
    with tempfile.TemporaryDirectory(prefix="verify-gpu-") as folder:
        for recipe in recipes:
            recipe_checks = RecipeChecks(recipe, Path(folder), settings.patience)
            ours = recipe_checks.checks(ONE_GPU, TWO_GPUS if len(uuids) == 2 else None)
            checks += [(f"{recipe}: {name}", check) for name, check in ours]
        failed = report(checks)
    summary = f"{len(checks) - len(failed)} of {console.count(len(checks), 'check')} passed."
    print(f"\n{summary}" + (f" Not checked here: {', '.join(unchecked)}." if unchecked else ""))
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    with errors.reported():
        main()
