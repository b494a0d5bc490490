"""What has changed for stored runs of the finetune recipe."""

import re
from pathlib import Path

import numpy as np

from common.base.flags import Value
from common.training.migrations.renaming import Weights, renamed

FORMER_FLAGS: dict[str, Value] = {"reword": 0.0, "replay": 0.0}


def settings(saved: dict[str, Value], assets: Path) -> dict[str, Value]:
    return saved


def weights(values: Weights) -> list[Weights]:
    """Each way to give an earlier checkpoint's weights their current names."""
    names = {
        f"model/adapters/{matrix}_{old}.0": f"model/lora/{matrix}_{new}.0"
        for matrix in ("attention_in", "attention_out", "mlp_in", "mlp_out")
        for old, new in (("down", "a"), ("up", "b"))
    }
    return [renamed(values, names), _stacked(values)]


def _stacked(values: Weights) -> Weights:
    """Full tuning kept each block's weights apart, as in `model/mlp_in.3.0`. So did Adam."""
    migrated: dict[str, np.ndarray] = {}
    blocks: dict[str, dict[int, np.ndarray]] = {}
    for key, value in values.items():
        if found := re.fullmatch(r"(.*/(?:attention|mlp)_[a-z]+)\.(\d+)((?:_[a-z]+)?\.0)", key):
            blocks.setdefault(found[1] + found[3], {})[int(found[2])] = value
        else:
            migrated[key] = value
    return migrated | {key: np.stack([by[i] for i in sorted(by)]) for key, by in blocks.items()}
