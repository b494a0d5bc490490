"""Chooses the rows that each step trains on, from the step and the seed alone."""

import functools
import math
from collections.abc import Callable

import numpy as np


def shuffled_rows(rows: int, batch_size: int, seed: int) -> tuple[Callable[[int], np.ndarray], int]:
    """Returns a function from a step to the rows of its batch, and the steps in an epoch.

    Each epoch has an order of its own. Its last batch is filled up from the start of that order,
    so that all batches have one shape.
    """
    per_epoch = math.ceil(rows / batch_size)

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        permutation = np.random.default_rng([seed, epoch]).permutation(rows)
        return np.resize(permutation, (per_epoch, batch_size))

    return lambda step: order(step // per_epoch)[step % per_epoch], per_epoch
