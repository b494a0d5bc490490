"""The parts of a Llama (Touvron et al., 2023) that `recipes/finetune.py` puts together.

Activations are [batch * time, width], except within attention.
"""

from collections.abc import Sequence
from typing import NamedTuple

from common.base.backend import keras, tf
from common.nn.decoding import NEVER
from common.nn.multiplication import matmul

KeysValues = tuple[tf.Tensor, tf.Tensor]  # Of one block, each [batch, key heads, time, head width].
Cache = list[KeysValues]


class PretrainedLayer(keras.Layer):
    """A layer that has its weights from the start, and whose activations stay in float32.

    Under mixed precision, only `multiply` computes in the lower precision.
    """

    def __init__(self) -> None:
        super().__init__(autocast=False)
        self.built = True

    def multiply(self, x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
        """Multiplies [..., inputs] by a matrix of [outputs, inputs], following --precision."""
        x, matrix = tf.cast(x, self.compute_dtype), tf.cast(matrix, self.compute_dtype)
        return tf.cast(matmul(x, matrix, transpose_b=True), tf.float32)


class TokenEmbedding(PretrainedLayer):
    def __init__(self, table: keras.Variable):
        super().__init__()
        self.table = table

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        # Gathering from the variable itself would make TensorFlow copy it on every later read.
        return tf.gather(tf.convert_to_tensor(self.table), tf.reshape(ids, [-1]))


class RMSNorm(PretrainedLayer):
    """Root mean square normalization (Zhang and Sennrich, 2019)."""

    def __init__(self, scale: keras.Variable, epsilon: float):
        super().__init__()
        self.scale, self.epsilon = scale, epsilon

    def call(self, x: tf.Tensor) -> tf.Tensor:
        mean_square = tf.reduce_mean(tf.square(x), axis=-1, keepdims=True)
        return x * tf.math.rsqrt(mean_square + self.epsilon) * self.scale


class AttentionInputs(NamedTuple):
    """What the attention of every block needs. It is computed once per forward pass."""

    rotation: tf.Tensor  # The cosines and sines of the rotary position embedding, stacked.
    bias: tf.Tensor  # [batch, time, keys]: 0 where a token may attend, and NEVER elsewhere.
    start: tf.Tensor  # The position of the first token, which is its place in the cache.

    @classmethod
    def of(
        cls, positions: tf.Tensor, visible: tf.Tensor, frequencies: Sequence[float]
    ) -> "AttentionInputs":
        angles = tf.cast(positions, tf.float32)[:, None, :, None] * frequencies
        rotation = tf.stack([tf.cos(angles), tf.sin(angles)])
        return cls(rotation, tf.where(visible, 0.0, NEVER), positions[0, 0])


class GroupedQueryAttention(PretrainedLayer):
    """Attention in which several query heads share each key and value head (Ainslie et al., 2023).

    It has no weights: it takes each token's projected queries, keys and values, concatenated.
    """

    def __init__(self, heads: int, key_heads: int, head_width: int):
        super().__init__()
        self.heads, self.key_heads, self.head_width = heads, key_heads, head_width

    def call(
        self, qkv: tf.Tensor, inputs: AttentionInputs, cached: KeysValues | None
    ) -> tuple[tf.Tensor, KeysValues]:
        """Returns the outputs of all heads, and the keys and values to cache."""
        heads, groups, width = self.heads, self.key_heads, self.head_width
        batch, time = tf.shape(inputs.bias)[0], tf.shape(inputs.bias)[1]
        qkv = tf.reshape(qkv, [batch, time, heads + 2 * groups, width])
        qkv = tf.transpose(qkv, [0, 2, 1, 3])  # [batch, all heads, time, width]
        queries_keys, values = tf.split(qkv, [heads + groups, groups], axis=1)
        queries, keys = tf.split(_rotate(queries_keys, inputs.rotation), [heads, groups], axis=1)
        if cached:
            keys = _update_cache(cached[0], keys, inputs.start)
            values = _update_cache(cached[1], values, inputs.start)

        # The queries of a group are laid end to end, so that their keys need not be repeated.
        queries = tf.reshape(queries * width**-0.5, [batch, groups, -1, width])
        scores = tf.matmul(queries, keys, transpose_b=True)
        weights = tf.nn.softmax(scores + tf.tile(inputs.bias, [1, heads // groups, 1])[:, None])
        outputs = tf.reshape(weights @ values, [batch, heads, time, width])
        return tf.reshape(tf.transpose(outputs, [0, 2, 1, 3]), [-1, heads * width]), (keys, values)


def _rotate(x: tf.Tensor, rotation: tf.Tensor) -> tf.Tensor:
    """Applies the rotary position embedding, RoPE (Su et al., 2021)."""
    real, imaginary = tf.split(x, 2, axis=3)
    cos, sin = tf.unstack(rotation)
    return tf.concat([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=3)


def _update_cache(cache: tf.Tensor, new: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Writes `new` from position `start` on. The shape stays the same, so XLA compiles it once."""
    offsets = tf.range(tf.shape(cache)[2]) - start
    spread = tf.gather(new, tf.clip_by_value(offsets, 0, tf.shape(new)[2] - 1), axis=2)
    return tf.where(offsets[:, None] >= 0, spread, cache)


def packed_causal_mask(owners: tf.Tensor) -> tf.Tensor:
    """Returns which tokens each token may attend to, [batch, time, time], in packed rows.

    `owners` numbers the chats in each row. A token sees the earlier tokens of its own chat, and
    those of owner 0, which is the prefix that all chats in the row share.
    """
    order = tf.range(tf.shape(owners)[1])
    causal = order <= order[:, None]
    same_chat = owners[:, None] == owners[:, :, None]
    return causal & (same_chat | (owners[:, None] == 0))
