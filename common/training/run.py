"""A recipe's view of its run. In training it calls `start`, `batches`, `report` and `finish`."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from common.base import atomic, command, console, flags
from common.base.backend import keras
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.base.settings.run import RunSettings
from common.data.splits import Splits
from common.hardware.saver import Saver
from common.hardware.step import Placed, TrainStep
from common.training.folder import Record, RunFolder
from common.training.loop import Loop, Metrics
from common.training.summaries import Summaries

T = TypeVar("T")


class Run:
    def __init__(self, settings: RunSettings, folder: RunFolder, hardware: Any):
        self.settings, self.folder, self._hardware = settings, folder, hardware
        self._summaries = Summaries(folder.events)
        self._new_assets: dict[str, bytes] | None = None  # Of a new run, until it begins.
        self._loop: Loop

    def start(self, data: Splits[Any]) -> None:
        """Checks that a run being resumed used this data. Nothing is written before `begin`."""
        resuming = self.folder.is_trained() and not self.settings.clean
        if resuming:
            self._require_same(data)
        settings = self._saved_settings(data)
        self._require_agreement(f"{data.fingerprint} {settings['seed']} {settings['batch_size']}")
        assets = self.folder.read_record().assets if resuming else []
        self._record = Record(self.folder.recipe, settings, data.name, data.fingerprint, assets)
        self._new_assets = None if resuming else {}
        keras.utils.set_random_seed(self.settings.seed)

    def begin(self) -> None:
        """Writes the run folder. `batches` calls this, so no mistake before it costs an old run."""
        if self._new_assets is not None:
            self.folder.clear()
            self._record.assets = list(self._new_assets)
        self.folder.write_record(self._record)
        for name, content in (self._new_assets or {}).items():
            atomic.write(self.folder.asset_path(name), content)
        self._new_assets = None

    def test_split(self, load: Callable[[Any], Splits[T]]) -> T:
        """The test split of --data, or else of the very data that the run was trained on."""
        data = load(self.settings)
        if data.flag == self.folder.read_record().settings["data"]:
            self._require_same(data)
        return data.test

    def _require_same(self, data: Splits[Any]) -> None:
        record = self.folder.read_record()
        if record.fingerprint != data.fingerprint:
            now = "that data has changed" if record.data == data.name else f"this is {data.name}"
            flag = f"--data={record.settings['data']}" if record.settings["data"] else "that data"
            raise UserError(
                f"{self.folder.path} was trained on {record.data}, but {now}.\n"
                f"Give it {flag} as it was, choose another --model_dir, or train with --clean."
            )

    def _saved_settings(self, data: Splits[Any]) -> dict[str, Any]:
        specs, local = flags.specs(type(self.settings)), flags.specs(DeviceSettings)
        saved = {
            n: getattr(self.settings, n) for n, s in specs.items() if s.saved and n not in local
        }
        for name in ("eval_data", "data_dir"):
            saved[name] = saved[name] and os.path.abspath(os.path.expanduser(saved[name]))
        return {**saved, "data": data.flag}

    def _require_agreement(self, terms: str) -> None:
        hosts = self._hardware.hosts
        if any(hosts.gather(hosts.from_chief(terms.encode()) != terms.encode())):
            raise UserError("The hosts differ in data or flags. Give them all the same.")

    def asset(self, name: str, make: Callable[[], bytes] | None = None) -> bytes:
        """A file that belongs with the weights, such as a vocabulary. A new run calls `make`."""
        if make and self._new_assets is not None:
            hosts = self._hardware.hosts
            self._new_assets[name] = hosts.from_chief(make() if hosts.is_chief else b"")
            return self._new_assets[name]
        path = self.folder.asset_path(name)
        if not path.exists():
            raise UserError(f"{path} is missing. Copy the whole run folder, or train with --clean.")
        return path.read_bytes()

    def restore(self, model: keras.Model) -> int:
        """Loads the weights that did best in validation, or the --checkpoint. Returns the step."""
        checkpoint = self.folder.checkpoints.chosen(best=self.settings.checkpoint == "best")
        Saver({"model": model.variables}).restore(checkpoint.values)
        return checkpoint.progress["step"]

    def batches(
        self,
        batch_at: Callable[[int], Any],
        step: TrainStep,
        total_steps: int,
        *,
        unit: str = "rows",
        evaluate_every: int = 0,
        until: Callable[[Metrics], bool] | None = None,
    ) -> Iterator[Placed]:
        """Yields what is left of the batches. Call `step` on each.

        Between steps this resumes, reports, saves, and stops on a signal. `batch_at(i)` returns
        NumPy arrays, [rows, ...], and must depend on `i` and the seed alone. Evaluation is due
        ten times a run unless `evaluate_every` says otherwise, and `until(validation)` can end
        training early, which `break` cannot. Afterwards the model holds its best weights.
        """
        self.begin()
        self._loop = Loop(self.settings, self.folder, step, self._summaries)
        size = sum(math.prod(weight.shape) for weight in step.model.trainable_variables)
        console.say(f"Training {size:,} weights for {total_steps:,} steps in {self.folder.path}.")
        flagfile = (self.folder.path / "flags.txt").read_text(errors="replace")
        self._summaries.text("train", self._loop.state.step, "settings", flagfile)
        every = evaluate_every or max(math.ceil(total_steps / 10), 20)
        yield from self._loop.batches(batch_at, total_steps, every, unit, until)
        self._best_step = self.restore(step.model)

    @property
    def evaluation_due(self) -> bool:
        return self._loop.evaluation_due

    def report(
        self,
        validation: Metrics,
        *,
        sample: str = "",
        images: Mapping[str, np.ndarray] | None = None,
        pr_curve: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        """Records an evaluation. Its "loss" decides which checkpoint is the best."""
        step = self._loop.state.step
        validation = {name: float(v) for name, v in validation.items() if v is not None}
        self._loop.record_validation(validation)
        words = "  ".join(f"{name} {value:.4f}" for name, value in validation.items())
        console.say(f"step {step}  validation  {words}")
        self._summaries.scalars("validation", step, validation)
        if sample:
            self._summaries.text("validation", step, "sample", sample)
        for name, pixels in (images or {}).items():
            self._summaries.image("validation", step, name, pixels)
        if pr_curve:
            self._summaries.pr_curve("validation", step, *pr_curve)

    def finish(
        self, validation: Mapping[str, Any], test: Mapping[str, Any], sample: str, then: str
    ) -> None:
        """Writes results.json, and shows the scores, a sample and the flag to try next."""
        loop = self._loop
        total, count = loop.state.train_totals
        self._summaries.flush()
        progress = {
            "step": loop.state.step,
            "best_step": self._best_step,
            "finished": loop.finished,
            "train": {"loss": total / count if count else loop.state.train_loss},
            "timings": loop.timings,
        }
        self.conclude({**progress, "validation": validation, "test": test}, sample, then)

    def conclude(self, results: Mapping[str, Any], sample: str, then: str) -> None:
        """`finish`, for a recipe whose loop is not `batches`."""
        if not self._hardware.hosts.is_chief:
            return
        data = self.folder.read_record().data
        results = {**results, "data": data, "devices": self._hardware.names}
        atomic.write(self.folder.path / "results.json", to_json(results, indent=2) + "\n")
        print(f"\nStep {results['best_step']} of {results['step']}, on {data}")
        scores = {split: _numbers(results[split]) for split in ("validation", "test")}
        print(f"  {'':24}{'validation':>12}{'test':>12}")
        for name in scores["validation"] | scores["test"]:
            cells = (f"{s[name]:12.4f}" if name in s else " " * 12 for s in scores.values())
            print(f"  {name:24}{''.join(cells)}")
        print(f"\n{console.printable(sample)}\n" if sample else "", flush=True)
        if 2 * results["best_step"] < results["step"]:
            console.say(
                "The later steps did no better on new data, so these earlier weights are used.\n"
                "For those that know the training data best, pass --checkpoint=last."
            )
        elsewhere = self.settings.model_dir != f"runs/{self.folder.recipe}"
        where = [f"--model_dir={self.settings.model_dir}"] if elsewhere else []
        console.say(f"Try next: {command.with_flags(*then.split(), *where)}")


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON, with NumPy's numbers as plain ones."""
    return json.dumps(value, indent=indent, default=lambda number: number.item())


def _numbers(metrics: Mapping[str, Any]) -> Metrics:
    return {name: float(v) for name, v in metrics.items() if isinstance(v, float | np.floating)}
