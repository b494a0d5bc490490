"""The pretrained model that a run starts from, and the record that ties the run to it."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from common.base.errors import UserError
from common.data.pretrained import config, exporting, hub
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.settings import GenerationSettings
from common.data.pretrained.weights import LlamaVariables, Weights


class Pretrained:
    def __init__(self, name: str, stored: bytes):
        """`name` is the value of --pretrained, and `stored` comes from `identify`.

        The stored name loads the stored revision. Any other name must hold the same files.
        """
        self.record: dict[str, str] = json.loads(stored)
        is_same = name == self.record["name"]
        folder, revision = (self.record[key] if is_same else "" for key in ("folder", "revision"))
        self.folder = _folder_of(folder if Path(folder).is_dir() and folder else name, revision)
        self.config = config.parse(hub.read_json(self.folder / "config.json"), name)
        self.weights = Weights(self.folder, self.config)
        self.chat_format = ChatFormat(self.folder)
        if (found := _digest(self.folder)) != self.record["sha256"]:
            was = self.record["revision"] or self.record["sha256"]
            raise UserError(
                f"This run was trained from {self.record['name']} at revision {was[:12]}, and "
                f"{name} holds another model ({found[:12]}).\n"
                "Give --pretrained that model or a copy of it, or choose another --model_dir."
            )

    @staticmethod
    def identify(name: str) -> bytes:
        """Returns a record of the model's name, revision and checksum, for the run folder."""
        folder = _folder_of(name, "")
        is_local = Path(name).expanduser().is_dir()
        record = {
            "name": name,
            "folder": str(folder) if is_local else "",
            "revision": "" if is_local else folder.name,
            "sha256": _digest(folder),
        }
        return json.dumps(record, indent=2).encode() + b"\n"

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
        """Writes this model with other weights, as a folder that transformers loads.

        `system` becomes the default system prompt, and `settings` the defaults for generation.
        """
        origin = {key: self.record[key] for key in ("name", "revision", "sha256")}
        with exporting.model_folder(target, self.folder, origin) as scratch:
            exporting.set_default_system(scratch, system)
            if settings:
                exporting.set_generation_defaults(scratch, settings)
            self.weights.write(values, scratch / "model.safetensors")
        return target


def _folder_of(name: str, revision: str) -> Path:
    files = *config.TEXT_FILES, *hub.WEIGHT_FILES
    return hub.fetch(name, files, revision, lambda found: config.parse(found, name))


def _digest(folder: Path) -> str:
    return hub.checksum([*config.text_paths(folder), *hub.weight_paths(folder)])
