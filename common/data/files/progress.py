"""Shows progress while large data is read, and stops early if it will not fit in memory."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from common.base import console, host_memory
from common.data.files.archives import File

T = TypeVar("T")

LINE_SECONDS = 5
CHECK_BYTES = 8 << 20  # After each such part, the memory taken so far predicts the whole.
FIX = "Use a part of the data, or a machine with more memory."

_BUFFERS = 16 << 20  # Memory that does not grow with the data.


class Progress:
    """Prints a line every few seconds, so work that ends sooner prints nothing."""

    def __init__(self, what: str, total: int):
        self._what, self._total, self._last_line = what, total, time.monotonic()

    def update(self, done: int) -> None:
        if time.monotonic() - self._last_line >= LINE_SECONDS:
            console.say(f"{self._what}: {done / self._total:.0%}")
            self._last_line = time.monotonic()


def counted(items: Sequence[T] | np.ndarray, what: str) -> Iterator[T]:
    """Yields the items, and shows how many have been taken."""
    progress = Progress(what, len(items))
    for start in range(0, len(items), 1000):
        progress.update(start)
        yield from items[start : start + 1000]


def watched(files: Sequence[File], name: str, growth: float) -> list[File]:
    """Returns copies of the files that show progress and check the memory while they are read.

    `growth` is the caller's peak memory, as a multiple of the memory that reading takes.
    """
    total, positions = max(sum(file.size for file in files), 1), [0] * len(files)
    progress = Progress(f"Reading {name} ({host_memory.spelled(total)})", total)
    before, done, checked = host_memory.used(), 0, 0

    def on_read(index: int, position: int) -> None:
        nonlocal done, checked
        done, positions[index] = done + position - positions[index], position
        progress.update(done)
        checked = min(checked, done)  # A file may be read more than once.
        if done >= checked + CHECK_BYTES:
            checked, taken = done, max(host_memory.used() - before - _BUFFERS, 0)
            expected = growth * taken * total / done
            host_memory.require(expected - taken, f"Training on {name}", FIX)

    return [replace(file, on_read=partial(on_read, i)) for i, file in enumerate(files)]
