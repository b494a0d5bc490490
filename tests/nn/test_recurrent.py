import numpy as np
import pytest

from common.base.backend import keras, tf
from common.nn import recurrent
from common.nn.recurrent import CELLS, Stack

RANDOM = np.random.default_rng(0)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 0]], bool)


def normal(*shape):
    return tf.constant(RANDOM.normal(size=shape), tf.float32)


def pair(cell):
    stock_class = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU}[cell]
    stock = stock_class(6, return_sequences=True, return_state=True, zero_output_for_mask=True)
    ours = CELLS[cell](6)
    for layer in (stock, ours):
        layer.build((None, None, 4))
    stock.set_weights([normal(*weight.shape) / 2 for weight in stock.weights])
    ours.set_weights(stock.get_weights())
    return ours, stock


def outputs_and_gradients(call, layer, *inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs, state = call(*inputs)
        loss = tf.reduce_sum(tf.sin(outputs)) + tf.reduce_sum(tf.cos(state))
    gradients = tape.gradient(loss, [*inputs, *layer.trainable_variables])
    return [outputs, state, *map(tf.convert_to_tensor, gradients)]


def assert_all_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("steps", "mask", "xla"), [(5, None, True), (5, MASK, True), (5, MASK, False), (1, None, False)]
)
def test_outputs_and_gradients_match_keras(cell, steps, mask, xla):
    ours, stock = pair(cell)
    inputs = normal(3, steps, 4), normal(3, ours.state_size)
    mask = None if mask is None else tf.constant(mask)

    def call_stock(x, state):
        outputs, *last = stock(x, initial_state=tf.split(state, ours.state_size // 6, 1), mask=mask)
        return outputs, tf.concat(last, 1)

    @tf.function(jit_compile=xla, autograph=False)
    def tuned(*inputs):
        return outputs_and_gradients(lambda x, state: ours(x, state, mask=mask), ours, *inputs)

    assert_all_close(tuned(*inputs), outputs_and_gradients(call_stock, stock, *inputs))


@pytest.mark.parametrize("symbols", [3, 50])
def test_ids_with_a_table_equal_their_embeddings(symbols):
    layer, _ = pair("lstm")
    ids, table = tf.constant(RANDOM.integers(symbols, size=(3, 5))), normal(symbols, 4)
    assert_all_close(
        outputs_and_gradients(lambda t: layer(ids, table=t), layer, table),
        outputs_and_gradients(lambda t: layer(tf.gather(t, ids)), layer, table),
    )


@pytest.mark.parametrize("cell", CELLS)
def test_the_gpu_branch_gives_the_same_and_meets_cudnns_conditions(cell, monkeypatch):
    layer, _ = pair(cell)
    inputs, mask = normal(2, 5, 4), tf.constant(MASK[:2])
    tuned = layer(inputs, mask=mask)
    monkeypatch.setattr(recurrent, "_uses_cudnn", lambda: True)
    assert_all_close(layer(inputs, mask=mask), tuned)

    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    graph = tf.function(lambda: layer(inputs, mask=mask), autograph=False).get_concrete_function()
    assert "CudnnRNNV3" in {op.type for op in graph.graph.get_operations()}


@pytest.mark.parametrize("cell", CELLS)
def test_a_carried_state_continues_the_sequence(cell):
    stack, inputs = Stack(cell, 5, depth=3), normal(2, 6, 4)
    whole, last = stack(inputs)
    first, state = stack(inputs[:, :4])
    second, state = stack(inputs[:, 4:], state)
    assert_all_close([tf.concat([first, second], 1), state], [whole, last])
