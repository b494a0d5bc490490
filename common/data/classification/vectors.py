"""Computes the vectors of texts, and keeps those of a run's examples in its folder."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from common.base import atomic, console
from common.base.backend import Nest
from common.data.classification import batches
from common.data.classification.encoder import SentenceEncoder
from common.data.files.progress import Progress
from common.data.splits import fingerprint
from common.nn.bert import Bert

FILE = "vectors.npz"
BATCH_TOKENS = 2048  # On a CPU, a larger batch is no faster.


class Hardware(Protocol):
    """The part of `devices.Hardware` that a classifier uses."""

    @property
    def on_gpu(self) -> bool: ...

    def predict(self, fn: Callable[..., Nest], data: Nest, /) -> Nest: ...


class TextVectors:
    def __init__(self, encoder: Bert, base: SentenceEncoder, hardware: Hardware, folder: Path):
        self.base, self.hardware = base, hardware
        self._encoder, self._path = encoder, folder / FILE
        self._latest = "", np.zeros(0)  # What `of_known` last returned, and its key.

    def of(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the vectors, [texts, width], by the encoder's current weights."""
        ids = self.base.tokenize(texts)
        lengths = np.array([len(each) for each in ids])
        order = np.argsort(-lengths, kind="stable")
        tokens = BATCH_TOKENS * (16 if self.hardware.on_gpu else 1)
        parts = [order[part] for part in batches.slices(lengths[order], tokens, tokens)]
        progress = Progress(f"Encoding {console.count(len(texts), 'text')}", len(parts))

        def inputs() -> Iterator[np.ndarray]:
            for done, rows in enumerate(parts):
                progress.update(done)
                yield batches.padded(ids, rows, lengths[rows[0]])

        return self.hardware.predict(self._encoder, inputs())[np.argsort(order)]

    def of_known(self, texts: Sequence[str]) -> np.ndarray:
        """The same as `of`, but it reuses vectors that came from the same texts and weights."""
        weights = (weight.numpy() for weight in self._encoder.weights)
        key = fingerprint([self.base.checksum, *texts, *weights])
        if self._latest[0] != key:
            with (
                contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
                self._path.open("rb") as file,
                np.load(file) as stored,
            ):
                self._latest = key, stored[key]
        if self._latest[0] != key:
            self._latest = key, self.of(texts)
        return self._latest[1]

    def save(self) -> None:
        """Stores what `of_known` last returned, so that later commands start at once."""
        with atomic.replacing(self._path) as file:
            np.savez(file, allow_pickle=False, **dict([self._latest]))
