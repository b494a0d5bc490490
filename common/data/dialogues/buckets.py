"""Batches of sequence pairs of like length, in only a few shapes, since each shape is compiled."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from common.data.dialogues.packed import Packed

Sequences = Sequence[Sequence[int]]
Batch = tuple[np.ndarray, np.ndarray]

MOST_WIDTHS = (2, 4)  # For sources and for targets, whose padding costs more.


def padded(sequences: Sequences, width: int = 0) -> np.ndarray:
    """[rows, width], with zeros on the right."""
    rows = np.zeros((len(sequences), width or max(map(len, sequences))), np.int32)
    for row, sequence in zip(rows, sequences, strict=True):
        row[: len(sequence)] = sequence
    return rows


def _widths(lengths: np.ndarray, most: int) -> np.ndarray:
    """Each sequence's width, among the `most` widths that need the least padding in all."""
    values, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])

    @functools.cache
    def cheapest(top: int, widths: int) -> tuple[int, tuple[int, ...]]:
        """The cost and the widths for the `top` shortest lengths."""
        options: list[tuple[int, tuple[int, ...]]] = [(below[top] * values[top - 1], ())]
        for cut in range(1, top if widths > 1 else 1):
            cost, lower = cheapest(cut, widths - 1)
            options.append((cost + (below[top] - below[cut]) * values[top - 1], lower))
        cost, lower = min(options)
        return cost, (*lower, values[top - 1])

    chosen = np.array(cheapest(len(values), most)[1])
    return chosen[np.searchsorted(chosen, lengths)]


def bucketed(
    sources: Sequences | Packed, targets: Sequences | Packed, batch_size: int, seed: int
) -> tuple[Callable[[int], Batch], int]:
    """Returns the function from a step to its batch, and the number of steps in an epoch.

    Batches have `batch_size` rows on average: more of short targets and fewer of long ones, so
    that every target token weighs the same.
    """
    sides = [side if isinstance(side, Packed) else Packed.of(side) for side in (sources, targets)]
    lengths = [side.lengths for side in sides]
    plenty = len(sources) >= 64 * batch_size  # Or compiling would cost more than padding.
    widths = [
        _widths(n, most if plenty else 1) for n, most in zip(lengths, MOST_WIDTHS, strict=True)
    ]
    buckets: list[tuple[tuple[int, int], np.ndarray, int, int]] = []
    slots: list[tuple[int, int]] = []  # A bucket, and one of its batches.
    for source_width, target_width in itertools.product(*map(np.unique, widths)):
        members = np.flatnonzero((widths[0] == source_width) & (widths[1] == target_width))
        if not len(members):
            continue
        rows = math.ceil(batch_size * lengths[1].mean() / lengths[1][members].mean())
        rows = rows if rows < 24 else 16 * round(rows / 16)  # Whole vectors, for the processor.
        shape = (math.ceil(len(members) / rows), min(rows, len(members)))
        slots += [(len(buckets), i) for i in range(shape[0])]
        buckets.append((shape, members, source_width, target_width))

    @functools.lru_cache(maxsize=2)
    def plan(epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        random = np.random.default_rng([seed, epoch])
        rows = [np.resize(random.permutation(members), shape) for shape, members, *_ in buckets]
        return random.permutation(slots), rows

    def batch_at(step: int) -> Batch:
        order, rows = plan(step // len(slots))
        bucket, i = order[step % len(slots)]
        *_, source_width, target_width = buckets[bucket]
        source, target = (side[rows[bucket][i]] for side in sides)
        return source.padded(source_width), target.padded(target_width)

    return batch_at, len(slots)


def each_once(sources: Sequences, targets: Sequences, tokens: int = 4096) -> Iterator[Batch]:
    """Every pair once, for evaluation, in batches of about so many tokens."""
    pairs = sorted(zip(sources, targets, strict=True), key=lambda pair: -len(pair[1]))
    start = 0
    while start < len(pairs):
        part = pairs[start : start + min(256, math.ceil(tokens / len(pairs[start][1])))]
        yield padded([source for source, _ in part]), padded([target for _, target in part])
        start += len(part)
