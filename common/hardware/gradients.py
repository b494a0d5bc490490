"""One replica's share of a step: the sum of its rows' losses, and the sum of their gradients."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from common.base import matmul_precision, row_keys
from common.base.backend import Nest, keras, tf
from common.hardware import models, penalties, shards, split_layers
from common.hardware.graphs import RANDOM_OPS, with_control_flow
from common.hardware.recurrent_state import RecurrentState
from common.hardware.shards import Shard, by_row
from common.hardware.strategy import Replicas

MAX_SCALARS = 32


class Loss(NamedTuple):
    """What a loss function may return in place of a plain tensor."""

    values: tf.Tensor  # [rows, ...]
    mask: tf.Tensor | None = None  # Has the same shape, and says which values count.
    state: Nest = None  # Tensors of shape [rows, ...] that the same rows get in the next step.
    scalars: Mapping[str, tf.Tensor] | None = None  # TensorBoard shows the mean of each.


class Sums(NamedTuple):
    """The `Sums` of all parts on all replicas add up to those of the whole batch."""

    gradients: list[tf.Tensor]
    totals: tf.Tensor  # [1 + scalars, 2]: the sum and the count of the losses, then of each scalar.
    state: list[tf.Tensor]  # Each is [batch_size, ...], with zeros for the other replicas' rows.


class Gradients:
    def __init__(
        self,
        replicas: Replicas,
        loss_fn: Callable[..., tf.Tensor | Loss],
        model: keras.Model,
        recurrent_state: RecurrentState,
        loss_scale: tf.Variable | None,
        salt: int,  # Gives two steps on the same batch different random numbers.
    ):
        self._replicas, self._loss_fn, self._model = replicas, with_control_flow(loss_fn), model
        self._recurrent_state, self._loss_scale, self._salt = recurrent_state, loss_scale, salt
        self.weights = model.trainable_variables
        self.scalar_names: list[str] = []
        self.uses_bfloat16 = False  # It is known once the loss has been traced.
        self.draws_freely = False  # Whether the loss has stateful random ops, which we cannot save.
        # BatchNormalization has all-reduces of its own, which cannot be in a loop over parts.
        self.has_all_reduces = not replicas.alone and models.normalizes_batches(model)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Every trace of the loss must be in this block."""
        synchronized = self.has_all_reduces and self._replicas.accumulate == 1
        with penalties.watched(), split_layers.wrapped(synchronized):
            yield

    def summed(self, fn: Callable[[Shard], Nest], shard: Shard) -> Nest:
        return shards.summed(fn, shard, models.seeds_of(self._model))

    def of(self, shard: Shard, is_split: bool) -> Sums:
        with matmul_precision.bfloat16(self._replicas.bfloat16) as rounding:
            with tf.GradientTape() as tape:
                loss = self._loss(shard, is_split)
                total, count = tf.reduce_sum(loss.values * loss.mask), tf.reduce_sum(loss.mask)
                scale = 1.0 if self._loss_scale is None else self._loss_scale / tf.maximum(count, 1)
                scaled = total * scale
            found = tape.gradient(scaled, self.weights)
        self.uses_bfloat16 |= rounding.used
        if all(gradient is None for gradient in found):
            raise ValueError("The loss does not depend on this step's model. Call it in `loss_fn`.")
        gradients = [
            tf.zeros(weight.shape) if gradient is None else tf.convert_to_tensor(gradient) / scale
            for weight, gradient in zip(self.weights, found, strict=True)
        ]
        totals = tf.stack([[total, count], *self._scalar_totals(loss, shard)])
        return Sums(gradients, totals, self._recurrent_state.scatter(loss.state, shard))

    def by_row(self, shard: Shard, is_split: bool) -> list[tf.Tensor]:
        """Each row's loss, count and next state, at that row's position in the whole batch."""
        loss, size = self._loss(shard, is_split), tf.shape(shard.whole, tf.int64)[:1]
        axes = list(range(1, loss.values.shape.rank))
        sums = [tf.reduce_sum(each, axes) for each in (loss.values * loss.mask, loss.mask)]
        placed = [tf.scatter_nd(shard.rows[:, None], each, size) for each in sums]
        return [*placed, *self._recurrent_state.scatter(loss.state, shard)]

    def row_outputs(self, shard: Shard) -> list[tf.Tensor]:
        """Every tensor that must have one row for each of the shard's rows."""
        loss = self._loss(shard, is_split=True)
        return [
            loss.values,
            loss.mask,
            *(() if loss.state is None else tf.nest.flatten(loss.state)),
        ]

    def _loss(self, shard: Shard, is_split: bool) -> Loss:
        """The loss in float32, with the model's regularizers. Its mask leaves out padding."""
        keys = shard.keys + tf.constant(self._salt << 16, tf.uint32) if self._salt else shard.keys
        with (
            row_keys.keyed_by(keys),
            split_layers.computing(shard if is_split else None),
            penalties.noting_reads() as read,
        ):
            loss = _checked(self._loss_fn(shard.batch, *self._recurrent_state.arguments(shard)))
        operations = tf.compat.v1.get_default_graph().get_operations()
        self.draws_freely = any(op.type.startswith(RANDOM_OPS) for op in operations)
        values = tf.cast(loss.values, tf.float32)
        for penalty in penalties.left_out(self._model, read, values):
            values += tf.reduce_sum(tf.cast(penalty, tf.float32))
        mask = tf.ones_like(values)
        mask = mask if loss.mask is None else mask * tf.cast(loss.mask, tf.float32)
        return loss._replace(values=values, mask=by_row(mask, shard.weights))

    def _scalar_totals(self, loss: Loss, shard: Shard) -> Iterator[list[tf.Tensor]]:
        """A scalar with the shape of the loss has its mask too. A single number counts per row."""
        self.scalar_names = list(loss.scalars or ())
        for given in (loss.scalars or {}).values():
            value = tf.cast(given, tf.float32)
            if not value.shape.rank:
                weights: tf.Tensor = shard.weights
            elif value.shape.is_compatible_with(loss.values.shape):
                weights = loss.mask
            else:
                weights = by_row(tf.ones_like(value), shard.weights)
            yield [tf.reduce_sum(tf.math.multiply_no_nan(value, weights)), tf.reduce_sum(weights)]


def _checked(returned: object) -> Loss:
    if isinstance(returned, dict):
        raise ValueError(
            "A step minimises one loss, but `loss_fn` returned a dict. To log other values, return "
            "`Loss(values, scalars={...})`."
        )
    loss = returned if isinstance(returned, Loss) else Loss(returned)
    if not getattr(getattr(loss.values, "shape", None), "rank", 0):
        raise ValueError(
            "Return a loss for each row, or a `Loss`. The step takes the mean itself, so give "
            "a Keras loss `reduction=None`."
        )
    if len(loss.scalars or ()) > MAX_SCALARS:
        raise ValueError(f"A loss function can log at most {MAX_SCALARS} scalars.")
    return loss
