"""Presents a run folder of an earlier format as one of the current format.

Reading a folder never rewrites it. Each module here holds what changed for one kind of run.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from common.base.flags import Value, Values
from common.training.migrations import census, chatbot, finetune, shakespeare, tables

Weights = Mapping[str, np.ndarray]

# The value of each flag in runs that were saved before it existed.
FORMER_FLAGS: dict[str, Value] = {"init_from": "", "dialogue_format": "1.0", "split_version": 1}
PATH_FLAGS = ["data", "eval_data", "data_dir", "init_from", "pretrained"]  # In formats 1 and 2.
# Why a recipe may now get other examples from the same file than in formats 1 and 2.
READER_CHANGES = dict.fromkeys(("chatbot", "finetune"), chatbot.READER_CHANGES)
_RECIPES = {"census": census, "chatbot": chatbot, "finetune": finetune, "shakespeare": shakespeare}


def settings(recipe: str, saved: Values, assets: Path) -> dict[str, Value]:
    """The flags of a run of format 1 or 2. A copy of a recipe keeps its own flags as they are."""
    migrated = {**FORMER_FLAGS, **saved}
    if migrated["dialogue_format"] == "1.0":
        migrated |= {"dialogue_format": "auto", "hold_out": "always"}
    for module in filter(None, (tables, _RECIPES.get(recipe))):
        migrated = module.settings({**module.FORMER_FLAGS, **migrated}, assets)
    return migrated


def weights(values: Weights, misfit: Callable[[Weights], str]) -> Weights:
    """A checkpoint under the names that the model has, if renaming its weights makes it fit."""
    if not misfit(values):
        return values
    candidates = (each for module in _RECIPES.values() for each in module.weights(values))
    return next((each for each in candidates if not misfit(each)), values)


def with_state_unpacked(values: Weights, parts: Sequence[tuple[int, type]]) -> Weights:
    """Format 1 stored the recurrent state as one float array. `parts` are widths and dtypes."""
    packed = values.get("step/carried.0")
    if packed is None or len(parts) < 2 or "step/carried.1" in values:
        return values
    ends = np.cumsum([width for width, _ in parts])
    if ends[-1] != packed.shape[-1]:
        return values
    arrays = zip(np.split(packed, ends[:-1], axis=-1), parts, strict=True)
    typed: list[np.ndarray] = [array.astype(dtype) for array, (_, dtype) in arrays]
    return {**values, **{f"step/carried.{i}": array for i, array in enumerate(typed)}}
