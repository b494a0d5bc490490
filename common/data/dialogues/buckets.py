"""Batches of sequence pairs of similar length. There are few shapes, because each is compiled."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from common.data.dialogues.packed import Packed

Sequences = Sequence[Sequence[int]]
Batch = tuple[np.ndarray, np.ndarray]

# The number of widths that sources and targets may have. Padding costs more in a target.
_MAX_WIDTHS = (2, 4)


def padded(sequences: Sequences, width: int = 0) -> np.ndarray:
    """[rows, width], with zeros on the right."""
    rows = np.zeros((len(sequences), width or max(map(len, sequences))), np.int32)
    for row, sequence in zip(rows, sequences, strict=True):
        row[: len(sequence)] = sequence
    return rows


def _widths(lengths: np.ndarray, most: int) -> np.ndarray:
    """Chooses the `most` widths that need the least padding, and returns each sequence's width."""
    values, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])

    @functools.cache
    def cheapest(top: int, widths: int) -> tuple[int, tuple[int, ...]]:
        """Returns the padded size and the best widths for the `top` shortest lengths."""
        options: list[tuple[int, tuple[int, ...]]] = [(below[top] * values[top - 1], ())]
        for cut in range(1, top if widths > 1 else 1):
            cost, lower = cheapest(cut, widths - 1)
            options.append((cost + (below[top] - below[cut]) * values[top - 1], lower))
        cost, lower = min(options)
        return cost, (*lower, values[top - 1])

    chosen = np.array(cheapest(len(values), most)[1])
    return chosen[np.searchsorted(chosen, lengths)]


def _is_skewed(lengths: np.ndarray) -> bool:
    """Whether a few long sequences would make a batch of one width mostly padding."""
    return lengths.max() > max(64, 4 * lengths.mean())


def bucketed(
    sources: Sequences | Packed, targets: Sequences | Packed, batch_size: int, seed: int
) -> tuple[Callable[[int], Batch], int]:
    """Returns the function from a step to its batch, and the number of steps in an epoch.

    Batches have `batch_size` rows on average. A batch of short targets has more rows than one of
    long targets, so that every target token has the same weight.
    """
    sides = [side if isinstance(side, Packed) else Packed.of(side) for side in (sources, targets)]
    lengths = [side.lengths for side in sides]
    plenty = len(sources) >= 64 * batch_size  # Otherwise compiling costs more than padding.
    widths = [
        _widths(n, most if plenty or _is_skewed(n) else 1)
        for n, most in zip(lengths, _MAX_WIDTHS, strict=True)
    ]
    buckets: list[tuple[tuple[int, int], np.ndarray, int, int]] = []
    slots: list[tuple[int, int]] = []  # A bucket, and one of its batches.
    for source_width, target_width in itertools.product(*map(np.unique, widths)):
        members = np.flatnonzero((widths[0] == source_width) & (widths[1] == target_width))
        if not len(members):
            continue
        rows = math.ceil(batch_size * lengths[1].mean() / lengths[1][members].mean())
        rows = rows if rows < 24 else 16 * round(rows / 16)  # This fills a CPU's SIMD registers.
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
    """Yields every pair once, for evaluation, in batches of about `tokens` target tokens."""
    pairs = sorted(zip(sources, targets, strict=True), key=lambda pair: -len(pair[1]))
    start = 0
    while start < len(pairs):
        part = pairs[start : start + min(256, math.ceil(tokens / len(pairs[start][1])))]
        yield padded([source for source, _ in part]), padded([target for _, target in part])
        start += len(part)
