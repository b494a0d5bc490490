"""LSTM and GRU layers with Keras's own weights: cuDNN on a GPU, a tuned loop on a CPU.

A state is always one tensor, [batch, state_size], whatever the cell and the depth. That makes it
easy to carry between batches, to reorder in a beam search and to export.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

from common.base.backend import keras, tf
from common.nn import cudnn, scans
from common.nn.dropout import Dropout

Shape = Sequence[int | None]

_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Graphs traced in here use plain ops alone, so a SavedModel of them loads anywhere."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


def _uses_cudnn() -> bool:
    """XLA cannot compile cuDNN's op, and another maker's GPU does not have it."""
    if _portable.get() or tf.__internal__.get_enclosing_xla_context():
        return False
    gpus = tf.config.list_logical_devices("GPU")
    return any(tf.test.is_built_with_cuda() or "/job:worker" in gpu.name for gpu in gpus)


class _Recurrent(keras.layers.Layer):
    """A stock Keras layer holds the weights, so `get_weights` and `set_weights` interchange."""

    def __init__(
        self,
        stock: type[keras.layers.RNN],
        cell: scans.Cell,
        units: int,
        parts: int,
        **kwargs: object,
    ):
        super().__init__(**kwargs)
        self.stock = stock(
            units,
            return_sequences=True,
            return_state=True,
            zero_output_for_mask=True,  # As cuDNN does.
            dtype=self.dtype_policy,
        )
        self._cell, self._parts = cell, parts
        self.units, self.state_size = units, parts * units

    def build(self, inputs_shape: Shape, table_shape: Shape | None = None) -> None:
        self.stock.build((None, None, (table_shape or inputs_shape)[-1]))

    def compute_mask(self, inputs: tf.Tensor, previous_mask: tf.Tensor | None) -> None:
        """Masks are passed by hand, never implicitly."""

    def call(
        self,
        inputs: tf.Tensor,
        state: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
        table: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the outputs, [batch, time, units], and the last state.

        `inputs` is [batch, time, features], or ids [batch, time] into an embedding `table`.
        Where `mask` [batch, time] is False, a step keeps its state and outputs zeros.
        """
        dtype = self.compute_dtype
        if state is None:
            state = tf.zeros([tf.shape(inputs)[0], self.state_size], dtype)
        state = tf.cast(state, dtype)
        parts = tf.split(state, self._parts, axis=1)
        kernel, recurrent, bias = (tf.cast(w, dtype) for w in self.stock.cell.weights)
        # A GRU has a second bias, which is added before its reset gate is applied.
        bias, late_bias = tf.unstack(bias) if bias.shape.rank == 2 else (bias, tf.zeros_like(bias))
        if _uses_cudnn():
            vectors = tf.cast(inputs if table is None else tf.gather(table, inputs), dtype)
            name = type(self.stock).__name__.lower()
            biases = (bias, late_bias) if name == "gru" else (late_bias, bias)  # As Keras has them.
            weights = (kernel, recurrent, *biases)
            outputs, last = cudnn.run(name, vectors, weights, parts, mask)
            return outputs, tf.concat(last, axis=1)

        parts = [tf.transpose(part) for part in parts]  # `scans` has the batch last.
        if inputs.shape[1] == 1 and mask is None:  # Decoding needs no loop.
            x = tf.cast(inputs if table is None else tf.gather(table, inputs), dtype)[:, 0]
            x, r = x @ kernel + bias, state[:, : self.units] @ recurrent + late_bias
            parts, _ = self._cell.forward(tf.transpose(x), tf.transpose(r), parts)
            outputs = parts[0][None]
        else:
            inputs, kernel = _with_bias(inputs, table, kernel, bias)
            mask = None if mask is None else tf.transpose(mask)[:, None]
            kernels, differentiable = (kernel, recurrent, late_bias), not _portable.get()
            outputs, parts = scans.scan(self._cell, inputs, kernels, parts, mask, differentiable)
        return tf.transpose(outputs, [2, 0, 1]), tf.transpose(tf.concat(parts, axis=0))


def _with_bias(
    inputs: tf.Tensor, table: tf.Tensor | None, kernel: tf.Tensor, bias: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Inputs [time, features, batch], and a kernel whose product with them includes the bias."""
    if table is not None and table.shape[0] <= 1.5 * table.shape[1]:
        # With few symbols, it costs less to project the table than every use of it.
        one_hot = tf.one_hot(tf.transpose(inputs), table.shape[0], axis=1, dtype=kernel.dtype)
        return one_hot, tf.cast(table, kernel.dtype) @ kernel + bias
    vectors = tf.cast(inputs if table is None else tf.gather(table, inputs), kernel.dtype)
    vectors = tf.concat([vectors, tf.ones_like(vectors[..., :1])], axis=2)
    return tf.transpose(vectors, [1, 2, 0]), tf.concat([kernel, bias[None]], axis=0)


class LSTM(_Recurrent):
    def __init__(self, units: int, **kwargs: object):
        super().__init__(keras.layers.LSTM, scans.LSTM_CELL, units, 2, **kwargs)


class GRU(_Recurrent):
    def __init__(self, units: int, **kwargs: object):
        super().__init__(keras.layers.GRU, scans.GRU_CELL, units, 1, **kwargs)


CELLS = {"lstm": LSTM, "gru": GRU}


class Stack(keras.layers.Layer):
    """Recurrent layers on top of one another, with dropout between them. Call it like one."""

    def __init__(self, cell: str, units: int, depth: int, dropout: float = 0.0, **kwargs: object):
        super().__init__(**kwargs)
        self.levels = [CELLS[cell](units) for _ in range(depth)]
        self.dropout = Dropout(dropout)
        self.state_size = depth * self.levels[0].state_size

    def build(self, inputs_shape: Shape) -> None:
        """Each level builds itself when it is first called."""

    def compute_mask(self, inputs: tf.Tensor, previous_mask: tf.Tensor | None) -> None:
        """Masks are passed by hand, never implicitly."""

    def call(
        self,
        inputs: tf.Tensor,
        state: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
        table: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        depth = len(self.levels)
        states = [None] * depth if state is None else tf.split(state, depth, axis=1)
        outputs, states[0] = self.levels[0](inputs, states[0], mask=mask, table=table)
        for i in range(1, depth):
            outputs = self.dropout(outputs, training=training)
            outputs, states[i] = self.levels[i](outputs, states[i], mask=mask)
        return outputs, tf.concat(states, axis=1)
