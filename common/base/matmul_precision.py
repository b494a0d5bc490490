"""Whether the graph being traced multiplies in bfloat16. The step sets it for the layers."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Rounding:
    wanted: bool
    used: bool = False  # Only some layers follow the setting, and a model may have none of them.


_rounding: contextvars.ContextVar[Rounding | None] = contextvars.ContextVar("bf16", default=None)


@contextlib.contextmanager
def bfloat16(wanted: bool) -> Iterator[Rounding]:
    rounding = Rounding(wanted)
    token = _rounding.set(rounding)
    try:
        yield rounding
    finally:
        _rounding.reset(token)


def is_bfloat16() -> bool:
    """A layer asks this before it multiplies, so a true answer also marks bfloat16 as used."""
    rounding = _rounding.get()
    if not (rounding and rounding.wanted):
        return False
    rounding.used = True
    return True
