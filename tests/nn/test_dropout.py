import numpy as np
import pytest

from common.base.backend import tf
from common.base.row_keys import keyed_by
from common.nn.dropout import Dropout


def masks(keys, uses=1):
    with keyed_by(tf.constant(keys, tf.uint32)):
        ones = tf.ones([len(keys), 100, 100])
        return [Dropout(0.25)(ones, training=True).numpy() for _ in range(uses)]


def test_it_drops_its_share_and_keeps_the_mean():
    (mask,) = masks([1, 2, 3, 4])
    assert (mask == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert mask.mean() == pytest.approx(1, abs=0.02)


def test_a_rows_mask_depends_on_its_key_alone():
    np.testing.assert_array_equal(masks([7, 8, 9])[0][2], masks([9])[0][0])


def test_rows_uses_and_neighbours_are_uncorrelated():
    first, second = masks([10, 500], uses=2)
    series = [first[0], first[1], second[0], np.roll(first[0], 1)]
    correlations = np.corrcoef([mask.ravel() for mask in series]) - np.eye(4)
    assert np.abs(correlations).max() < 0.04
