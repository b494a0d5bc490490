"""Data as a recipe receives it."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Splits(Generic[T]):
    train: T
    validation: T
    test: T
    name: str = ""  # For people, and for results.json. Unset: from --data.
    flag: str | None = None  # The value of --data that finds this data again. Unset: as given.
    fingerprint: str = ""  # Of the training and validation splits' contents. Unset: taken here.
    note: str = ""  # What a reader of the scores must know, such as that nothing was held out.

    def __post_init__(self) -> None:
        if not self.fingerprint:
            stamp = fingerprint(_parts([self.train, self.validation]))
            object.__setattr__(self, "fingerprint", stamp)


def _parts(value: object) -> Iterator[str | np.ndarray]:
    """A `tf.data.Dataset` is known by the shapes and types of its elements, and a path by name."""
    if isinstance(value, Mapping):
        yield from _parts(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, PurePath):
        yield value.name
    elif value is None or isinstance(value, str | bytes | int | float | range):
        yield str(value)
    elif hasattr(value, "element_spec"):
        yield repr(value.element_spec)
    elif hasattr(value, "__array__"):
        array = np.asarray(value)
        yield from _parts(array.tolist()) if array.dtype == object else [np.atleast_1d(array)]
    else:
        raise TypeError(f"Give `Splits` a `fingerprint` for its {type(value).__name__}.")


def fingerprint(parts: Iterable[str | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        for start in range(0, len(part), 1 << 20):
            piece = part[start : start + (1 << 20)]
            digest.update(piece.encode() if isinstance(piece, str) else piece.tobytes())
        digest.update(b"\0")
    return digest.hexdigest()[:16]
