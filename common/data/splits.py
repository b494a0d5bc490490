"""Data as a recipe receives it: three splits, and a record of which examples each one holds."""

import contextlib
import contextvars
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.base.settings.data import DataSettings
from common.data import sources

T = TypeVar("T")
S = TypeVar("S", bound=DataSettings)
NAMES = ("train", "validation", "test")


class Used(NamedTuple):
    """The keys of the examples that one run has used."""

    noun: str
    basis: str
    trained: np.ndarray
    validated: np.ndarray

    def ruled_out(self, split: str) -> np.ndarray:
        """The keys that a held-out split must not have.

        Validation examples were used to choose the weights, so they cannot be test examples.
        """
        return np.concatenate([self.trained, self.validated]) if split == "test" else self.trained


used_earlier: contextvars.ContextVar[Sequence[Used]] = contextvars.ContextVar("used", default=())


@dataclass(frozen=True)
class Splits(Generic[T]):
    train: T
    validation: T
    test: T
    name: str = ""  # The name in messages and results.json. The default comes from --data.
    flag: str | None = None  # The value of --data that finds this data again, if not as given.
    fingerprint: str = ""  # A hash of the training and validation data. The default is computed.
    note: str = ""  # Anything that a reader of the scores must know.
    held_out: tuple[str, ...] = ("validation", "test")  # The splits that are not trained on.
    basis: str = ""  # What `Examples.keys` must know to give a later file the same keys.
    # A `Loader` fills these in: each split's `Examples.keys`, and what training will use.
    keys: Mapping[str, np.ndarray] = field(default_factory=dict)
    used: Used | None = None

    def __post_init__(self) -> None:
        if not self.fingerprint:
            stamp = fingerprint(_parts([self.train, self.validation]))
            object.__setattr__(self, "fingerprint", stamp)

    def identity(self) -> dict[str, str]:
        """A fingerprint of each split, where its contents can be hashed."""
        found = {}
        for name in NAMES:
            split = self.keys[name] if self.keys else getattr(self, name)
            with contextlib.suppress(TypeError):
                found[name] = fingerprint([split] if self.keys else _parts(split, contents=True))
        return found


@dataclass(frozen=True)
class Examples(Generic[T]):
    """How to read, identify and filter the examples of one kind of data."""

    noun: str  # Such as "row".
    read: Callable[..., T]  # Reads a whole file, given its path and the settings.
    keys: Callable[[T, str], np.ndarray]  # Copies get equal keys. It is given `Splits.basis`.
    select: Callable[[T, np.ndarray], T]  # Keeps the examples that a mask marks.
    # Marks the keys that are among other keys. It is also given the basis.
    matches: Callable[[np.ndarray, np.ndarray, str], np.ndarray] = lambda a, b, _: np.isin(a, b)

    def keys_by_split(self, data: Splits[T]) -> dict[str, np.ndarray]:
        return {name: self.keys(getattr(data, name), data.basis) for name in NAMES}

    def are_new(self, split: T, name: str, runs: Sequence[Used]) -> np.ndarray:
        """Marks the examples that the named split may still use after these runs."""
        found = [
            self.matches(self.keys(split, run.basis), run.ruled_out(name), run.basis)
            for run in runs
            if run.noun == self.noun
        ]
        return ~np.any(found, axis=0) if found else np.ones(1, bool)

    def keep_new(self, split: T, is_new: np.ndarray, source: str) -> T:
        """Leaves out the examples that training has used, which would inflate a score."""
        if is_new.all():
            return split
        if not is_new.any():
            raise UserError(
                f"Every {self.noun} of {source} is used in training, so a score on it would not "
                f"be a test score.\nGive --eval_data a file of new {self.noun}s."
            )
        console.say(
            f"Scoring {console.count(int(is_new.sum()), self.noun)} of {source}, and leaving out "
            f"{int((~is_new).sum()):,} that training uses."
        )
        return self.select(split, is_new)


class Loader(Generic[S, T]):
    """A function from settings to `Splits`, whose test examples are checked to be new."""

    def __init__(self, examples: Examples[T], load: Callable[[S], Splits[T]]):
        self.examples, self._load = examples, load
        functools.update_wrapper(self, load)

    def __call__(self, settings: S) -> Splits[T]:
        data = self._load(settings)
        keys = data.keys or self.examples.keys_by_split(data)
        used = Used(self.examples.noun, data.basis, keys["train"], keys["validation"])
        data = replace(data, keys=keys, used=used)
        if settings.eval_data and settings.split_version > 1:
            is_new = self.examples.are_new(data.test, "test", [used])
            data = self._with_new(data, "test", is_new, settings.eval_data)
        for name in data.held_out:
            is_new = self.examples.are_new(getattr(data, name), name, used_earlier.get())
            if is_new.any():
                data = self._with_new(data, name, is_new, f"the {name} split")
            else:
                note = "The run in --init_from has used the data that would be held out."
                held_out = tuple(other for other in data.held_out if other != name)
                data = replace(data, held_out=held_out, note=note)
        return data

    def _with_new(self, data: Splits[T], name: str, is_new: np.ndarray, source: str) -> Splits[T]:
        if is_new.all():
            return data
        split = self.examples.keep_new(getattr(data, name), is_new, source)
        data = replace(data, **{name: split})  # type: ignore[arg-type]
        return replace(data, keys={**data.keys, name: self.examples.keys(split, data.basis)})


def loads(examples: Examples[T]) -> Callable[[Callable[[S], Splits[T]]], Loader[S, T]]:
    """Makes the decorated function a `Loader` of these examples."""
    return functools.partial(Loader, examples)


@contextlib.contextmanager
def excluding(runs: Sequence[Used]) -> Iterator[None]:
    """Loaders in the block hold out nothing that these runs have used, for --init_from."""
    token = used_earlier.set(runs)
    try:
        yield
    finally:
        used_earlier.reset(token)


def separated(data: Splits[T], examples: Examples[T], settings: DataSettings) -> Splits[T]:
    """Keeps the copies of a held-out example out of training.

    If that would remove most of the training split, the data is too repetitive to hold any out.
    """
    keys = examples.keys_by_split(data)
    own = [name for name in data.held_out if name != "test" or not settings.eval_data]
    if settings.split_version == 1 or not own:
        return replace(data, keys=keys)
    is_copy = np.isin(keys["train"], np.concatenate([keys[name] for name in own]))
    if is_copy.mean() > 0.75:
        note = "The data has too many duplicates, so none could be held out for scoring."
        console.say(note)
        held_out = tuple(name for name in data.held_out if name not in own)
        return replace(data, keys=keys, held_out=held_out, note=note)
    if is_copy.any():
        copies = console.count(int(is_copy.sum()), examples.noun)
        console.say(f"Leaving {copies} out of training, as duplicates of held-out data.")
        data = replace(data, train=examples.select(data.train, ~is_copy))
        keys["train"] = keys["train"][~is_copy]
    return replace(data, keys=keys)


def selected(items: list[T], mask: np.ndarray) -> list[T]:
    return list(itertools.compress(items, mask))


def keys_of(examples: Iterable[str]) -> np.ndarray:
    """A uint64 hash of each string."""
    encoded = (example.encode(errors="surrogatepass") for example in examples)
    digests = (hashlib.blake2b(each, digest_size=8).digest() for each in encoded)
    return np.fromiter(digests, "S8").view("<u8")


def _parts(value: object, contents: bool = False) -> Iterator[str | np.ndarray]:
    """Yields what to hash. Without `contents`, that is a path's name and a Dataset's shapes."""
    if isinstance(value, Mapping):
        yield from _parts(list(value.items()), contents)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, contents)
    elif isinstance(value, PurePath):
        yield from sources.of_files([str(value)]) if contents else [value.name]
    elif value is None or isinstance(value, str | bytes | int | float | range):
        yield str(value)
    elif hasattr(value, "element_spec"):
        yield from sources.of_pipeline(value) if contents else [repr(value.element_spec)]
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
