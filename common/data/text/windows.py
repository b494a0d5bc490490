"""Cuts the ids of a text into batches for evaluation."""

import math
from collections.abc import Iterator

import numpy as np


def scoring_windows(ids: np.ndarray, time: int = 128) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields windows [rows, time + 1], and which of their predictions count, [rows, time].

    Every id but the first is predicted once. Each row continues through its own long part of the
    text, so a model's state can be carried from one batch to the next.
    """
    count = len(ids) - 1
    rows = min(math.ceil(count / 2000), 64)
    part = math.ceil(count / rows)
    for begin in range(0, part, time):
        within = np.arange(begin, min(begin + time, part) + 1)
        positions = np.arange(rows)[:, None] * part + within
        yield ids.take(positions, mode="clip").astype(np.int32), positions[:, 1:] < len(ids)
