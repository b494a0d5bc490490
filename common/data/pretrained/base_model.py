"""The model that a run starts from, and the record that ties the run to it."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.data.pretrained import config, hub
from common.data.pretrained.chat_format import ChatFormat
from common.data.pretrained.weights import Weights

_MARK = "fine_tuned_from"  # In the config.json of an export. Only such a folder is written over.


class Pretrained:
    def __init__(self, name: str, stored: bytes):
        """`name` is the value of --pretrained, and `stored` comes from `identify`.

        A name on the hub gives the revision that was stored, and any other must hold its files.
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
        folder = _folder_of(name, "")
        is_local = Path(name).expanduser().is_dir()
        record = {
            "name": name,
            "folder": str(folder) if is_local else "",
            "revision": "" if is_local else folder.name,
            "sha256": _digest(folder),
        }
        return json.dumps(record, indent=2).encode() + b"\n"

    def save(self, values: Mapping[str, np.ndarray], target: Path) -> Path:
        """Writes this model with other weights, as a folder that transformers loads."""
        is_export = _MARK in hub.read_json(target / "config.json", optional=True)
        if target.resolve() == self.folder.resolve() or (
            target.is_file() or (any(target.glob("*")) and not is_export)
        ):
            raise UserError(f"{target} holds something else. Choose another --export_dir.")
        settings = dict(hub.read_json(self.folder / "config.json"))
        settings |= {key: "float32" for key in ("dtype", "torch_dtype") if key in settings}
        settings[_MARK] = {key: self.record[key] for key in ("name", "revision", "sha256")}
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as name:
            scratch = Path(name)
            for path in _text_paths(self.folder):
                shutil.copyfile(path, scratch / path.name)
            (scratch / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
            self.weights.write(values, scratch / "model.safetensors")
            shutil.copymode(scratch / "config.json", scratch / "model.safetensors")
            for path in _text_paths(target):
                if not (scratch / path.name).exists():  # Of an export from another base.
                    path.unlink()
            for path in sorted(scratch.iterdir()):
                path.replace(target / path.name)
        console.say(f"Exported a model for transformers to {target}.")
        return target


def _folder_of(name: str, revision: str) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return path if name and path.is_dir() else hub.snapshot(name, revision)


def _text_paths(folder: Path) -> list[Path]:
    return [folder / name for name in hub.TEXT_FILES if (folder / name).exists()]


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in (*_text_paths(folder), *hub.weight_paths(folder)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
