"""Which examples a run has used, so that no later score includes them."""

import io
import os
import zipfile
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.data.splits import Loader, Splits, Used
from common.training.folder import RunFolder

T = TypeVar("T")


def packed(runs: Sequence[Used]) -> bytes:
    """The contents of examples.npz."""
    arrays = {f"{name}.{i}": v for i, run in enumerate(runs) for name, v in run._asdict().items()}
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def used_by(folder: RunFolder) -> list[Used]:
    """Returns the examples that the run has used, then those of the runs that it started from.

    The list is empty for a recipe with a loader of its own, and for formats 1 and 2.
    """
    try:
        with folder.examples.open("rb") as file, np.load(file) as archive:
            count = len(archive) // len(Used._fields)
            rows = [[archive[f"{name}.{i}"] for name in Used._fields] for i in range(count)]
        return [Used(str(noun), str(basis), *keys) for noun, basis, *keys in rows]
    except FileNotFoundError:
        return []
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise UserError(
            f"{folder.examples} is damaged. Restore it from a copy of the run folder, or delete it "
            "and run the training command again, which rebuilds it."
        ) from None


def to_score(loader: Loader[RunSettings, T], settings: RunSettings, folder: RunFolder) -> T:
    """The run's own test split, or else the new examples in --eval_data or in other --data."""
    source, examples, stored = settings.eval_data, loader.examples, used_by(folder)
    if source:
        split = examples.read(source, settings)
    else:
        source, is_file = settings.data, os.path.exists(os.path.expanduser(settings.data))
        try:
            data = loader(settings)
        except UserError:
            if not is_file:
                raise
        else:
            if has_same_split(folder, data):
                return _own_test_split(data, folder, has_record=bool(stored))
        if not stored:
            raise UserError(
                f"{source or 'The standard data set'} is not the data that {folder.path} was "
                "trained on and split, or this release reads it differently. That run has no "
                "record of the examples it used.\n"
                f"Give --eval_data a file of new {examples.noun}s, or --data the original file."
            )
        split = examples.read(source, settings) if is_file else data.test
    if not stored:
        return split
    if settings.split_version == 1 and source == folder.read_record().settings.get("eval_data"):
        return split
    is_new = examples.are_new(split, "test", stored)
    return examples.keep_new(split, is_new, source or "the test split")


def has_same_split(folder: RunFolder, data: Splits[T], has_eval_data: bool = False) -> bool:
    """Whether `data` trains and validates on the same examples as the run."""
    record = folder.read_record()
    if record.fingerprint != data.fingerprint:
        return False
    if not record.split:  # Formats 1 and 2 record only what the split depends on.
        return bool(record.settings.get("eval_data")) == has_eval_data
    ours = data.identity()
    return all(record.split.get(name) == ours.get(name) for name in ("train", "validation"))


def _own_test_split(data: Splits[T], folder: RunFolder, has_record: bool) -> T:
    if "test" not in data.held_out:
        if has_record:
            raise UserError(
                f"{folder.path} has no test split, because all its data was trained on.\n"
                "Give --eval_data a file of new examples."
            )
        console.say("This run held nothing out, so these are scores on its training data.")
    return data.test
