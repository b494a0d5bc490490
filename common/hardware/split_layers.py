"""Makes Keras's layers compute on a shard what they would compute on the whole batch.

Random layers draw the whole batch's noise and keep their own rows of it. BatchNormalization takes
its statistics over all replicas. Where this is not enough, `split_check.py` finds out.
"""

from __future__ import annotations  # Keras 2, which the Estimator uses, lacks some of these types.

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from common.base import internals
from common.base.backend import keras, tf
from common.hardware.shards import Shard, all_reduce, by_row

Shape: TypeAlias = Sequence[int | tf.Tensor | None] | tf.Tensor
Moments = tuple[tf.Tensor, tf.Tensor]

# Replicas are traced in threads that take turns, so the wrappers are shared and the shard is not.
_shard: contextvars.ContextVar[Shard | None] = contextvars.ContextVar("shard", default=None)
_is_left_out = contextvars.ContextVar("is_left_out", default=False)


@contextlib.contextmanager
def wrapped(synchronized: bool) -> Iterator[None]:
    """Enter this once, around the trace of all replicas."""
    with (
        internals.wrapping_random(_dropout, "dropout"),
        internals.wrapping_random(_noise, "normal", "truncated_normal", "uniform"),
        internals.wrapping_moments(_moments) if synchronized else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def computing(shard: Shard | None) -> Iterator[None]:
    """Names the shard that layers are called on. With None, they behave as usual."""
    token = _shard.set(shard)
    try:
        yield
    finally:
        _shard.reset(token)


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Leaves the whole batch's noise and statistics out of a graph, to analyse the rest of it."""
    token = _is_left_out.set(True)
    try:
        yield
    finally:
        _is_left_out.reset(token)


def _is_per_row(shape: Shape, shard: Shard) -> bool:
    """A first size that is not known yet is taken to be the number of rows."""
    return len(shape) > 0 and (not isinstance(shape[0], int) or shape[0] == shard.rows.shape[0])


def _our_rows(draw: Callable[[tf.Tensor], tf.Tensor], shape: Shape, shard: Shard) -> tf.Tensor:
    if _is_left_out.get():
        return tf.ones(shape, draw(tf.constant([1])).dtype)
    rest = [tf.cast(shape[axis], tf.int32) for axis in range(1, len(shape))]
    return tf.gather(draw(tf.stack([tf.shape(shard.whole)[0], *rest])), shard.rows)


def _dropout(
    usual: Callable[..., tf.Tensor],
    inputs: tf.Tensor,
    rate: float,
    noise_shape: Shape | None = None,
    seed: keras.random.SeedGenerator | None = None,
) -> tf.Tensor:
    shard = _shard.get()
    if shard is None or not (noise_shape is None or _is_per_row(noise_shape, shard)):
        return usual(inputs, rate, noise_shape, seed)
    shape = tf.unstack(tf.shape(inputs))
    if noise_shape is not None:
        shape = [shape[i] if size is None else size for i, size in enumerate(noise_shape)]
    mask = _our_rows(
        lambda whole: usual(tf.ones(whole, inputs.dtype), rate, None, seed), shape, shard
    )
    return tf.ensure_shape(inputs * mask, inputs.shape)


def _noise(
    usual: Callable[..., tf.Tensor], shape: Shape, *arguments: object, **keywords: object
) -> tf.Tensor:
    def draw(shape: Shape) -> tf.Tensor:
        return usual(shape, *arguments, **keywords)

    shard = _shard.get()
    return _our_rows(draw, shape, shard) if shard and _is_per_row(shape, shard) else draw(shape)


def _moments(
    usual: Callable[..., Moments],
    layer: keras.layers.BatchNormalization,
    inputs: tf.Tensor,
    mask: tf.Tensor | None,
) -> Moments:
    if (shard := _shard.get()) is None:
        return usual(layer, inputs, mask)
    if _is_left_out.get():
        return layer.moving_mean.value, layer.moving_variance.value
    weights = by_row(tf.ones_like(inputs), shard.weights)
    if mask is not None:
        weights *= tf.cast(mask, inputs.dtype)[..., None]
    axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]
    total = functools.partial(tf.reduce_sum, axis=axes, keepdims=True)
    sums, count = all_reduce([total(inputs * weights), total(weights)])
    mean = tf.math.divide_no_nan(sums, count)
    (squares,) = all_reduce([total(tf.square(inputs - mean) * weights)])
    return tf.reshape(mean, [-1]), tf.reshape(tf.math.divide_no_nan(squares, count), [-1])
