"""Preparing batches ahead of the steps that need them."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
DEPTH = 4


def prefetched(
    make: Callable[[int], T], steps: Iterable[int], depth: int = DEPTH
) -> Generator[T, None, None]:
    """Yields `make(step)` for each step, while another thread makes the next few."""
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as pool:
        futures = (pool.submit(make, step) for step in steps)
        ahead = collections.deque(itertools.islice(futures, depth))
        while ahead:
            ahead.extend(itertools.islice(futures, 1))
            yield ahead.popleft().result()
