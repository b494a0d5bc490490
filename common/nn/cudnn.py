"""Runs a recurrent layer with Keras's weights as one cuDNN call.

Keras makes the same call, but it orders a GRU's gates according to the local TensorFlow build,
which is wrong when a --remote worker does the computing. It also accepts only right-padded masks,
and its check for that waits for the GPU on every step.
"""

from collections.abc import Sequence

from common.base.backend import tf

Tensors = Sequence[tf.Tensor]

# The index in Keras of each of cuDNN's gates. In cuDNN's GRU, reset comes before update.
_GATES = {"lstm": (0, 1, 2, 3), "gru": (1, 0, 2)}


def run(
    cell: str,
    inputs: tf.Tensor,  # [batch, time, features]
    weights: Tensors,  # Kernels [features, gates] and [units, gates], then a bias for each.
    state: Tensors,  # (h, c) or (h,), each [batch, units]
    mask: tf.Tensor | None,  # [batch, time]. A masked step keeps its state and outputs zeros.
) -> tuple[tf.Tensor, Tensors]:
    """Returns the outputs, [batch, time, units], and the last state."""
    shape = tf.shape(inputs)
    if mask is None:
        return _call(cell, inputs, weights, state, tf.fill(shape[:1], shape[1]))

    # cuDNN takes a length of at least 1 for each row, so the unmasked steps move to the front.
    mask = tf.cast(mask, tf.bool)
    lengths = tf.reduce_sum(tf.cast(mask, tf.int64), axis=1, keepdims=True)
    positions = _unmasked_first(mask, lengths)
    packed = tf.scatter_nd(positions, inputs, tf.shape(inputs, tf.int64))
    at_least_one = tf.cast(tf.maximum(lengths[:, 0], 1), tf.int32)
    outputs, last = _call(cell, packed, weights, state, at_least_one)
    outputs = tf.where(
        mask[:, :, None], tf.gather_nd(outputs, positions), tf.zeros([], inputs.dtype)
    )
    return outputs, [tf.where(lengths > 0, new, old) for new, old in zip(last, state, strict=True)]


def _unmasked_first(mask: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Each step's row and new position, [batch, time, 2]. int32 would be computed on the host."""
    ones = tf.ones_like(mask, tf.int64)
    rows, times = (tf.cumsum(ones, axis, exclusive=True) for axis in (0, 1))
    before = tf.cumsum(tf.cast(mask, tf.int64), axis=1, exclusive=True)
    return tf.stack([rows, tf.where(mask, before, lengths + times - before)], axis=2)


def _call(
    cell: str, inputs: tf.Tensor, weights: Tensors, state: Tensors, lengths: tf.Tensor
) -> tuple[tf.Tensor, Tensors]:
    h, *c = (part[:, None] for part in state)  # [batch, layers, units]
    outputs, *last = tf.raw_ops.CudnnRNNV3(
        input=inputs,
        input_h=h,
        input_c=c[0] if c else tf.zeros([], inputs.dtype),
        params=tf.concat([_flat(weight, _GATES[cell]) for weight in weights], axis=0),
        sequence_lengths=lengths,
        rnn_mode=cell,
        is_training=True,  # Otherwise cuDNN cannot compute a gradient.
        time_major=False,
    )
    return outputs, [tf.squeeze(part, axis=1) for part in last[: len(state)]]


def _flat(weight: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    """A kernel or a bias as cuDNN lays it out: gate by gate, each [units, features]."""
    weight = tf.transpose(weight)
    if list(order) != sorted(order):
        gates = tf.split(weight, len(order))
        weight = tf.concat([gates[i] for i in order], axis=0)
    return tf.reshape(weight, [-1])
