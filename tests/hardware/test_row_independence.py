"""The analysis proves only what is true, and refuses what it does not know."""

import pytest

from common.base.backend import tf
from common.hardware.row_independence import Analysis
from common.hardware.row_rules import SUM, Form, Kind


def rows_of(x):
    return tf.shape(x)[0]


def loop(body):
    return lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, body(x)), (0, x))[1]


CASES = {
    "rows": [
        lambda x: tf.nn.softmax(x @ tf.ones([4, 3])),
        lambda x: tf.reshape(tf.tanh(tf.reshape(x, [-1, 2])), [rows_of(x), 4]),
        lambda x: tf.transpose(tf.cumsum(tf.transpose(x))),
        lambda x: tf.concat([x[:, 1:], tf.zeros([rows_of(x), 1])], 1),
        loop(tf.sin),
    ],
    "sum": [lambda x: 2 * tf.reduce_sum(x), lambda x: tf.matmul(x, x, transpose_a=True)],
    "constant": [lambda x: tf.ones(tf.shape(x)[1:])],
    "mixed": [
        lambda x: tf.matmul(x, x, transpose_b=True),
        lambda x: x / tf.reduce_sum(tf.cast(x != 0, x.dtype)),  # It agrees when nothing is padded.
        lambda x: x / tf.cast(rows_of(x), x.dtype),
        lambda x: x + tf.range(rows_of(x), dtype=x.dtype)[:, None],
        lambda x: x + tf.random.stateless_normal(tf.shape(x), [0, 0]),
        lambda x: tf.reshape(tf.transpose(x), [-1, 4]),
        lambda x: tf.reshape(x, [4, -1]),
        lambda x: x[::-1],
        lambda x: x - x[:1],
        lambda x: tf.concat([x, x], 0),
        lambda x: tf.gather(x, tf.argmax(x, 1)),
        lambda x: tf.math.bessel_i0e(x),  # It has no rule.
        tf.reduce_mean,
        loop(lambda x: x - tf.reduce_max(x)),
    ],
}


def verdict(facts):
    if facts.reason:
        return "mixed"
    if facts.is_constant:
        return "constant"
    return {Form(Kind.ROWS, 0): "rows", SUM: "sum"}.get(facts.form, "mixed")


@pytest.mark.parametrize(("kind", "fn"), [(kind, fn) for kind in CASES for fn in CASES[kind]])
def test_the_verdict(kind, fn):
    graph = tf.function(fn, autograph=False).get_concrete_function(tf.TensorSpec([None, 4])).graph
    assert verdict(Analysis(graph, graph.inputs[:1])[graph.outputs[0]]) == kind
