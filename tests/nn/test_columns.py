import dataclasses

import numpy as np
import pytest

from common import keras, nn, tf


@dataclasses.dataclass
class Column:
    knots: list
    means: list
    rises: list


# The first column holds 0, 10, 10 and 30 in training, and the second 1 and 2.
COLUMNS = [Column([0, 10, 30], [0.75, 0.25], [1, 2]), Column([1, 2], [0.5], [2])]
NUMBERS = np.float32([[-np.inf, 1], [5, 2], [10, np.inf], [np.nan, np.nan]])


def compiled(function, xla):
    return tf.function(lambda inputs: function(inputs), jit_compile=xla)


@pytest.mark.parametrize("xla", [False, True])
def test_buckets_and_ramps_handle_missing_and_extreme_numbers(xla):
    buckets = nn.Buckets([column.knots for column in COLUMNS])
    assert compiled(buckets, xla)(NUMBERS).numpy().tolist() == [[1, 2], [2, 3], [3, 3], [0, 0]]
    assert buckets.sizes == [5, 4]
    assert compiled(nn.Ramps(COLUMNS).flat, xla)(NUMBERS).numpy().tolist() == [
        [-0.75, -0.25, 0, -0.5, 0],
        [-0.25, -0.25, 0, 0.5, 0],
        [0.25, -0.25, 0, 0.5, 0],
        [0, 0, 1, 0, 1],
    ]


def test_a_cross_hashes_the_ids_of_its_columns():
    ids = np.int32([[3, 9000, 7]])
    crosses = nn.Crosses([["a", "c"], ["b", "c", "a"]], ["a", "b", "c"], 1009)
    expected = [(3 * 131 + 7) % 1009, ((9000 * 131 + 7) * 131 + 3) % 1009]
    assert crosses(ids).numpy().tolist() == [expected]
    assert nn.Crosses([], ["a", "b", "c"], 1009)(ids).shape == (1, 0)


def test_quantile_normalization_gives_the_share_of_training_values_up_to_a_number():
    quantiles = nn.QuantileNormalization(COLUMNS)(NUMBERS)[:, 0].numpy()
    assert quantiles.tolist() == [[0, 0.5], [0.25, 1], [0.75, 1], [0.5, 0.5]]


def test_a_numeric_embedding_starts_straight_and_can_bend_at_a_knot():
    layer, numbers = nn.NumericEmbeddings(COLUMNS[:1], width=1), np.float32([[0], [10], [30]])
    low, middle, high = layer(numbers).numpy().ravel()
    assert high - middle == pytest.approx(2 * (middle - low))
    peak = np.float32([-0.5, 0.5, -0.5])
    for _ in range(40):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((layer(numbers)[:, 0, 0] - peak) ** 2)
        layer.trainable_variables[0].assign_sub(tape.gradient(loss, layer.trainable_variables)[0])
    np.testing.assert_allclose(layer(numbers).numpy().ravel(), peak, atol=0.01)


def test_a_rate_scale_multiplies_how_far_adam_moves_a_column():
    layer, ids = nn.SparseLinear([2, 2], 1, rate_scales=[10, 0.2]), np.int32([[1, 1]])
    with tf.GradientTape() as tape:
        loss = -layer(ids)
    weights = layer.trainable_variables
    keras.optimizers.Adam(0.01).apply(tape.gradient(loss, weights), weights)
    one_at_a_time = layer(np.int32([[1, 0], [0, 1]])).numpy().ravel()
    assert one_at_a_time == pytest.approx([0.1, 0.002], rel=1e-3)
