"""Vectors for short runs of symbols, in a hashed table.

A recurrent network spends most of a short training on learning to spell. Looking up the last few
characters together gives it that at the cost of a lookup.
"""

from common.base.backend import keras, tf

BUCKETS = 8191  # A prime. N-grams that share a bucket share a vector.


class NGrams(keras.layers.Layer):
    def __init__(self, longest: int, width: int):
        super().__init__()
        self.longest = longest
        self.table = self.add_weight((BUCKETS, width), "zeros", name="table")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        """For each id, the sum of the vectors of the runs of 2 to `longest` that end on it.

        `ids` is [batch, longest - 1 + time]: it begins with those that came before.
        """
        ids = tf.cast(ids, tf.int64)  # A GPU would pass int32 through the host.
        first = self.longest - 1
        code, vectors = ids[:, first:], []
        for back in range(1, self.longest):
            code = (code * 131 + ids[:, first - back : -back] + 7919) % BUCKETS
            vectors.append(tf.gather(self.table, code))
        return tf.add_n(vectors)
