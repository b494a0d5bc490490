from unittest.mock import Mock

import numpy as np
import pytest

from common.base.backend import keras, tf
from common.nn import recurrent
from common.nn.recurrent import CELLS, Stack
from tests.support import cudnn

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


@pytest.fixture
def a_remote_gpu_from_a_mac(monkeypatch):
    gpu = tf.config.LogicalDevice("/job:worker/replica:0/task:0/device:GPU:0", "GPU")
    build = {"is_cuda_build": False, "is_rocm_build": False}
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [gpu])
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: False)
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("mask", [None, MASK, ~MASK], ids=["none", "gaps", "left_and_empty"])
def test_cudnns_formula_gives_what_the_cpu_does(cell, mask, monkeypatch, request):
    layer, _ = pair(cell)
    inputs = normal(3, 5, 4), normal(3, layer.state_size)
    mask = None if mask is None else tf.constant(mask)
    call = lambda x, state: layer(x, state, mask=mask)  # noqa: E731
    on_cpu = outputs_and_gradients(call, layer, *inputs)

    request.getfixturevalue("a_remote_gpu_from_a_mac")
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", op := Mock(side_effect=cudnn.rnn))
    assert_all_close(outputs_and_gradients(call, layer, *inputs), on_cpu)
    assert op.call_count == 1


@pytest.mark.parametrize("cell", CELLS)
def test_cudnn_gets_the_weights_as_keras_gives_them_in_a_cuda_build(cell, monkeypatch):
    """Keras's call has run on real GPUs, which the formula above has not."""
    (layer, stock), inputs, given = pair(cell), normal(3, 5, 4), []

    def op(input, input_h, params, **_):
        given.append(params.numpy())
        return tf.zeros([3, 5, 6]), input_h, input_h, None, None

    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", op)
    monkeypatch.setattr(recurrent, "_uses_cudnn", lambda: True)
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    build = {"is_cuda_build": True, "is_rocm_build": False}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)
    layer(inputs), stock(inputs)
    np.testing.assert_array_equal(*given)


@pytest.mark.usefixtures("a_remote_gpu_from_a_mac")
@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_that_must_compile_whole_gets_no_cudnn(compiled):
    layer, _ = pair("gru")
    function = tf.function(layer, jit_compile=compiled, autograph=False)
    graph = function.get_concrete_function(normal(2, 5, 4)).graph
    assert ("CudnnRNNV3" in {op.type for op in graph.get_operations()}) != compiled


@pytest.mark.parametrize(
    ("cell", "stock"), [("lstm", keras.layers.LSTM), ("gru", keras.layers.GRUCell)]
)
def test_a_stack_of_keras_layers_or_cells_equals_ours(cell, stock):
    ours, theirs = Stack(cell, 5, depth=2), Stack(stock, 5, depth=2)
    inputs, state, mask = normal(3, 5, 4), normal(3, ours.state_size), tf.constant(MASK)
    ours(inputs), theirs(inputs)
    theirs.set_weights(ours.get_weights())
    assert_all_close(ours(inputs, state, mask=mask), theirs(inputs, state, mask=mask))


@pytest.mark.parametrize("cell", [*CELLS, keras.layers.SimpleRNN])
def test_a_carried_state_continues_the_sequence(cell):
    stack, inputs = Stack(cell, 5, depth=3), normal(2, 6, 4)
    whole, last = stack(inputs)
    first, state = stack(inputs[:, :4])
    second, state = stack(inputs[:, 4:], state)
    assert_all_close([tf.concat([first, second], 1), state], [whole, last])
