"""A small transformer that predicts the next byte of a text, trained on TFRecord shards.

    python -m examples.transformer                                generated sums, such as 17+25=42
    python -m examples.transformer --data='shards/*.tfrecord'     or gs://bucket/*.tfrecord

Each record is a tf.train.Example with the bytes feature "text". The last two shards are the
validation and test splits. The run scores and saves a moving average of the weights, and it stops
when the validation loss no longer improves.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from common import Loss, Recipe, Run, RunSettings, Splits, UserError, devices, flag, keras, tf
from common.nn import Trapezoid

PADDING, START, VOCABULARY = 256, 257, 258  # The first 256 tokens are the bytes.


@dataclass(frozen=True)
class Settings(RunSettings):
    """The transformer."""

    length: int = flag(16, "Bytes of each text to read.", low=1, high=8192, fixed=True)
    width: int = flag(64, "Size of each token's vector.", low=4, high=8192, fixed=True)
    blocks: int = flag(2, "Number of transformer blocks.", low=1, high=128, fixed=True)
    dropout: float = flag(0.05, "Dropout rate.", low=0, high=0.99)

    batch_size: int = 64
    learning_rate: float = 0.003
    train_steps: int = 2000
    patience: int = 3


class Block(keras.layers.Layer):
    """Causal self-attention and an MLP, each with a layer normalization before it."""

    def __init__(self, width: int, dropout: float):
        super().__init__()
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]
        self.attention = keras.layers.MultiHeadAttention(4, width // 4, dropout=dropout)
        self.expand, self.project = keras.layers.Dense(4 * width, "gelu"), keras.layers.Dense(width)

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        normalized = self.norms[0](x)
        x += self.attention(normalized, normalized, use_causal_mask=True, training=training)
        return x + self.project(self.expand(self.norms[1](x)))


class Transformer(keras.Model):
    def __init__(self, settings: Settings):
        super().__init__()
        self.embedding = keras.layers.Embedding(VOCABULARY, settings.width)
        self.positions = self.add_weight((settings.length, settings.width), "uniform")
        self.blocks = [Block(settings.width, settings.dropout) for _ in range(settings.blocks)]
        self.norm, self.head = keras.layers.LayerNormalization(), keras.layers.Dense(VOCABULARY)

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = block(x, training=training)
        return self.head(self.norm(x))  # [rows, length, VOCABULARY]


def next_byte_loss(model: Transformer, tokens: tf.Tensor, training: bool = False) -> Loss:
    """Returns each byte's loss. TensorBoard shows the `scalars` beside the training loss."""
    targets, logits = tokens[:, 1:], model(tokens[:, :-1], training=training)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
    is_right = tf.argmax(logits, 2, tf.int32) == targets
    return Loss(losses, mask=targets != PADDING, scalars={"accuracy": is_right})


def write_sums(folder: Path) -> str:
    """Writes each sum of two numbers below 100 to one of ten shards. Returns their pattern."""
    folder.mkdir(parents=True, exist_ok=True)
    for i, numbers in enumerate(np.random.default_rng(0).permutation(100**2).reshape(10, -1)):
        with tf.io.TFRecordWriter(str(folder / f"sums-{i}.tfrecord")) as writer:
            for a, b in zip(*np.divmod(numbers, 100), strict=True):
                example = tf.train.Example()
                example.features.feature["text"].bytes_list.value.append(
                    b"%d+%d=%d" % (a, b, a + b)
                )
                writer.write(example.SerializeToString())
    return str(folder / "sums-*.tfrecord")


def batches(records: tf.data.Dataset, settings: Settings) -> tf.data.Dataset:
    """Parses the records into padded batches of tokens, [rows, length + 1]."""

    def tokens(record: tf.Tensor) -> tf.Tensor:
        text = tf.io.parse_single_example(record, {"text": tf.io.FixedLenFeature([], tf.string)})
        values = tf.cast(tf.io.decode_raw(text["text"], tf.uint8), tf.int32)
        return tf.concat([[START], values[: settings.length]], axis=0)

    rows = records.map(tokens, tf.data.AUTOTUNE)
    return rows.padded_batch(settings.batch_size, [settings.length + 1], PADDING)


def load_shards(settings: Settings) -> Splits[tf.data.Dataset]:
    is_builtin = settings.data in ("", "builtin")
    pattern = write_sums(Path(settings.model_dir, "shards")) if is_builtin else settings.data
    if len(shards := sorted(tf.io.gfile.glob(pattern))) < 3:
        raise UserError(f"--data={pattern} must match three or more shards, not {len(shards)}.")
    *training, validation, test = shards
    files = tf.data.Dataset.from_tensor_slices(training).shuffle(len(training), settings.seed)
    records = files.interleave(tf.data.TFRecordDataset, 4).shuffle(1000, settings.seed)
    held_out = map(tf.data.TFRecordDataset, (validation, test))
    return Splits(*(batches(split, settings) for split in (records, *held_out)))


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    data = load_shards(settings)
    run.start(data)

    with hardware.scope():
        model = Transformer(settings)
        model(tf.zeros([1, settings.length], tf.int32))  # Creates the weights.
        learning_rate = Trapezoid(settings.learning_rate, settings.train_steps)
        optimizer = keras.optimizers.AdamW(learning_rate, use_ema=True, ema_momentum=0.95)

    loss = partial(next_byte_loss, model)
    step = hardware.train_step(partial(loss, training=True), model, optimizer, clip_norm=1.0)

    for batch in run.batches(data.train, step):
        step(batch)
        if run.evaluation_due:
            run.report(hardware.evaluate(loss, data.validation))

    run.finish(test=hardware.evaluate(loss, data.test))


recipe = Recipe(Settings, {"train": train})
if __name__ == "__main__":
    recipe.main()
