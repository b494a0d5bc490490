"""A recurrent network that learns to write, one character at a time.

    python -m recipes.shakespeare                     train on Tiny Shakespeare
    python -m recipes.shakespeare --mode=sample --prompt="ROMEO:"

Change first: --data for your own text, then --rnn_units and --train_steps. With a GPU, try
--preset=gpu. docs/shakespeare.md has the method and what to expect.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from common.base import console
from common.base.backend import keras, tf
from common.base.errors import UserError
from common.base.flags import flag
from common.base.settings.run import RunSettings
from common.data.files.text import read_text
from common.data.text.characters import UNKNOWN, Characters
from common.data.text.loading import load_text
from common.hardware.hardware import Hardware
from common.hardware.step import Loss
from common.nn import decoding
from common.nn.dropout import Dropout
from common.nn.ngrams import NGrams
from common.nn.recurrent import Stack
from common.nn.schedules import Trapezoid
from common.training import export, recipe
from common.training.run import Run, to_json


@dataclass(frozen=True)
class Settings(RunSettings):
    """The character model."""

    cell: str = flag("lstm", "The recurrent cell.", choices=("lstm", "gru"), fixed=True)
    embedding_dim: int = flag(64, "Numbers that stand for a character.", low=1, fixed=True)
    ngram: int = flag(3, "Longest run of characters with a vector of its own.", low=1, fixed=True)
    rnn_units: int = flag(256, "Width of each recurrent layer.", low=1, fixed=True)
    num_layers: int = flag(1, "Recurrent layers.", low=1, fixed=True)
    seq_length: int = flag(64, "Characters that a gradient flows back through.", low=1)
    dropout: float = flag(0.15, "Share of each layer's outputs to drop.", low=0, high=0.99)

    prompt: str = flag("", "Text for the sample to continue.", saved=False)
    length: int = flag(500, "Characters to sample.", low=0, saved=False)
    temperature: float = flag(0.8, "Lower is safer; 0 takes the likeliest.", low=0, saved=False)
    top_k: int = flag(0, "Sample among this many characters; 0 is all.", low=0, saved=False)
    top_p: float = flag(1.0, "Sample within this much probability.", low=0, high=1, saved=False)

    batch_size: int = 32
    learning_rate: float = 0.012
    train_steps: int = 2400
    train_epochs: float = 60  # Reached first only on a short text.


PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"rnn_units": 176, "dropout": 0.0, "train_steps": 1900},
    "gpu": {
        "ngram": 1,
        "rnn_units": 1024,
        "num_layers": 2,
        "dropout": 0.4,
        "batch_size": 64,
        "seq_length": 128,
        "learning_rate": 0.003,
        "train_epochs": 30,
    },
}

# The batches.

Batch = tuple[np.ndarray, np.ndarray]  # Ids [batch, time + 1]; whether each row begins anew.


def training_batches(ids: np.ndarray, settings: Settings) -> tuple[Callable[[int], Batch], int]:
    """Returns the function from a step to its batch, and the number of steps in an epoch.

    Each row reads on through its own part of the text, so the state can be carried from one batch
    to the next. Each epoch cuts the text at other places. Now and then a row begins anew, or the
    model would never learn to start from the blank state, as it must on a prompt.
    """
    rows, time = settings.batch_size, settings.seq_length
    per_epoch = len(ids) // (rows * time)

    def batch_at(step: int) -> Batch:
        epoch, position = divmod(step, per_epoch)
        offset = np.random.default_rng([settings.seed, epoch]).integers(len(ids))
        starts = offset + np.arange(rows) * (len(ids) // rows) + position * time
        windows = ids.take(starts[:, None] + np.arange(time + 1), mode="wrap")
        by_chance = np.random.default_rng([settings.seed, step, 2]).random(rows) < 1 / 32
        return windows.astype(np.int32), by_chance | (position == 0)

    return batch_at, per_epoch


# The model.


class CharRNN(keras.Model):
    """Its state is that of the recurrent layers, followed by the last `ngram - 1` ids."""

    def __init__(self, vocabulary_size: int, settings: Settings):
        super().__init__(autocast=False)  # Half precision would round those ids.
        shape = (vocabulary_size, settings.embedding_dim)
        # At unit scale. With Keras's tiny default, the first hundreds of steps go to growing it.
        unit_normal = keras.initializers.RandomNormal(stddev=1.0)
        self.embedding = self.add_weight(shape, unit_normal, name="embedding")
        self.recent = settings.ngram - 1
        self.ngrams = NGrams(settings.ngram, settings.embedding_dim) if self.recent else None
        self.rnn = Stack(settings.cell, settings.rnn_units, settings.num_layers, settings.dropout)
        self.dropout = Dropout(settings.dropout)
        self.head = keras.layers.Dense(vocabulary_size, dtype="float32")
        self(np.zeros((1, 1), np.int32), self.blank_state(1))  # Creates the weights.

    def blank_state(self, rows: int) -> np.ndarray:
        return np.zeros((rows, self.rnn.state_size + self.recent), np.float32)

    def call(self, ids: tf.Tensor, state: tf.Tensor, training: bool = False) -> Any:
        """Ids [batch, time] -> logits [batch, time, vocabulary], and the state after them."""
        state, recent = tf.split(state, [self.rnn.state_size, self.recent], axis=1)
        table = tf.convert_to_tensor(self.embedding)
        if self.ngrams:
            history = tf.concat([tf.cast(recent, ids.dtype), ids], axis=1)
            vectors = tf.gather(table, ids) + self.ngrams(history)
            outputs, state = self.rnn(vectors, state, training=training)
            recent = tf.cast(history[:, -self.recent :], tf.float32)
        else:
            outputs, state = self.rnn(ids, state, table=table, training=training)
        # A cell's outputs are small. Scaled up, they spare the head from growing to match.
        logits = self.head(self.dropout(4 * outputs, training=training))
        return logits, tf.concat([tf.cast(state, tf.float32), recent], axis=1)


def surprise(model: CharRNN, windows: tf.Tensor, state: tf.Tensor, training: bool = False) -> Any:
    """The loss of each character but the first, [batch, time], and the state after them."""
    logits, state = model(windows[:, :-1], state, training=training)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(windows[:, 1:], logits), state


# Scoring and writing.


def scorer(model: CharRNN, characters: Characters, hardware: Hardware) -> Callable[[str], Any]:
    """Returns a function that scores every character of a text, with the state carried along."""
    run_model = hardware.function(partial(surprise, model))

    def score(text: str) -> dict[str, float]:
        ids = np.insert(characters.encode(text), 0, characters.start)
        rows = min(math.ceil(len(text) / 2000), 64)  # Long parts, read side by side.
        part = math.ceil(len(text) / rows)
        total, state = 0.0, model.blank_state(rows)
        for begin in range(0, part, 128):
            places = np.arange(rows)[:, None] * part + np.arange(begin, min(begin + 128, part) + 1)
            losses, state = run_model(ids.take(places, mode="clip").astype(np.int32), state)
            total += float(losses[places[:, 1:] < len(ids)].sum())
        return {"loss": total / len(text), "bits_per_char": total / len(text) / math.log(2)}

    return score


def read(model: CharRNN, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The logits for the character after `ids`, [1, vocabulary], and the state."""
    logits, state = model(ids[None], tf.constant(model.blank_state(1)))
    return logits[:, -1], state


def write(model: CharRNN, context: Any, first: Any, last: Any, seed: Any, *style: Any) -> Any:
    """Draws characters `first` to `last` after what was `read`. Returns them and the context."""
    never_unknown = tf.one_hot(UNKNOWN, model.embedding.shape[0], decoding.NEVER, 0.0)

    def draw_one(i: tf.Tensor, context: Any, drawn: tf.TensorArray) -> Any:
        logits, state = context
        id_ = decoding.draw(logits + never_unknown, [seed, i], *style)
        logits, state = model(id_[:, None], state)
        return i + 1, (logits[:, 0], state), drawn.write(i - first, id_[0])

    drawn = tf.TensorArray(tf.int32, last - first, element_shape=[])
    _, context, drawn = tf.while_loop(lambda i, *_: i < last, draw_one, (first, context, drawn))
    return drawn.stack(), context


def writer(model: CharRNN, characters: Characters, hardware: Hardware) -> Callable[..., Any]:
    """Returns a function that yields the prompt, then its continuation a few words at a time."""
    reading, writing = (hardware.function(partial(fn, model)) for fn in (read, write))

    def stream(settings: Settings) -> Iterator[str]:
        ids = np.insert(characters.encode(settings.prompt), 0, characters.start).astype(np.int32)
        context = reading(ids[ids != UNKNOWN])
        style = (
            np.float32(settings.temperature),
            np.int32(settings.top_k),
            np.float32(settings.top_p),
        )
        yield settings.prompt
        for first in range(0, settings.length, 100):
            where = np.array([first, min(first + 100, settings.length), settings.seed], np.int32)
            drawn, context = writing(context, *where, *style)
            yield characters.decode(drawn)

    return stream


# The modes.


def train(settings: Settings, hardware: Hardware, run: Run) -> None:
    text = load_text(settings)
    needed = max(settings.batch_size * settings.seq_length, 20)
    if len(text.train) < needed:
        raise UserError(
            f"The text is too short: one batch needs {math.ceil(needed / 0.9):,} characters in all."
            "\nAdd more text, or lower --batch_size and --seq_length."
        )
    run.start(text)
    characters = Characters(run.asset("characters.txt", lambda: Characters.learn(text.train)))
    batch_at, per_epoch = training_batches(characters.encode(text.train), settings)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = CharRNN(len(characters), settings)
        rate = Trapezoid(settings.learning_rate, total_steps)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1, beta_2=0.99)

    def loss_fn(batch: Batch, state: tf.Tensor) -> Loss:
        windows, anew = batch
        losses, state = surprise(model, windows, tf.where(anew[:, None], 0.0, state), True)
        return Loss(losses, state=state)

    state = model.blank_state(settings.batch_size)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0, state=state)
    score, stream = scorer(model, characters, hardware), writer(model, characters, hardware)

    for batch in run.batches(batch_at, step, total_steps, unit="chars"):
        step(batch)
        if run.evaluation_due:  # On at most so much text, to keep it brief.
            run.report(score(text.validation[:200_000]), sample="".join(stream(settings)))

    sample = "".join(stream(settings))
    run.finish(score(text.validation), score(text.test), sample, then="--mode=sample")


def load(settings: Settings, run: Run) -> tuple[CharRNN, Characters]:
    characters = Characters(run.asset("characters.txt"))
    model = CharRNN(len(characters), settings)
    run.restore(model)
    return model, characters


def evaluate(settings: Settings, hardware: Hardware, run: Run) -> None:
    text = read_text(settings.eval_data) if settings.eval_data else run.test_split(load_text)
    with hardware.scope():
        model, characters = load(settings, run)
    if unknown := int((characters.encode(text) == UNKNOWN).sum()):
        console.warn(f"{unknown:,} characters are new to the model, and are scored as unknown.")
    print(to_json(scorer(model, characters, hardware)(text)))


def sample(settings: Settings, hardware: Hardware, run: Run) -> None:
    with hardware.scope():
        model, characters = load(settings, run)
    if unknown := {c for c in settings.prompt if characters.encode(c)[0] == UNKNOWN}:
        console.warn(f"the model has never seen {''.join(sorted(unknown))!r}, and skips them.")
    for piece in writer(model, characters, hardware)(settings):
        print(console.printable(piece), end="", flush=True)
    print()


def export_model(settings: Settings, hardware: Hardware, run: Run) -> None:
    """Writes a SavedModel whose `generate("ROMEO:")["text"]` is what --mode=sample prints."""
    with export.scope():
        model, characters = load(settings, run)
    text, whole, real = (tf.TensorSpec([], type_) for type_ in (tf.string, tf.int32, tf.float32))

    @tf.function(input_signature=[text, whole, whole, real, whole, real], autograph=False)
    def generate(
        prompt: Any,
        length: Any = settings.length,
        seed: Any = settings.seed,
        temperature: Any = settings.temperature,
        top_k: Any = settings.top_k,
        top_p: Any = settings.top_p,
    ) -> dict[str, tf.Tensor]:
        matches = tf.strings.unicode_decode(prompt, "UTF-8")[:, None] == characters.points[1:]
        known = tf.cast(tf.where(matches)[:, 1] + 1, tf.int32)
        context = read(model, tf.concat([[characters.start], known], 0))
        drawn, _ = write(model, context, 0, length, seed, temperature, top_k, top_p)
        written = tf.strings.unicode_encode(tf.gather(characters.points, drawn), "UTF-8")
        return {"text": prompt + written}

    # A serving signature has no defaults, so the default one takes the prompt alone.
    serve = tf.function(lambda prompt: generate(prompt), input_signature=[text], autograph=False)
    export.save(settings, {"serve": serve, "generate": generate}, model.variables)


if __name__ == "__main__":
    modes = {"train": train, "eval": evaluate, "sample": sample, "export": export_model}
    recipe.main(Settings, modes, PRESETS)
