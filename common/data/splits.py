"""Data as a recipe receives it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Splits(Generic[T]):
    train: T
    validation: T
    test: T
    name: str  # For people, and for results.json.
    flag: str  # The value of --data that finds this data again.
    fingerprint: str  # Of the training and validation splits' contents.


def fingerprint(parts: Iterable[str | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        for start in range(0, len(part), 1 << 20):
            piece = part[start : start + (1 << 20)]
            digest.update(piece.encode() if isinstance(piece, str) else piece.tobytes())
        digest.update(b"\0")
    return digest.hexdigest()[:16]
