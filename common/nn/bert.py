"""BERT (Devlin et al., 2019) as a sentence encoder (Reimers and Gurevych, 2019).

Activations are [texts * pieces * time, width], except within attention.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from common.base.backend import keras, tf
from common.nn.decoding import NEVER
from common.nn.dropout import Dropout
from common.nn.llama import PretrainedLayer

PADDING = -1  # The token ID that fills a row after the end of its text.

# Each takes a tensor's name in transformers, and the shape that the tensor must have.
Read = Callable[[str, tuple[int, ...]], np.ndarray]
Load = Callable[[Sequence[str], tuple[int, ...]], keras.Variable]  # Joins several tensors.


@dataclass(frozen=True)
class BertConfig:
    vocabulary: int
    width: int
    hidden: int  # The inner width of the MLP.
    layers: int
    heads: int
    positions: int
    token_types: int
    epsilon: float
    window: int  # The number of tokens that it reads at once, including [CLS] and [SEP].
    pooling: str  # "mean" or "cls".
    cls_id: int
    sep_id: int


class Linear(PretrainedLayer):
    def __init__(self, load: Load, names: Sequence[str], inputs: int, outputs: int):
        super().__init__()
        self.matrix = load([f"{name}.weight" for name in names], (outputs, inputs))
        self.bias = load([f"{name}.bias" for name in names], (outputs,))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(self.multiply(x, self.matrix), self.bias)


class LayerNorm(PretrainedLayer):
    def __init__(self, load: Load, name: str, config: BertConfig):
        super().__init__()
        self.scale = load([f"{name}.LayerNorm.weight"], (config.width,))
        self.offset = load([f"{name}.LayerNorm.bias"], (config.width,))
        self.epsilon = config.epsilon

    def call(self, x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, axes=[1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, self.offset, self.scale, self.epsilon)


class Embeddings(PretrainedLayer):
    def __init__(self, load: Load, config: BertConfig):
        super().__init__()
        name, self.width = "embeddings.{}_embeddings.weight".format, config.width
        self.words = load([name("word")], (config.vocabulary, config.width))
        self.positions = load([name("position")], (config.positions, config.width))
        self.token_types = load([name("token_type")], (config.token_types, config.width))
        self.norm = LayerNorm(load, "embeddings", config)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        x = tf.gather(tf.convert_to_tensor(self.words), ids)
        x += self.positions[: tf.shape(ids)[-1]] + self.token_types[0]
        return self.norm(tf.reshape(x, [-1, self.width]))


class SelfAttention(PretrainedLayer):
    def __init__(self, load: Load, name: str, config: BertConfig):
        super().__init__()
        self.heads, self.width = config.heads, config.width
        parts = [f"{name}.self.{part}" for part in ("query", "key", "value")]
        self.qkv = Linear(load, parts, config.width, config.width)
        self.out = Linear(load, [f"{name}.output.dense"], config.width, config.width)

    def call(self, x: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        head_width = self.width // self.heads
        qkv = tf.reshape(self.qkv(x), [-1, tf.shape(bias)[-1], 3, self.heads, head_width])
        queries, keys, values = tf.unstack(tf.transpose(qkv, [2, 0, 3, 1, 4]))
        scores = tf.matmul(queries, keys, transpose_b=True) * head_width**-0.5 + bias
        outputs = tf.nn.softmax(scores) @ values  # [texts * pieces, heads, time, head width]
        return self.out(tf.reshape(tf.transpose(outputs, [0, 2, 1, 3]), [-1, self.width]))


class Block(PretrainedLayer):
    def __init__(self, load: Load, name: str, config: BertConfig, dropout: float):
        super().__init__()
        self.attention = SelfAttention(load, f"{name}.attention", config)
        self.attention_norm = LayerNorm(load, f"{name}.attention.output", config)
        self.up = Linear(load, [f"{name}.intermediate.dense"], config.width, config.hidden)
        self.down = Linear(load, [f"{name}.output.dense"], config.hidden, config.width)
        self.mlp_norm = LayerNorm(load, f"{name}.output", config)
        self.dropout = Dropout(dropout, dtype="float32")

    def call(
        self, x: tf.Tensor, bias: tf.Tensor, texts: tf.Tensor, training: bool = False
    ) -> tf.Tensor:
        def dropped(x: tf.Tensor) -> tf.Tensor:  # `Dropout` needs one row for each text.
            if not training:
                return x
            return tf.reshape(self.dropout(tf.reshape(x, [texts, -1]), training=True), tf.shape(x))

        x = self.attention_norm(x + dropped(self.attention(x, bias)))
        return self.mlp_norm(x + dropped(self.down(tf.nn.gelu(self.up(x)))))


class Bert(PretrainedLayer):
    """Turns token IDs, [texts, tokens], into vectors of unit length, [texts, width].

    The IDs have no [CLS] or [SEP], and end in PADDING. A text that is longer than the window is
    read in pieces, and its vector is the mean over all of them.
    """

    def __init__(self, config: BertConfig, read: Read, trainable: bool, dropout: float = 0.0):
        super().__init__()
        # Keras does not count plain `tf.Variable`s as weights, so they stay out of checkpoints.
        self.frozen: list[tf.Variable] = []

        def load(names: Sequence[str], shape: tuple[int, ...]) -> keras.Variable:
            value = np.concatenate([read(name, shape) for name in names], dtype=np.float32)
            if trainable:
                return keras.Variable(value, autocast=False, name=names[0])
            self.frozen.append(tf.Variable(value, trainable=False, name=names[0]))
            return self.frozen[-1]

        self.config = config
        self.embeddings = Embeddings(load, config)
        names = (f"encoder.layer.{i}" for i in range(config.layers))
        self.blocks = [Block(load, name, config, dropout) for name in names]

    def call(self, ids: tf.Tensor, training: bool = False) -> tf.Tensor:
        ids, is_token = in_pieces(ids, self.config)
        texts, time = tf.shape(ids)[0], tf.shape(ids)[2]
        bias = tf.reshape(tf.where(is_token, 0.0, NEVER), [-1, 1, 1, time])
        x = self.embeddings(ids)
        for block in self.blocks:
            x = block(x, bias, texts, training=training)

        is_pooled = is_token if self.config.pooling == "mean" else is_token & (tf.range(time) < 1)
        weights = tf.reshape(tf.cast(is_pooled, tf.float32), [texts, 1, -1])
        sums = weights @ tf.reshape(x, [texts, -1, self.config.width])
        return tf.math.l2_normalize(sums[:, 0], axis=1)


def in_pieces(ids: tf.Tensor, config: BertConfig) -> tuple[tf.Tensor, tf.Tensor]:
    """Cuts each text into the fewest equal pieces that fit, and puts [CLS] and [SEP] around each.

    Returns the IDs, and which of them are not padding. Both are [texts, pieces, time].
    """
    columns, room = tf.shape(ids)[1], config.window - 2
    piece = tf.range((columns + room - 1) // room)[:, None]
    time = tf.range(tf.minimum(columns, room) + 2)

    lengths = tf.reduce_sum(tf.cast(ids != PADDING, tf.int32), axis=1)[:, None, None]
    counts = tf.maximum((lengths + room - 1) // room, 1)
    sizes = (lengths + counts - 1) // counts
    ends = tf.minimum(lengths - piece * sizes, sizes) + 1  # Where each piece's [SEP] goes.
    sources = tf.clip_by_value(piece * sizes + time - 1, 0, columns - 1)
    pieces = tf.maximum(tf.gather(ids, sources, batch_dims=1), 0)
    pieces = tf.where(time == 0, config.cls_id, tf.where(time == ends, config.sep_id, pieces))
    return pieces, (time <= ends) & (piece < counts)
