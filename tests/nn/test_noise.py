import numpy as np

from common import tf
from common.base import row_keys
from common.nn import normal_noise


def test_noise_is_standard_normal_and_follows_its_row():
    def draws(keys):
        with row_keys.keyed_by(tf.constant(keys, tf.uint32)):
            return [normal_noise(len(keys), 500).numpy() for _ in range(2)]

    first, second = draws(list(range(0, 2000, 10)))
    assert abs(first.mean()) < 0.01
    assert abs(first.std() - 1) < 0.01
    assert abs((abs(first) > 1.96).mean() - 0.05) < 0.005
    assert abs((first * second).mean()) < 0.01
    np.testing.assert_allclose(draws([30])[0][0], first[3], atol=1e-6)
