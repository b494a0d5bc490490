import numpy as np

from common.nn.ngrams import BUCKETS, NGrams


def test_a_vector_depends_on_the_last_ids_and_their_order_alone():
    layer = NGrams(longest=3, width=4)
    layer.set_weights([np.random.default_rng(0).normal(size=(BUCKETS, 4))])
    rows = [[9, 1, 2, 3], [8, 1, 2, 3], [9, 7, 2, 3], [9, 2, 1, 3], [9, 1, 2, 1_000_000]]
    vectors = layer(np.array(rows, np.int32)).numpy()
    assert vectors.shape == (5, 2, 4)
    same = (vectors[1:, -1] == vectors[0, -1]).all(axis=1)
    assert same.tolist() == [True, False, False, False]
