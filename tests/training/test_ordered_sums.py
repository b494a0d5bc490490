import numpy as np
import pytest

from common.base.backend import tf
from common.training.ordered_sums import OrderedSums


def total_while_others_read(held, hooks):
    """In float32, (1e8 + -1e8) + 1 is 1, and (1 + -1e8) + 1e8 is 0."""
    with tf.Graph().as_default():
        fed = tf.compat.v1.placeholder(tf.float32, [3, 4])
        terms = [tf.negative(row) for row in tf.unstack(fed)]
        total = tf.add_n(terms)
        with tf.compat.v1.train.MonitoredSession(hooks=hooks) as session:
            values = np.repeat([[-1e8], [1e8], [-1]], 4, axis=1)
            return session.run([total, terms[:held]], {fed: values})[0].tolist()


def test_left_alone_a_sum_depends_on_who_else_reads_its_terms():
    assert total_while_others_read(0, []) == [1] * 4
    assert total_while_others_read(2, []) == [0] * 4


@pytest.mark.parametrize("held", range(4))
def test_a_sum_goes_from_left_to_right_whoever_reads_its_terms(held):
    assert total_while_others_read(held, [OrderedSums()]) == [1] * 4
