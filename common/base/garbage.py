"""Pauses Python's garbage collector, which slows code that creates many long-lived objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_for_the_last_time() -> None:
    """Speeds up the exit, during which Python would scan all objects several more times."""
    gc.collect()
    gc.freeze()
