"""Stops building a model as soon as it is clear that it cannot be trained in this host's memory."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator

from common.base import host_memory
from common.base.backend import tf

_COPIES = 3  # Besides each weight, training holds its gradient and Adam's two moments.
_SMALL = 1 << 20  # Bytes. A smaller weight is counted, but is not worth a check of its own.

_is_checking = contextvars.ContextVar("is_checking", default=False)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Checks the memory after each weight that the block creates for training on the CPU."""
    weights = owed = 0  # `owed` is the bytes that training needs, but has not allocated yet.

    def create(next_creator: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        nonlocal weights, owed
        variable = next_creator(**options)
        count = math.prod(length or 0 for length in variable.shape or ())
        size = count * variable.dtype.size
        if not variable.trainable:  # Such as the optimizer's moments, which now exist.
            owed = max(owed - size, 0)
            return variable
        weights, owed = weights + count, owed + _COPIES * size
        if size >= _SMALL:
            _require(owed, weights)
        return variable

    token = _is_checking.set(True)
    try:
        with tf.variable_creator_scope(create):
            yield
    finally:
        _is_checking.reset(token)


def expect(weights: int) -> None:
    """Checks float32 weights before they exist. It is for layers that are slow to initialize."""
    if _is_checking.get():
        _require((1 + _COPIES) * 4 * weights, weights)


def _require(size: int, weights: int) -> None:
    what = f"This model has at least {weights:,} weights, and training them"
    host_memory.require(size, what, "Choose a smaller model, a GPU, or a larger machine.")
