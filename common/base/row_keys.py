"""The random keys of the rows in a training step. The step sets them, and layers draw from them."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator

from common.base.backend import tf

_source: contextvars.ContextVar[tuple[tf.Tensor, Iterator[int]]] = contextvars.ContextVar("keys")


@contextlib.contextmanager
def keyed_by(row_keys: tf.Tensor) -> Iterator[None]:
    """Gives all the draws in the block its keys, one uint32 a row."""
    token = _source.set((row_keys, itertools.count(1)))
    try:
        yield
    finally:
        _source.reset(token)


def for_next_draw() -> tf.Tensor | None:
    """Keys that no other draw of this step has, [rows]. None outside a step."""
    if (source := _source.get(None)) is None:
        return None
    row_keys, uses = source
    return row_keys + tf.constant(next(uses), tf.uint32)
