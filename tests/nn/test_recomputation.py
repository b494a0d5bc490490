import functools

import numpy as np
import pytest

from common import tf
from common.nn import in_chunks, keep, recomputation

RANDOM = np.random.default_rng(0)
X, STACK = (tf.constant(RANDOM.normal(size=shape), tf.float32) for shape in [(7, 4), (3, 4, 4)])


def assert_same_gradients(ours, plain, variable):
    @tf.function(autograph=False)
    def outcome(fn):
        with tf.GradientTape() as tape:
            tape.watch([X, STACK])
            loss = tf.reduce_sum(tf.sin(fn()))
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, [X, STACK, variable]))]

    for got, expected in zip(outcome(ours), outcome(plain), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("room", [0, 10**6])
def test_a_scan_has_the_gradients_of_a_plain_loop(monkeypatch, room):
    monkeypatch.setattr(recomputation, "KEPT_BYTES", room)
    bias = tf.Variable([0.1, 0.2, 0.3, 0.4])

    def block(x, matrix):
        return tf.tanh(keep(tf.tanh(keep(x @ matrix)) @ matrix + bias))

    def scanned():
        return recomputation.scan(lambda i, x, s, _: (block(x, s[0]), []), 3, X, [STACK])[0]

    assert_same_gradients(scanned, lambda: functools.reduce(block, tf.unstack(STACK), X), bias)


def test_uneven_chunks_have_the_gradients_of_the_whole():
    scale, labels = tf.Variable(0.5), tf.range(7.0)

    def fn(x, labels, stack):
        return tf.reduce_sum(x @ stack[1], axis=1) * labels * scale

    assert_same_gradients(
        lambda: in_chunks(fn, 3, X, labels, STACK), lambda: fn(X, labels, STACK), scale
    )
