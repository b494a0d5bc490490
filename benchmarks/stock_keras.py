"""The same models as the tutorials write them: stock layers, `fit`, and TensorFlow's defaults."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import workloads as w
from benchmarks.contest import Round, compete

for gpu in tf.config.list_physical_devices("GPU"):  # The other contenders need room too.
    tf.config.experimental.set_memory_growth(gpu, True)

LOSS = keras.losses.SparseCategoricalCrossentropy


class CharRNN(keras.Model):
    def __init__(self, cell: str):
        super().__init__()
        self.embedding = keras.layers.Embedding(w.SYMBOLS, w.EMBEDDING)
        kind = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU}[cell]
        self.rnn = kind(w.UNITS, return_sequences=True, return_state=True)
        self.head = keras.layers.Dense(w.SYMBOLS)

    def call(self, ids: Any, state: Any = None, return_state: bool = False) -> Any:
        outputs, *state = self.rnn(self.embedding(ids), initial_state=state)
        return (self.head(outputs), state) if return_state else self.head(outputs)


def _fit(model: keras.Model, dataset: tf.data.Dataset, items: int) -> Round:
    def work() -> float:
        model.fit(dataset, verbose=0, shuffle=False)
        return items

    return work


def char_rnn(cell: str) -> Round:
    model, windows = CharRNN(cell), w.char_windows()
    model.compile("adam", LOSS(from_logits=True))
    dataset = tf.data.Dataset.from_tensors((windows[:, :-1], windows[:, 1:])).repeat(w.CHAR_STEPS)
    return _fit(model, dataset, w.CHAR_STEPS * w.ROWS * w.TIME)


def sampling() -> Round:
    model = CharRNN("lstm")

    def work() -> float:
        ids, state = tf.constant([[1]]), None
        for _ in range(w.SAMPLE_LENGTH):
            logits, state = model(ids, state, return_state=True)
            ids = tf.random.categorical(logits[:, -1] / 0.8, 1)
            ids.numpy()
        return w.SAMPLE_LENGTH

    return work


class Seq2Seq(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        width, layers = w.BOT_EMBEDDING, keras.layers
        self.embedding = layers.Embedding(w.SUBWORDS, width)
        self.bias = self.add_weight((w.SUBWORDS,), "zeros")
        self.encoder = layers.LSTM(w.BOT_UNITS, return_sequences=True, return_state=True)
        self.decoder = layers.LSTM(w.BOT_UNITS, return_sequences=True)
        self.recall, self.query, self.combine = (layers.Dense(width) for _ in range(3))
        self.attention, self.norm = layers.Attention(), layers.LayerNormalization()

    def call(self, inputs: Any) -> Any:
        prompts, shifted = inputs
        vectors, mask = self.embedding(prompts), prompts != 0
        outputs, *state = self.encoder(vectors, mask=mask)
        memory = self.recall(outputs) + vectors
        outputs = self.decoder(self.embedding(shifted), initial_state=state)
        context = self.attention([self.query(outputs), memory], mask=[None, mask])
        mixed = self.norm(self.combine(outputs) + context)
        return tf.tensordot(mixed, self.embedding.embeddings, [[2], [1]]) + self.bias


def seq2seq(path: str) -> Round:
    model, batches = Seq2Seq(), w.load_pairs(path)
    model.compile("adam", LOSS(from_logits=True, ignore_class=0))
    examples = [((p, np.insert(r[:, :-1], 0, 1, axis=1)), r) for p, r in batches]
    ids = tf.TensorSpec([None, None], tf.int32)
    dataset = tf.data.Dataset.from_generator(lambda: examples, output_signature=((ids, ids), ids))
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(examples))).cache()
    return _fit(model, dataset, w.real_tokens(batches))


if __name__ == "__main__":
    compete({fn.__name__: fn for fn in (char_rnn, sampling, seq2seq)})
