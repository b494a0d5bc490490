"""Renaming the weights in a checkpoint."""

from collections.abc import Mapping

import numpy as np

Weights = Mapping[str, np.ndarray]


def renamed(values: Weights, names: Mapping[str, str]) -> Weights:
    """`names` maps old keys, such as `model/a/kernel.0`, to new ones. Adam's slots follow."""
    moves = dict(names)
    for optimizer in {key.rpartition("/")[0] for key in values if key.startswith("optimizer/")}:
        for slot in ("momentum", "velocity"):
            moves |= {
                _slot(optimizer, a, slot): _slot(optimizer, b, slot) for a, b in names.items()
            }
    return {moves.get(key, key): value for key, value in values.items()}


def _slot(optimizer: str, key: str, slot: str) -> str:
    path, _, number = key.removeprefix("model/").rpartition(".")
    return f"{optimizer}/{path.replace('/', '_')}_{slot}.{number}"
