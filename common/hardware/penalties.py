"""A model's regularizers and added losses. The step adds those that the loss function has not."""

from __future__ import annotations  # Keras 2, which the Estimator uses, has no keras.Layer.

import contextlib
import contextvars
from collections.abc import Iterator
from unittest import mock

from common.base.backend import keras, tf

Penalty = tuple[object, tf.Tensor]  # The weight or added loss that it comes from, and its value.
_read: contextvars.ContextVar[list[Penalty] | None] = contextvars.ContextVar("read", default=None)


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Enter this once, around the trace of all replicas, so that `noting_reads` works."""
    usual = keras.Layer.losses.fget

    def losses(layer: keras.Layer) -> list[tf.Tensor]:
        values = usual(layer)
        if (read := _read.get()) is not None:
            read += _with_sources(layer, values)
        return values

    with mock.patch.object(keras.Layer, "losses", property(losses)):
        yield


@contextlib.contextmanager
def noting_reads() -> Iterator[list[Penalty]]:
    """Lists the penalties that the block gets from any layer's `losses`."""
    read: list[Penalty] = []
    token = _read.set(read)
    try:
        yield read
    finally:
        _read.reset(token)


def left_out(model: keras.Model, read: list[Penalty], loss: tf.Tensor) -> list[tf.Tensor]:
    """The model's penalties that `loss` was not computed from."""
    inputs = _inputs_of(loss) if read else set()
    # One that was read within a loop or a branch cannot be followed, and is taken to be used.
    used = {id(source) for source, v in read if v.graph is not loss.graph or v.op in inputs}
    return [value for source, value in _with_sources(model, model.losses) if id(source) not in used]


def _with_sources(layer: keras.Layer, losses: list[tf.Tensor]) -> list[Penalty]:
    """Keras lists the added losses, and then computes each weight's regularizer anew."""
    weights = [weight for weight in layer.trainable_weights if weight.regularizer is not None]
    sources = [*losses[: len(losses) - len(weights)], *weights]
    return [(source, tf.convert_to_tensor(v)) for source, v in zip(sources, losses, strict=True)]


def _inputs_of(tensor: tf.Tensor) -> set[tf.Operation]:
    found, pending = set(), [tensor.op]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += (each.op for each in op.inputs)
    return found
