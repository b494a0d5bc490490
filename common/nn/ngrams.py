"""Hashed embeddings for n-grams.

In a short training run, a character model spends most of its steps on learning to spell. An
embedding of the last few characters together gives it most of that for the cost of a lookup.
"""

from common.base.backend import keras, tf

BUCKETS = 8191  # A prime. N-grams that hash to the same bucket share a vector.


class NGrams(keras.layers.Layer):
    def __init__(self, longest: int, width: int):
        super().__init__()
        self.longest = longest
        self.table = self.add_weight((BUCKETS, width), "zeros", name="table")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        """For each id, sums the vectors of the n-grams that end there, for n from 2 to `longest`.

        `ids` is [batch, longest - 1 + time], because it starts with the preceding ids.
        """
        ids = tf.cast(ids, tf.int64)  # A GPU would pass int32 through the host.
        first = self.longest - 1
        code, vectors = ids[:, first:], []
        for back in range(1, self.longest):
            code = (code * 131 + ids[:, first - back : -back] + 7919) % BUCKETS
            vectors.append(tf.gather(self.table, code))
        return tf.add_n(vectors)


class NGramEmbedding(keras.layers.Layer):
    """Adds n-gram embeddings to the vectors from `embedding`. With `longest=1`, it does nothing."""

    def __init__(self, embedding: keras.layers.Embedding, longest: int, **kwargs: object):
        super().__init__(**kwargs)
        self.ngrams = NGrams(longest, embedding.output_dim) if longest > 1 else None
        self.built = True  # Otherwise Keras warns if a model never calls this layer.

    def call(self, vectors: tf.Tensor, ids: tf.Tensor, history: tf.Tensor) -> tf.Tensor:
        """`history` holds at least the `longest - 1` ids that came before `ids`."""
        if self.ngrams is None:
            return vectors
        preceding = history[:, 1 - self.ngrams.longest :]
        return vectors + self.ngrams(tf.concat([preceding, tf.cast(ids, tf.int64)], axis=1))
