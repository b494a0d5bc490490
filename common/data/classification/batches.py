"""Batches of texts of similar length, so that little of the encoder's work goes into padding."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from common.base.errors import UserError
from common.nn.bert import PADDING

MAX_TRAINING_TOKENS = 4096  # In one text, because the backward pass needs all of its activations.
TOKENS_PER_ROW = 128  # A training batch of longer texts has fewer rows, to limit its memory.


def padded(ids: Sequence[np.ndarray], rows: np.ndarray, length: int) -> np.ndarray:
    batch = np.full((len(rows), max(length, 1)), PADDING, np.int32)
    for target, row in zip(batch, rows, strict=True):
        target[: len(ids[row])] = ids[row]
    return batch


def slices(lengths: np.ndarray, max_rows: int, max_tokens: int) -> list[slice]:
    """Divides texts, sorted longest first, into batches. The last slice may reach past the end."""
    found, start = [], 0
    while start < len(lengths):
        rows = int(np.clip(max_tokens // (lengths[start] + 2), 1, max_rows))
        found.append(slice(start, start + rows))
        start += rows
    return found


def shuffled_texts(
    ids: Sequence[np.ndarray], labels: np.ndarray, batch_size: int, seed: int, window: int
) -> tuple[Callable[[int], tuple[np.ndarray, np.ndarray]], int]:
    """Returns a function from a step to its token IDs and labels, and the steps in an epoch.

    Lengths are rounded up to a few values, because XLA compiles the step for each shape.
    """
    lengths = np.array([len(each) for each in ids])
    if lengths.max() > MAX_TRAINING_TOKENS:
        raise UserError(
            f"A text has {lengths.max():,} tokens, and --tuning=full takes at most "
            f"{MAX_TRAINING_TOKENS:,}. Shorten the longest texts, or use --tuning=head."
        )
    within_window = [size - 2 for size in (16, 32, 64, 128, 256) if size < window]
    sizes = np.array([*within_window, *((window - 2) << power for power in range(13))])
    lengths = sizes[np.searchsorted(sizes, lengths)]
    parts = slices(np.sort(lengths)[::-1], batch_size, batch_size * TOKENS_PER_ROW)

    @functools.lru_cache(maxsize=2)
    def batches_in(epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng([seed, epoch])
        order = np.lexsort([random.random(len(ids)), -lengths])
        # The last batch is filled up with its own texts, so that it has no new shape.
        batches = [np.resize(order[part], part.stop - part.start) for part in parts]
        return [batches[i] for i in random.permutation(len(batches))]

    def batch_at(step: int) -> tuple[np.ndarray, np.ndarray]:
        rows = batches_in(step // len(parts))[step % len(parts)]
        return padded(ids, rows, lengths[rows[0]]), labels[rows]

    return batch_at, len(parts)
