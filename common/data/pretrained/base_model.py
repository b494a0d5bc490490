"""The pretrained model that a run starts from, and the record that ties the run to it."""

import json
import math
from collections.abc import Callable, Mapping, Sized
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from common.base import host_memory
from common.data.pretrained import config, exporting, hub, pinning
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.packing import SHORTEST_ROW
from common.data.pretrained.settings import GenerationSettings
from common.data.pretrained.weights import LlamaVariables, Weights, stored_shapes

_FILES = (*config.TEXT_FILES, *hub.WEIGHT_FILES)
_DEFAULT_DATE = "2024-07-26"  # For a run that recorded no date. Llama 3's template wrote this one.
_Parsed = TypeVar("_Parsed")


class _Settings(Protocol):
    """The flags that choose the model and decide how much memory it needs."""

    @property
    def pretrained(self) -> str: ...
    @property
    def tuning(self) -> str: ...
    @property
    def checkpoint(self) -> str: ...
    @property
    def mode(self) -> str: ...
    @property
    def batch_size(self) -> int: ...
    @property
    def accumulate(self) -> int: ...
    @property
    def max_length(self) -> int: ...


class _Hardware(Protocol):
    """The part of `devices.Hardware` that tells where the weights will be."""

    @property
    def devices(self) -> Sized: ...
    @property
    def steps(self) -> Sized: ...
    @property
    def on_gpu(self) -> bool: ...
    @property
    def remote(self) -> object: ...


class _Folder(Protocol):
    def is_trained(self) -> bool: ...


class _Run(Protocol):
    """The part of `Run` that stores the record."""

    @property
    def folder(self) -> _Folder: ...

    def asset(
        self, name: str, make: Callable[[], bytes] | None, *, parse: Callable[[bytes], _Parsed]
    ) -> _Parsed: ...


class Pretrained:
    def __init__(self, name: str, stored: bytes, check: pinning.Check | None = None):
        """`name` is the value of --pretrained, and `stored` comes from `identify`.

        The stored name loads the stored revision. Any other name must hold the same files.
        """
        self.record: dict[str, str] = json.loads(stored)
        check = check or partial(config.parse, name=name)
        self.folder = pinning.locate(name, stored, _FILES, check)
        self.config = config.parse(hub.read_json(self.folder / "config.json"), name)
        self.weights = Weights(self.folder, self.config)
        began = datetime.fromisoformat(self.record.get("date", _DEFAULT_DATE))
        self.chat_format = ChatFormat(self.folder, began)

    @staticmethod
    def identify(name: str, check: pinning.Check | None = None) -> bytes:
        """Returns a record of the model's name, revision and checksum, for the run folder."""
        check = check or partial(config.parse, name=name)
        record = json.loads(pinning.identify(name, _FILES, check)) | {"date": str(date.today())}
        return json.dumps(record, indent=2).encode() + b"\n"

    @classmethod
    def of_run(cls, settings: _Settings, hardware: _Hardware, run: _Run) -> "Pretrained":
        """Opens the run's base model. A new run records it in assets/base.json."""
        name, check = settings.pretrained, partial(_require_memory, settings, hardware)
        identify, parse = partial(cls.identify, name, check), partial(cls, name, check=check)
        if settings.checkpoint == "base":
            stored = run.folder.is_trained() and run.asset("base.json", None, parse=json.loads)
            if not stored or stored["name"] != name:
                return parse(identify())
        return run.asset("base.json", identify, parse=parse)

    def variables(self, trainable: bool) -> LlamaVariables:
        """Loads the weights into variables. Call this within `hardware.scope()`."""
        return LlamaVariables(self.weights, self.config, trainable)

    def save(
        self,
        values: Mapping[str, np.ndarray],
        target: Path,
        system: str = "",
        settings: GenerationSettings | None = None,
    ) -> Path:
        """Writes this model with other weights, in the --export_format.

        `system` becomes the default system prompt, and `settings` the defaults for generation.
        """
        origin = {key: self.record[key] for key in ("name", "revision", "sha256")}
        settings = settings or GenerationSettings()
        exporting.write(self.folder, self.config, origin, values, target, system, settings)
        return target


def _require_memory(settings: _Settings, hardware: _Hardware, stored: hub.Json) -> None:
    """Refuses a model or a batch that is too large for this machine, given only config.json."""
    sizes = config.parse(stored, settings.pretrained)
    count = sum(map(math.prod, stored_shapes(sizes).values()))
    is_full = settings.tuning == "full"
    is_float32 = is_full or "float32" in (stored.get("dtype"), stored.get("torch_dtype"))
    size = (4 if is_float32 else 2) * count
    will_train = settings.mode == "train" and not hardware.steps
    is_exporting = settings.mode in ("train", "export") and not will_train
    on_host = 0 if hardware.on_gpu or hardware.remote else len(hardware.devices)
    copies = 1 if is_exporting else on_host

    needed = copies * size + size // 2  # Loading copies a variable of up to half of the model.
    what = f"{settings.pretrained}, with {count:,} weights,"
    fix = "Choose a smaller --pretrained, or a machine with more memory or a GPU."
    if is_full:  # A checkpoint has Adam's two moments too. Training also holds the gradients.
        needed += (3 + 3 * copies * will_train) * size
        fix = f"Training with --tuning=lora needs much less. {fix}"
    host_memory.require(needed, what, fix)
    if will_train and copies:
        rows = math.ceil(settings.batch_size / settings.accumulate)
        tokens = rows * (settings.max_length or SHORTEST_ROW)
        needed += 4 * tokens * (sizes.layers * sizes.width + 6 * sizes.hidden)
        fix = "Raise --accumulate, or lower --batch_size or --max_length."
        host_memory.require(needed, f"Training on {tokens:,} tokens at a time", fix)
