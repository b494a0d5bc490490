"""An embedding layer, and an output layer that can share its weights."""

from common.base.backend import keras, tf
from common.nn.multiplication import matmul


class Embedding(keras.layers.Embedding):
    """Keras's embedding layer, with vectors that start at unit variance, as PyTorch's do.

    Keras starts them so small that the first few hundred steps are spent on growing them. The
    weights are stored divided by `scale`. With weight tying, use the square root of the width.
    """

    def __init__(self, input_dim: int, output_dim: int, scale: float = 1.0, **kwargs: object):
        initializer = keras.initializers.RandomNormal(stddev=1 / scale)
        super().__init__(input_dim, output_dim, initializer, **kwargs)
        self.scale = scale
        self.build()

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        table = tf.convert_to_tensor(self.embeddings)
        if self.scale != 1:
            return tf.cast(tf.gather(table, inputs) * self.scale, self.compute_dtype)
        vectors = tf.cast(tf.gather(table, inputs), self.compute_dtype)
        vectors._embedding_lookup = inputs, table
        return vectors


def as_lookup(vectors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Returns the ids and the table if `vectors` came straight from an `Embedding`.

    Otherwise it returns `vectors` and None. With a small vocabulary, a recurrent layer saves time
    by multiplying the table by its kernel once, instead of multiplying every vector.
    """
    return getattr(vectors, "_embedding_lookup", (vectors, None))


class OutputLayer(keras.layers.Layer):
    """A dense layer that gives float32 logits over a vocabulary, and supports weight tying."""

    def __init__(self, vocabulary_size: int, **kwargs: object):
        super().__init__(dtype="float32", **kwargs)
        self.embedding: keras.layers.Embedding | None = None
        self.bias = self.add_weight((vocabulary_size,), "zeros", name="bias")

    def tie_weights(self, embedding: keras.layers.Embedding) -> None:
        """Uses the embedding table as the kernel (Press and Wolf, 2017). Call it before use."""
        self.embedding = embedding

    def build(self, inputs_shape: tuple[int | None, ...]) -> None:
        if self.embedding is None:
            shape = (self.bias.shape[0], inputs_shape[-1])
            self.kernel = self.add_weight(shape, "glorot_uniform", name="kernel")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        kernel = self.kernel if self.embedding is None else self.embedding.embeddings
        rows = tf.reshape(inputs, [-1, kernel.shape[1]])
        # Add the bias before reshaping. In the other order, XLA's multiplication is much slower.
        logits = matmul(rows, kernel, transpose_b=True) + self.bias
        return tf.reshape(logits, [*tf.unstack(tf.shape(inputs))[:-1], kernel.shape[0]])
