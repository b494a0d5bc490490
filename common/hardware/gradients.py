"""One replica's share of a step: the sum of its rows' losses, and the sum of their gradients."""

from collections.abc import Callable
from typing import NamedTuple

from common.base import matmul_precision, row_keys
from common.base.backend import Nest, keras, tf
from common.hardware import models
from common.hardware.graphs import with_control_flow
from common.hardware.recurrent_state import RecurrentState
from common.hardware.shards import Shard, by_row

_STATEFUL_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial")


class Loss(NamedTuple):
    """What a loss function may return in place of a plain tensor."""

    values: tf.Tensor  # [rows, ...]
    mask: tf.Tensor | None = None  # Has the same shape, and says which values count.
    state: Nest = None  # Tensors of shape [rows, ...] that the same rows get in the next step.


class Sums(NamedTuple):
    """The `Sums` of all parts on all replicas add up to those of the whole batch."""

    gradients: list[tf.Tensor]
    totals: tf.Tensor  # The sum of the losses, and their number.
    state: list[tf.Tensor]  # Each is [batch_size, ...], with zeros for the other replicas' rows.


class Gradients:
    def __init__(
        self,
        loss_fn: Callable[..., tf.Tensor | Loss],
        model: keras.Model,
        recurrent_state: RecurrentState,
        loss_scale: tf.Variable | None,
        salt: int,  # Gives two steps on the same batch different random numbers.
        bfloat16: bool = False,
    ):
        self._loss_fn, self._model = with_control_flow(loss_fn), model
        self._recurrent_state, self._loss_scale = recurrent_state, loss_scale
        self._salt, self._bfloat16 = salt, bfloat16
        self.weights = model.trainable_variables
        self.draws_freely = False  # Whether the loss has stateful random ops, which we cannot save.

    def of(self, shard: Shard) -> Sums:
        with matmul_precision.bfloat16(self._bfloat16):
            return self._sums(shard)

    def _sums(self, shard: Shard) -> Sums:
        state = self._recurrent_state.arguments(shard)
        keys = shard.keys + tf.constant(self._salt << 16, tf.uint32) if self._salt else shard.keys
        with tf.GradientTape() as tape, row_keys.keyed_by(keys):
            loss = self._loss(shard.batch, *state)
            mask = tf.ones_like(loss.values)
            mask = mask if loss.mask is None else mask * tf.cast(loss.mask, tf.float32)
            mask = by_row(mask, shard.weights)
            total, count = tf.reduce_sum(loss.values * mask), tf.reduce_sum(mask)
            scale = 1.0 if self._loss_scale is None else self._loss_scale / tf.maximum(count, 1.0)
            scaled = total * scale
        found = tape.gradient(scaled, self.weights)
        if all(gradient is None for gradient in found):
            raise ValueError("The loss does not depend on this step's model. Call it in `loss_fn`.")
        gradients = [
            tf.zeros(weight.shape) if gradient is None else tf.convert_to_tensor(gradient) / scale
            for weight, gradient in zip(self.weights, found, strict=True)
        ]
        next_state = self._recurrent_state.scatter(loss.state, shard)
        return Sums(gradients, tf.stack([total, count]), next_state)

    def _loss(self, *arguments: Nest) -> Loss:
        """The loss in float32, with the model's regularizers added to every value."""
        with models.noting_reads_of_losses() as readers:
            loss = self._loss_fn(*arguments)
        if isinstance(loss, dict):
            raise ValueError("A step minimises one loss, but `loss_fn` returned a dict of scores.")
        loss = loss if isinstance(loss, Loss) else Loss(loss)
        if not getattr(getattr(loss.values, "shape", None), "rank", 0):
            raise ValueError(
                "Return a loss for each row, or a `Loss`. The step takes the mean itself, so give "
                "a Keras loss `reduction=None`."
            )
        operations = tf.compat.v1.get_default_graph().get_operations()
        self.draws_freely = any(op.type.startswith(_STATEFUL_RANDOM_OPS) for op in operations)
        values = tf.cast(loss.values, tf.float32)
        for penalty in () if readers else self._model.losses:
            values += tf.reduce_sum(tf.cast(penalty, tf.float32))
        return loss._replace(values=values)


def accumulate(sums_of: Callable[[Shard], Sums], parts: Shard) -> Sums:
    """Adds up the parts of a shard one after another, so that memory holds one at a time."""

    def part(i: tf.Tensor | int) -> Shard:
        return tf.nest.map_structure(lambda array: array[i], parts)

    def add(i: tf.Tensor, sums: Sums) -> tuple[tf.Tensor, Sums]:
        return i + 1, tf.nest.map_structure(tf.add, sums, sums_of(part(i)))

    count = tf.shape(parts.rows)[0]
    start = (1, sums_of(part(0)))
    return tf.while_loop(lambda i, _: i < count, add, start, parallel_iterations=1)[1]


def all_reduce(values: Nest) -> Nest:
    """Sums over the replicas. TensorFlow packs the values into one tensor, so dtypes go apart."""
    flat = tf.nest.flatten(values)
    for dtype in dict.fromkeys(value.dtype for value in flat):
        same_type = {i: value for i, value in enumerate(flat) if value.dtype == dtype}
        summed = tf.distribute.get_replica_context().all_reduce("SUM", list(same_type.values()))
        for i, value in zip(same_type, summed, strict=True):
            flat[i] = value
    return tf.nest.pack_sequence_as(values, flat)
