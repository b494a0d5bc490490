import numpy as np

from common import tf
from common.nn import scans


def test_one_product_for_both_projections_gives_what_two_do_with_any_bias():
    random = np.random.default_rng(0)
    shapes = (5, 4, 2), (4, 12), (3, 12), (12,), (3, 2), (3, 2)
    inputs, *weights, h, c = (tf.constant(random.normal(size=s), tf.float32) for s in shapes)
    joined, apart = (
        scans.scan(cell, inputs, weights, (h, c), None)[0]
        for cell in (scans.LSTM_CELL, scans.LSTM_CELL._replace(adds=False))
    )
    np.testing.assert_allclose(joined, apart, atol=1e-5)
