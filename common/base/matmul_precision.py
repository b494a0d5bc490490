"""Whether the graph being traced multiplies in bfloat16. The step sets it for the layers."""

import contextlib
import contextvars
from collections.abc import Iterator

_bfloat16 = contextvars.ContextVar("bfloat16", default=False)


@contextlib.contextmanager
def bfloat16(wanted: bool) -> Iterator[None]:
    token = _bfloat16.set(wanted)
    try:
        yield
    finally:
        _bfloat16.reset(token)


def is_bfloat16() -> bool:
    return _bfloat16.get()
