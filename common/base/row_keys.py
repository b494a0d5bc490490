"""One random key for each row of a batch. The step sets the keys, and layers draw from them."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator

from common.base.backend import tf

_source: contextvars.ContextVar[tuple[tf.Tensor, Iterator[int]]] = contextvars.ContextVar("keys")


@contextlib.contextmanager
def keyed_by(row_keys: tf.Tensor) -> Iterator[None]:
    """Sets the keys, one uint32 per row, for all random draws in the block."""
    token = _source.set((row_keys, itertools.count(1)))
    try:
        yield
    finally:
        _source.reset(token)


def for_next_draw() -> tf.Tensor | None:
    """Keys that no other draw of this step has, [rows]. None where no keys are set."""
    if (source := _source.get(None)) is None:
        return None
    row_keys, uses = source
    return row_keys + tf.constant(next(uses), tf.uint32)


def bits(keys: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
    """Random uint32, [rows, count]: a hash of each row's key and of the position in that row."""
    positions = tf.cast(tf.range(count), tf.uint32)
    return _hash(_hash(keys)[:, None] + positions)


def _hash(x: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser: each bit of `x` flips about half the bits of the result."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, tf.constant(shift, tf.uint32)))
        x *= tf.constant(factor, tf.uint32)
    return x
