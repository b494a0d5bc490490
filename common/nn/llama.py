"""The parts of a Llama (Touvron et al., 2023) that `recipes/finetune.py` puts together.

Activations are [batch * time, width], except within attention. Each weight of the blocks is one
variable of [blocks, ...], and `BlockStack` applies one block to each slice in turn.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import NamedTuple

from common.base import matmul_precision
from common.base.backend import Nest, keras, tf
from common.nn import recomputation
from common.nn.decoding import NEVER
from common.nn.multiplication import matmul
from common.nn.recomputation import in_chunks, sizes

# Keys and values, each [batch, key heads, time, head width]. A cache has them for all blocks.
KeysValues = tuple[tf.Tensor, tf.Tensor]
Cache = KeysValues | None  # Training and scoring have none.

_QUERIES_AT_ONCE = 256  # This bounds the memory for attention scores.

_reader: contextvars.ContextVar[Callable[[keras.Variable], tf.Tensor]]
_reader = contextvars.ContextVar("reader")


class PretrainedLayer(keras.Layer):
    """A layer that has its weights from the start, and whose activations stay in float32.

    Under mixed precision, only `multiply` computes in the lower precision.
    """

    def __init__(self, name: str | None = None):
        super().__init__(name=name, autocast=False)
        self.built = True

    def read(self, weight: keras.Variable) -> tf.Tensor:
        """Returns the weight's value. Within a `BlockStack`, that is the current block's slice."""
        return _reader.get(tf.convert_to_tensor)(weight)

    def multiply(self, x: tf.Tensor, weight: keras.Variable) -> tf.Tensor:
        """Multiplies [..., inputs] by a matrix of [outputs, inputs], following --precision."""
        x, matrix = tf.cast(x, self.compute_dtype), self.read(weight)
        if not (matrix.dtype == tf.bfloat16 and matmul_precision.is_bfloat16()):
            matrix = tf.cast(matrix, self.compute_dtype)
        return tf.cast(matmul(x, matrix, transpose_b=True), tf.float32)


class TokenEmbedding(PretrainedLayer):
    def __init__(self, table: keras.Variable):
        super().__init__()
        self.table = table

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        # Gathering from the variable itself would make TensorFlow copy it on every later read.
        return tf.cast(tf.gather(self.read(self.table), tf.reshape(ids, [-1])), tf.float32)


class RMSNorm(PretrainedLayer):
    """Root mean square normalization (Zhang and Sennrich, 2019)."""

    def __init__(self, scale: keras.Variable, epsilon: float):
        super().__init__()
        self.scale, self.epsilon = scale, epsilon

    def call(self, x: tf.Tensor) -> tf.Tensor:
        mean_square = tf.reduce_mean(tf.square(x), axis=-1, keepdims=True)
        return x * tf.math.rsqrt(mean_square + self.epsilon) * self.read(self.scale)


class AttentionInputs(NamedTuple):
    """What the attention of every block needs. It is computed once per forward pass."""

    rotation: tf.Tensor  # The cosines and sines of the rotary position embedding, stacked.
    # Each token's index in its row, its position in its chat and its owner: [time, 3, batch].
    queries: tf.Tensor
    keys: tf.Tensor

    @classmethod
    def of(
        cls,
        positions: tf.Tensor,
        owners: tf.Tensor,
        cache: Cache,
        frequencies: Sequence[float],
    ) -> "AttentionInputs":
        """With a cache, there is one chat, and a token's position is its index in the cache."""
        angles = tf.cast(positions, tf.float32)[:, :, None, None] * frequencies
        rotation = tf.stack([tf.cos(angles), tf.sin(angles)])
        indices = positions if cache else tf.zeros_like(positions) + tf.range(sizes(positions)[1])
        queries = keys = tf.transpose(tf.stack([indices, positions, owners]), [2, 0, 1])
        if cache:
            keys = tf.range(sizes(cache[0])[-2])[:, None, None] * [[1], [1], [0]]
        # A GPU would leave int32 arithmetic to the host.
        return cls(rotation, tf.cast(queries, tf.float32), tf.cast(keys, tf.float32))


class GroupedQueryAttention(PretrainedLayer):
    """Attention in which several query heads share each key and value head (Ainslie et al., 2023).

    A token sees the earlier tokens of its own chat and of owner 0, which is the prefix that all
    chats in a row share. With a sliding `window`, it sees only that many tokens.
    """

    def __init__(self, window: int = 0):
        super().__init__()
        self.window = window

    def call(
        self,
        queries: tf.Tensor,
        keys: tf.Tensor,
        values: tf.Tensor,
        inputs: AttentionInputs,
        cached: Cache,
    ) -> tuple[tf.Tensor, Cache]:
        """Takes [batch * time, heads, head width]. Returns all heads' outputs, and the cache."""
        (time, _, batch), (_, heads, width) = sizes(inputs.queries), queries.shape
        queries, keys, values = (
            tf.reshape(x, [batch, time, x.shape[1], width]) for x in (queries, keys, values)
        )
        queries, keys = _rotate(queries, inputs.rotation), _rotate(keys, inputs.rotation)
        keys, values = tf.transpose(keys, [0, 2, 1, 3]), tf.transpose(values, [0, 2, 1, 3])
        if cached:
            start = tf.cast(inputs.queries[0, 0, 0], tf.int32)
            keys, values = _written(cached[0], keys, start), _written(cached[1], values, start)

        def attend(q: tf.Tensor, places: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
            return _attend(q, k, v, self._visible(places, inputs.keys))

        queries = tf.transpose(queries * width**-0.5, [1, 0, 2, 3])
        outputs = in_chunks(attend, _QUERIES_AT_ONCE, queries, inputs.queries, keys, values)
        outputs = tf.reshape(tf.transpose(outputs, [1, 0, 2, 3]), [batch * time, heads * width])
        return outputs, (keys, values) if cached else None

    def _visible(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """Returns the attention mask, [batch, queries, keys]."""
        index, position, owner = tf.unstack(tf.transpose(queries, [1, 2, 0])[..., None], 3)
        key_index, key_position, key_owner = tf.unstack(
            tf.transpose(keys, [1, 2, 0])[:, :, None], 3
        )
        visible = (key_index <= index) & (tf.equal(key_owner, owner) | tf.equal(key_owner, 0))
        return visible & (position - key_position < self.window) if self.window else visible


def _attend(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, visible: tf.Tensor
) -> tf.Tensor:
    """The queries and the result are [time, batch, heads, head width]."""
    (time, batch, heads, width), groups = sizes(queries), keys.shape[1]
    # The queries of a group are laid end to end, so that their keys need not be repeated.
    queries = tf.transpose(queries, [1, 2, 0, 3])
    queries = tf.reshape(queries, [batch, groups, heads // groups * time, width])
    bias = tf.tile(tf.where(visible, 0.0, NEVER), [1, heads // groups, 1])[:, None]
    weights = tf.nn.softmax(tf.matmul(queries, keys, transpose_b=True) + bias)
    return tf.transpose(tf.reshape(weights @ values, [batch, heads, time, width]), [2, 0, 1, 3])


def _rotate(x: tf.Tensor, rotation: tf.Tensor) -> tf.Tensor:
    """Applies the rotary position embedding, RoPE (Su et al., 2021)."""
    real, imaginary = tf.split(x, 2, axis=3)
    cos, sin = tf.unstack(rotation)
    return tf.concat([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=3)


def _written(cache: tf.Tensor, new: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Writes `new` from position `start` on. The shape stays the same, so XLA compiles it once."""
    offsets = tf.range(tf.shape(cache)[2]) - start
    spread = tf.gather(new, tf.clip_by_value(offsets, 0, tf.shape(new)[2] - 1), axis=2)
    return tf.where(offsets[:, None] >= 0, spread, cache)


class BlockStack(PretrainedLayer):
    """Applies `block` several times, each time with the next slice of every weight that it reads.

    Only each block's input is stored for the backward pass, which computes the block again.
    """

    def __init__(self, block: PretrainedLayer, count: int):
        super().__init__()
        self.block, self.count = block, count

    def call(self, x: tf.Tensor, inputs: AttentionInputs, cache: Cache) -> tuple[tf.Tensor, Cache]:
        weights = self._weights_of_block(x, inputs)
        stacks = {key: tf.convert_to_tensor(weight) for key, weight in weights.items()}

        def apply(x: tf.Tensor, slices: dict[int, tf.Tensor], cached: Cache) -> Nest:
            with recomputation.setting(_reader, lambda weight: slices[id(weight)]):
                return self.block(x, inputs, cached)

        def decode(i: tf.Tensor, x: tf.Tensor) -> Nest:
            return apply(x, *tf.nest.map_structure(lambda stack: stack[i], (stacks, cache)))

        if cache:
            return recomputation.loop(decode, self.count, x)
        trained = [key for key, weight in weights.items() if weight.trainable]

        def step(i: tf.Tensor, x: tf.Tensor, slices: list[tf.Tensor], _: Nest) -> Nest:
            frozen = {key: tf.gather(stacks[key], i) for key in stacks if key not in trained}
            return apply(x, frozen | dict(zip(trained, slices, strict=True)), None)[0], []

        return recomputation.scan(step, self.count, x, [stacks[key] for key in trained])[0], None

    def _weights_of_block(self, x: tf.Tensor, inputs: AttentionInputs) -> dict[int, keras.Variable]:
        """Finds them by calling the block. The result is not used, so a graph does not run it."""
        weights = {}

        def note(weight: keras.Variable) -> tf.Tensor:
            weights[id(weight)] = weight
            return tf.zeros(weight.shape[1:], weight.dtype)

        with recomputation.setting(_reader, note):
            self.block(x, inputs._replace(keys=inputs.queries), None)
        return weights
