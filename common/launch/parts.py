"""Makes the replicas' parts of a batch add up to what one device computes on the whole batch.

Under a strategy, Keras weights all replicas equally however many rows or tokens each has. It also
clips each replica's gradient separately, and sums a loss that the script has averaged by hand. Here
each replica's loss estimates the loss of the whole batch, and its tape returns the whole gradient.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from common.base.backend import Nest, keras, tf
from common.launch import internals, survey
from common.launch.patching import wrap


@dataclass(frozen=True)
class Part:
    """The rows `start:end`, of a batch of `rows`."""

    start: tf.Tensor | int
    end: tf.Tensor | int
    rows: tf.Tensor | int

    def share(self, dtype: tf.DType | str) -> tf.Tensor:
        return tf.cast((self.end - self.start) / self.rows, dtype)


_thread = threading.local()  # Each replica is traced in a thread of its own.


@contextlib.contextmanager
def computing(part: Part) -> Iterator[None]:
    _thread.part, _thread.graph = part, tf.compat.v1.get_default_graph()
    try:
        yield
    finally:
        _thread.part = _thread.graph = None


def current() -> Part | None:
    return getattr(_thread, "part", None)


def _summed(values: Nest) -> Nest:
    return tf.distribute.get_replica_context().all_reduce("SUM", values)


def install() -> None:
    wrap(tf.GradientTape, "gradient", _gradient)
    wrap(keras.metrics.Mean, "update_state", _update_mean)
    internals.SUM_GRADIENTS.wrap(_summed_already)
    internals.REDUCE_LOSS.wrap(_loss)
    internals.DROPOUT.wrap(_dropout)


def _gradient(
    original: Callable,
    tape: tf.GradientTape,
    target: Nest,
    sources: Nest,
    output_gradients: Nest = None,
    unconnected_gradients: str = tf.UnconnectedGradients.NONE,
) -> Nest:
    if seen := survey.current():
        weights = all(isinstance(s, keras.Variable | tf.Variable) for s in tf.nest.flatten(sources))
        scalar = isinstance(target, tf.Tensor) and target.shape.rank == 0
        plain = weights and scalar and output_gradients is None
        seen.differentiated.append(target if plain else None)
    if not (part := current()):
        return original(tape, target, sources, output_gradients, unconnected_gradients)
    ours = original(tape, target, sources, part.share(target.dtype), unconnected_gradients)
    flat = tf.nest.flatten(ours)
    sums = iter(_summed([gradient for gradient in flat if gradient is not None]))
    return tf.nest.pack_sequence_as(ours, [None if g is None else next(sums) for g in flat])


def _summed_already(original: Callable, optimizer: keras.Optimizer, gradients: Nest) -> Nest:
    return gradients if current() else original(optimizer, gradients)


def _loss(
    original: Callable,
    values: tf.Tensor,
    sample_weight: tf.Tensor | None = None,
    mask: tf.Tensor | None = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: str | None = None,
) -> tf.Tensor:
    loss = original(values, sample_weight, mask, reduction, dtype)
    if loss.shape.rank != 0 or tf.convert_to_tensor(values).shape.rank == 0:
        return loss  # Keras has not reduced it.
    weighted = reduction == "mean_with_sample_weight" and sample_weight is not None
    uneven = reduction != "sum" and (weighted or mask is not None)
    if seen := survey.current():
        seen.keras_losses.append(loss)
        seen.masked |= uneven
    if not (part := current()):
        return loss
    if reduction == "sum":
        return loss / part.share(loss.dtype)
    if not uneven:
        return loss
    # The mean is over tokens or weights, of which a part may have more than its share.
    count = tf.reduce_sum(
        internals.APPLY_MASK.get()(sample_weight if weighted else None, mask, "float32", "sum")
    )
    count = tf.cast(count, tf.float32)
    share_of_count = tf.math.divide_no_nan(count, _summed(count))
    return loss * tf.cast(share_of_count / part.share(tf.float32), loss.dtype)


def _update_mean(
    original: Callable,
    metric: keras.metrics.Mean,
    values: tf.Tensor,
    sample_weight: tf.Tensor | None = None,
) -> None:
    if isinstance(values, tf.Tensor) and values.shape.rank == 0:
        if seen := survey.current():
            seen.reported.append(values)
        if (part := current()) and sample_weight is None:
            sample_weight = part.share(metric.dtype)
    return original(metric, values, sample_weight)


def _dropout(
    original: Callable,
    inputs: tf.Tensor,
    rate: float,
    noise_shape: Sequence[int | None] | None = None,
    seed: keras.random.SeedGenerator | int | None = None,
) -> tf.Tensor:
    """All replicas get the same seed, so each draws the whole batch's mask and keeps its rows."""
    part = current()
    nested = part and _thread.graph is not tf.compat.v1.get_default_graph()
    if not part or nested or not inputs.shape.rank or (noise_shape and noise_shape[0] is not None):
        return original(inputs, rate, noise_shape, seed)
    size = tf.shape(inputs)[0]
    each = size // (part.end - part.start)  # A layer may have folded time into the rows.
    before, after = each * part.start, each * (part.rows - part.end)
    padded = tf.pad(inputs, [[before, after]] + [[0, 0]] * (inputs.shape.rank - 1))
    dropped = original(padded, rate, noise_shape, seed)
    return tf.ensure_shape(dropped[before : before + size], inputs.shape)
