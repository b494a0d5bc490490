"""Parts that go around an attention layer."""

from common.base.backend import keras, tf


def attend(
    layer: keras.layers.Layer, query: tf.Tensor, memory: tf.Tensor, mask: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Calls an attention layer, and returns the context vectors and the attention weights.

    `query` is [batch, time, width], `memory` is [batch, source, width] and `mask` is
    [batch, source]. Keras's attention layers each take these in their own way. Any other layer is
    called as `layer(query, memory, mask)`.
    """
    if isinstance(layer, keras.layers.Attention):  # Also AdditiveAttention.
        return layer([query, memory], mask=[None, mask], return_attention_scores=True)
    if isinstance(layer, keras.layers.MultiHeadAttention | keras.layers.GroupQueryAttention):
        return layer(query, memory, attention_mask=mask[:, None], return_attention_scores=True)
    return layer(query, memory, mask)


class EmbeddingShortcut(keras.layers.Layer):
    """Adds the source embeddings to the attention memory (Gehring et al., 2017).

    The decoder can then repeat a rare word, such as a name, just by attending to it.
    """

    def __init__(self, enabled: bool = True, **kwargs: object):
        super().__init__(**kwargs)
        self.enabled, self.supports_masking, self.built = enabled, True, True

    def call(self, memory: tf.Tensor, embeddings: tf.Tensor) -> tf.Tensor:
        return memory + embeddings if self.enabled else memory
