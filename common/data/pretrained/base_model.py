"""The pretrained model that a run starts from, and the record that ties the run to it."""

import json
import math
from collections.abc import Mapping
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from common.base import host_memory
from common.data.pretrained import config, exporting, hub, pinning
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.settings import GenerationSettings
from common.data.pretrained.weights import LlamaVariables, Weights, stored_shapes

_FILES = (*config.TEXT_FILES, *hub.WEIGHT_FILES)
_FORMER_DATE = "2024-07-26"  # What Llama 3's template wrote in runs that recorded no date.


class _Settings(Protocol):
    @property
    def pretrained(self) -> str: ...
    @property
    def tuning(self) -> str: ...
    @property
    def checkpoint(self) -> str: ...
    @property
    def mode(self) -> str: ...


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
        began = datetime.fromisoformat(self.record.get("date", _FORMER_DATE))
        self.chat_format = ChatFormat(self.folder, began)

    @staticmethod
    def identify(name: str, check: pinning.Check | None = None) -> bytes:
        """Returns a record of the model's name, revision and checksum, for the run folder."""
        check = check or partial(config.parse, name=name)
        hub.fetch(name, [*_FILES, *config.UNREAD_FILES], "", check)
        record = json.loads(pinning.identify(name, _FILES, check)) | {"date": str(date.today())}
        return json.dumps(record, indent=2).encode() + b"\n"

    @classmethod
    def of_run(cls, settings: _Settings, hardware: Any, run: Any) -> "Pretrained":
        """Opens the run's base model. A new run records it in assets/base.json."""
        name = settings.pretrained
        is_here = settings.mode == "export" or not (hardware.on_gpu or hardware.remote)
        check = partial(_require_memory, settings, len(hardware.devices) if is_here else 0)
        identify, parse = partial(cls.identify, name, check), partial(cls, name, check=check)
        if settings.checkpoint == "base" and not (
            run.folder.is_trained() and run.asset("base.json", parse=json.loads)["name"] == name
        ):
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


def _require_memory(settings: _Settings, copies: int, stored: hub.Json) -> None:
    """Refuses a model that is too large. `copies` is how many this machine's memory holds."""
    shapes = stored_shapes(config.parse(stored, settings.pretrained))
    count = sum(map(math.prod, shapes.values()))
    is_full, is_training = settings.tuning == "full", settings.mode == "train"
    is_wide = is_full or "float32" in (stored.get("dtype"), stored.get("torch_dtype"))
    size = (4 if is_wide else 2) * count
    if is_full and is_training:  # Adam's two moments and the gradients, and a checkpoint.
        needed = (4 * copies + 3) * size
    else:  # Loading copies the largest variable, which is up to half of the model.
        needed = (2 * copies + 1) * size // 2 + (3 * size if is_full else 0)
    fix = "Choose a smaller --pretrained, or a machine with more memory or a GPU."
    fix = f"--tuning=lora needs much less. {fix}" if is_full and is_training else fix
    host_memory.require(needed, f"{settings.pretrained}, with {count:,} weights,", fix)
