"""The record that ties a run to the exact files of its pretrained model."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from common.base.errors import UserError
from common.data.pretrained import hub

Check = Callable[[hub.Json], object]


def identify(name: str, files: Sequence[str], check: Check) -> bytes:
    """Returns the model's name, revision and checksum. The arguments are those of `hub.fetch`."""
    folder = hub.fetch(name, files, "", check)
    is_local = os.path.isdir(os.path.expanduser(name))
    record = {
        "name": name,
        "folder": str(folder) if is_local else "",
        "revision": "" if is_local else folder.name,
        "sha256": _checksum(folder, files),
    }
    return json.dumps(record, indent=2).encode() + b"\n"


def locate(name: str, stored: bytes, files: Sequence[str], check: Check) -> Path:
    """Returns the folder of the model that `identify` recorded in `stored`.

    The stored name loads the stored revision. Any other name must hold the same files.
    """
    record = json.loads(stored)
    is_same = name == record["name"]
    source = record["folder"] if is_same and os.path.isdir(record["folder"]) else name
    folder = hub.fetch(source, files, record["revision"] if is_same else "", check)
    if (found := _checksum(folder, files)) != record["sha256"]:
        was = record["revision"] or record["sha256"]
        raise UserError(
            f"This run was trained from {record['name']} at revision {was[:12]}, and "
            f"{name} holds another model ({found[:12]}).\n"
            "Give --pretrained that model or a copy of it, or choose another --model_dir."
        )
    return folder


def _checksum(folder: Path, files: Sequence[str]) -> str:
    """Returns one SHA-256 for the contents of all the files that match the patterns."""
    digest = hashlib.sha256()
    for pattern in files:
        for path in sorted(folder.glob(pattern)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
