import numpy as np
import pytest

from common import keras, tf
from common.base import matmul_precision
from common.nn import GRU, LSTM, Dense, matmul
from common.nn.multiplication import matmul_by_group

RANDOM = np.random.default_rng(0)


def with_gradients(fn, inputs, weights, bfloat16, xla):
    @tf.function(jit_compile=xla, autograph=False)
    def run(inputs):
        with matmul_precision.bfloat16(bfloat16):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = fn(inputs)
                loss = tf.reduce_sum(tf.sin(outputs))
            return [outputs, *tape.gradient(loss, [inputs, *weights])]

    return run(tf.constant(inputs, tf.float32))


def assert_only_rounded(fn, inputs, weights, xla):
    exact = with_gradients(fn, inputs, weights, bfloat16=False, xla=False)
    for ours, theirs in zip(with_gradients(fn, inputs, weights, True, xla), exact, strict=True):
        assert ours.dtype == tf.float32
        assert 1e-6 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 0.02


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_bfloat16_and_its_gradients_are_only_rounded(xla, transposed):
    kernel = tf.Variable(RANDOM.normal(0, 0.3, (5, 7) if transposed else (7, 5)), dtype=tf.float32)
    inputs = RANDOM.normal(size=(2, 3, 7))
    assert_only_rounded(lambda x: matmul(x, kernel, transposed), inputs, [kernel], xla)


@pytest.mark.parametrize(("kind", "xla"), [(LSTM, True), (GRU, True), (LSTM, False)])
def test_so_are_those_of_a_recurrent_layer(kind, xla):
    layer, inputs = kind(6), RANDOM.normal(size=(3, 5, 4))
    mask = tf.sequence_mask([5, 2, 4])
    layer(inputs)
    assert_only_rounded(lambda x: layer(x, mask=mask)[0], inputs, layer.weights, xla)


def test_a_product_by_group_has_the_same_gradients_when_compiled():
    kernels = tf.Variable(RANDOM.normal(0, 0.3, (3, 7, 5)), dtype=tf.float32)
    inputs = RANDOM.normal(size=(4, 3, 7))
    compiled, plain = (
        with_gradients(lambda x: matmul_by_group(x, kernels), inputs, [kernels], False, xla)
        for xla in (True, False)
    )
    for ours, theirs in zip(compiled, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_the_sum_is_float32():
    """In bfloat16, 1 + 1 + ... would stop growing at 256."""
    ones = tf.ones([1001, 1])
    (total, _) = with_gradients(lambda x: matmul(x, ones), np.ones((1, 1001)), [], True, xla=True)
    assert total.numpy().item() == 1001


def test_dense_answers_as_the_stock_layer_does():
    ours, stock, inputs = Dense(3, "tanh"), keras.layers.Dense(3, "tanh"), tf.ones([2, 4, 5])
    ours(inputs), stock(inputs)
    for layer in (ours, stock):
        layer.set_weights([np.arange(15).reshape(5, 3) / 40, np.arange(3) / 9])
    np.testing.assert_allclose(ours(inputs), stock(inputs), rtol=1e-6)
