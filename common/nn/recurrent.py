"""LSTM and GRU layers with Keras's weights. They use cuDNN on a GPU, and a faster loop on a CPU.

A state is always one tensor, [batch, state_size], whatever the cell and the depth. That makes it
easy to carry between batches, to reorder in a beam search and to export.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

from common.base import internals, weight_memory
from common.base.backend import Nest, keras, tf
from common.nn import cudnn, scans
from common.nn.dropout import Dropout
from common.nn.embedding import as_lookup

Shape = Sequence[int | None]

_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Graphs that are traced in this block use only standard ops, so they load on any machine."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


def _uses_cudnn() -> bool:
    """XLA cannot compile cuDNN's op, and only NVIDIA's GPUs have it."""
    if _portable.get() or internals.in_xla_context():
        return False
    gpus = tf.config.list_logical_devices("GPU")
    return any(tf.test.is_built_with_cuda() or "/job:worker" in gpu.name for gpu in gpus)


class _Recurrent(keras.layers.Layer):
    """A stock Keras layer holds the weights, so `get_weights` and `set_weights` match Keras's."""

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
        """Masks are passed as arguments, and do not propagate."""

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
        if table is None:
            inputs, table = as_lookup(inputs)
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
            biases = (bias, late_bias) if name == "gru" else (late_bias, bias)  # Keras's order.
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
    """Returns the inputs as [time, features, batch], and a kernel that includes the bias."""
    if table is not None and table.shape[0] <= 1.5 * table.shape[1]:
        # With few symbols, it is cheaper to multiply the table than each vector taken from it.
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


class _KerasRecurrent(keras.layers.Layer):
    """Gives a Keras recurrent layer or cell the interface of the layers above."""

    def __init__(self, layer: keras.layers.Layer, **kwargs: object):
        super().__init__(**kwargs)
        # The generic loop never calls cuDNN, so the export of a GPU run also loads on a CPU.
        self.rnn = keras.layers.RNN(
            layer.cell if isinstance(layer, keras.layers.RNN) else layer,
            return_sequences=True,
            return_state=True,
            zero_output_for_mask=True,
        )
        self.rnn.supports_masking = True  # It does, but warns otherwise when it is given a mask.
        self.state_size = sum(tf.nest.flatten(self.rnn.state_size))

    def build(self, inputs_shape: Shape) -> None:
        """The Keras layer builds itself when it is first called."""

    def compute_mask(self, inputs: tf.Tensor, previous_mask: tf.Tensor | None) -> None:
        """Masks are passed as arguments, and do not propagate."""

    def call(
        self,
        inputs: tf.Tensor,
        state: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
        table: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if state is not None:
            sizes = self.rnn.state_size
            state = tf.nest.pack_sequence_as(sizes, tf.split(state, tf.nest.flatten(sizes), axis=1))
        vectors = inputs if table is None else tf.gather(table, inputs)
        outputs, *last = self.rnn(vectors, initial_state=state, mask=mask)
        return tf.identity(outputs), tf.concat(tf.nest.flatten(last), axis=1)


def _layer_of(cell: str | Callable[[int], keras.layers.Layer], units: int) -> keras.layers.Layer:
    layer = CELLS[cell](units) if isinstance(cell, str) else cell(units)
    return layer if isinstance(layer, _Recurrent) else _KerasRecurrent(layer)


class Stack(keras.layers.Layer):
    """Stacked recurrent layers, with dropout between them. It is called like a single layer.

    `cell` is "lstm" or "gru", which are the fastest. It can also be any function from the number of
    units to a Keras recurrent layer or cell, such as `keras.layers.SimpleRNN` or your own class.
    """

    def __init__(
        self,
        cell: str | Callable[[int], keras.layers.Layer],
        units: int,
        depth: int,
        dropout: float = 0.0,
        **kwargs: object,
    ):
        super().__init__(**kwargs)
        gates = 4 if cell == "lstm" else 3 if cell == "gru" else 1
        weight_memory.expect((2 * depth - 1) * gates * units**2)
        self.levels = [_layer_of(cell, units) for _ in range(depth)]
        self.dropout = Dropout(dropout)
        self.state_size = depth * self.levels[0].state_size

    def build(self, inputs_shape: Shape) -> None:
        """Each level builds itself when it is first called."""

    def compute_mask(self, inputs: tf.Tensor, previous_mask: tf.Tensor | None) -> None:
        """Masks are passed as arguments, and do not propagate."""

    def call(
        self,
        inputs: tf.Tensor,
        state: Nest = None,
        mask: tf.Tensor | None = None,
        table: tf.Tensor | None = None,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`state` is one tensor, or a list that holds it, as Keras's layers take their states."""
        depth = len(self.levels)
        state = state[0] if isinstance(state, list | tuple) else state
        states = [None] * depth if state is None else tf.split(state, depth, axis=1)
        outputs, states[0] = self.levels[0](inputs, states[0], mask=mask, table=table)
        for i in range(1, depth):
            outputs = self.dropout(outputs, training=training)
            outputs, states[i] = self.levels[i](outputs, states[i], mask=mask)
        return outputs, tf.concat(states, axis=1)


class OutputScale(keras.layers.Layer):
    """Multiplies the outputs of a recurrent layer by a constant.

    Those outputs are small, so without this the next layer spends its first steps on growing.
    """

    def __init__(self, scale: float, **kwargs: object):
        super().__init__(**kwargs)
        self.scale, self.built = scale, True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.scale * inputs
