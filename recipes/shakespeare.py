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
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import Loss, Recipe, Run, RunSettings, UserError, flag, keras, tf
from common import console, devices, export, to_json
from common.data import UNKNOWN, Characters, load_text, read_text, scoring_windows
from common.nn import NEVER, Dense, Dropout, NGrams, Stack, Trapezoid, decoding, repeats


@dataclass(frozen=True)
class Settings(RunSettings):
    """The character model."""

    cell: str = flag("lstm", "The recurrent cell.", choices=("lstm", "gru"), fixed=True)
    embedding_dim: int = flag(64, "Width of a character's vector.", low=1, high=8192, fixed=True)
    ngram: int = flag(3, "Longest run of characters to get a vector.", low=1, high=32, fixed=True)
    lookback: int = flag(
        1024, "Characters to search for a repeat. Not with --ngram=1.",
        low=0, high=8192, fixed=True, formerly=0,
    )  # fmt: skip
    rnn_units: int = flag(256, "Width of each recurrent layer.", low=1, high=8192, fixed=True)
    num_layers: int = flag(1, "Recurrent layers.", low=1, high=32, fixed=True)
    seq_length: int = flag(64, "Characters that a gradient flows back through.", low=1, high=16_384)
    dropout: float = flag(0.15, "Share of each layer's outputs to drop.", low=0, high=0.99)

    prompt: str = flag("", "Text for the sample to continue.", saved=False)
    length: int = flag(500, "Characters to sample.", low=0, high=10**7, saved=False)
    temperature: float = flag(0.8, "Lower is safer; 0 takes the likeliest.", low=0, saved=False)
    top_k: int = flag(0, "Sample among so many; 0 is all.", low=0, high=10**6, saved=False)
    top_p: float = flag(1.0, "Sample within this much probability.", low=0, high=1, saved=False)

    batch_size: int = 32
    learning_rate: float = 0.012
    train_steps: int = 1700
    train_epochs: float = 60  # Reached first only on a short text.


PRESETS: dict[str, dict[str, float]] = {
    "quick": {"rnn_units": 176, "dropout": 0.0, "train_steps": 800},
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

VOCABULARY = "characters.txt"
RESET_CHANCE = 1 / 32  # For a row, at each step.

# The batches.

Batch = tuple[np.ndarray, np.ndarray]  # Ids [batch, time + 1]; whether to reset each row's state.
ScoringBatch = tuple[np.ndarray, np.ndarray]  # Such ids; which predictions count, [batch, time].


def training_batches(ids: np.ndarray, settings: Settings) -> tuple[Callable[[int], Batch], int]:
    """Returns the function from a step to its batch, and the number of steps in an epoch.

    Each row reads on through its own part of the text, so the state can be carried from one batch
    to the next. Each epoch cuts the text at other places. Now and then a row is reset, or the
    model would never learn to start from the blank state, as it must on a prompt.
    """
    rows, time = settings.batch_size, settings.seq_length
    per_epoch = len(ids) // (rows * time)

    def batch_at(step: int) -> Batch:
        epoch, position = divmod(step, per_epoch)
        offset = np.random.default_rng([settings.seed, epoch]).integers(len(ids))
        starts = offset + np.arange(rows) * (len(ids) // rows) + position * time
        windows = ids.take(starts[:, None] + np.arange(time + 1), mode="wrap")
        by_chance = np.random.default_rng([settings.seed, step, 2]).random(rows) < RESET_CHANCE
        # Not int32, which TensorFlow takes for sizes, and copies back to the host in mid-step.
        return windows.astype(np.int64), by_chance | (position == 0)

    return batch_at, per_epoch


# The model.


class State(NamedTuple):
    """What a row remembers of the text so far."""

    recurrent: tf.Tensor  # [batch, state_size]
    recent: tf.Tensor  # The last ids, [batch, recent].


class CharModel(keras.Model):
    def __init__(self, vocabulary_size: int, settings: Settings):
        super().__init__(name="char_rnn")
        shape = (vocabulary_size, settings.embedding_dim)
        # At unit scale. With Keras's tiny default, the first hundreds of steps go to growing it.
        unit_normal = keras.initializers.RandomNormal(stddev=1.0)
        self.embedding = self.add_weight(shape, unit_normal, name="embedding")
        self.lookback = settings.lookback if settings.ngram > 1 else 0
        self.recent = settings.ngram - 1 + self.lookback
        self.ngrams = NGrams(settings.ngram, settings.embedding_dim) if self.recent else None
        self.rnn = Stack(settings.cell, settings.rnn_units, settings.num_layers, settings.dropout)
        self.dropout = Dropout(settings.dropout)
        self.head = Dense(vocabulary_size)
        if self.lookback:  # Vectors for a repeat's length and its guess; how far to trust that.
            lengths = (repeats.LONGEST + 1, settings.embedding_dim)
            self.lengths = self.add_weight(lengths, unit_normal, name="lengths")
            self.guesses = self.add_weight(shape, "zeros", name="guesses")
            self.trust = Dense(1)
        self(np.zeros((1, 1), np.int32), self.blank_state(1))  # Creates the weights.

    def blank_state(self, rows: int) -> State:
        recurrent = np.zeros((rows, self.rnn.state_size), np.float32)
        return State(recurrent, np.zeros((rows, self.recent), np.int64))

    def call(self, ids: tf.Tensor, state: State, training: bool = False) -> tuple[tf.Tensor, State]:
        """Ids [batch, time] -> logits [batch, time, vocabulary], and the state after them."""
        recurrent, recent = state
        table = tf.cast(self.embedding, self.compute_dtype)
        if self.ngrams:
            history = tf.concat([recent, tf.cast(ids, tf.int64)], axis=1)  # [batch, recent + time]
            vectors = tf.gather(table, ids)  # [batch, time, embedding]
            vectors += self.ngrams(history[:, self.lookback :])
            if self.lookback:
                length, guess = repeats.find(history, self.recent)  # Each [batch, time].
                hints = tf.gather(self.lengths, length) + tf.gather(self.guesses, guess)
                vectors += tf.cast(hints, vectors.dtype)
            outputs, recurrent = self.rnn(vectors, recurrent, training=training)
            recent = history[:, -self.recent :]
        else:
            outputs, recurrent = self.rnn(ids, recurrent, table=table, training=training)
        # A cell's outputs are small. Scaled up, they spare the head from growing to match.
        outputs = self.dropout(4 * outputs, training=training)
        logits = self.head(outputs)
        if self.lookback:  # A copy gate, for the character that followed the repeat.
            logits += self.trust(outputs) * tf.one_hot(guess, logits.shape[2], dtype=logits.dtype)
        return logits, State(recurrent, recent)


# The loss.


def window_loss(model: CharModel, windows: tf.Tensor, state: State, training: bool) -> Loss:
    """The loss of each character but the first, [batch, time], and the state after them."""
    logits, state = model(windows[:, :-1], state, training=training)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(windows[:, 1:], logits)
    return Loss(losses, state=state)


def training_loss(model: CharModel, batch: Batch, state: State) -> Loss:
    windows, reset = batch
    state = State(*(tf.where(reset[:, None], tf.zeros_like(part), part) for part in state))
    return window_loss(model, windows, state, training=True)


def scoring_loss(model: CharModel, batch: ScoringBatch, state: State) -> Loss:
    windows, counted = batch
    return window_loss(model, windows, state, training=False)._replace(mask=counted)


def score(
    model: CharModel, characters: Characters, hardware: devices.Hardware, text: str
) -> dict[str, float]:
    """Scores every character of a text, with the state carried along."""
    ids = np.insert(characters.encode(text), 0, characters.start)
    loss_fn, state = partial(scoring_loss, model), model.blank_state(1)
    loss = hardware.evaluate(loss_fn, scoring_windows(ids), state=state)["loss"]
    return {"loss": loss, "bits_per_char": loss / math.log(2)}


# Writing.


class Context(NamedTuple):
    logits: tf.Tensor  # For the next character, [1, vocabulary].
    state: State


class Style(NamedTuple):
    """The flags of the same names, as scalars."""

    seed: tf.Tensor
    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor


def read(model: CharModel, ids: tf.Tensor) -> Context:
    blank = tf.nest.map_structure(tf.constant, model.blank_state(1))
    logits, state = model(ids[None], blank)
    return Context(logits[:, -1], state)


def draw_characters(
    model: CharModel, context: Context, first: tf.Tensor, last: tf.Tensor, style: Style
) -> tuple[tf.Tensor, Context]:
    """Draws the ids from place `first` up to `last` of a sample."""
    never_unknown = tf.one_hot(UNKNOWN, model.embedding.shape[0], NEVER, 0.0)

    def draw_one(
        i: tf.Tensor, context: Context, drawn: tf.TensorArray
    ) -> tuple[tf.Tensor, Context, tf.TensorArray]:
        logits = context.logits + never_unknown
        id_ = decoding.draw(logits, [style.seed, i], style.temperature, style.top_k, style.top_p)
        logits, state = model(id_[:, None], context.state)
        return i + 1, Context(logits[:, 0], state), drawn.write(i - first, id_[0])

    drawn = tf.TensorArray(tf.int32, last - first, element_shape=[])
    _, context, drawn = tf.while_loop(lambda i, *_: i < last, draw_one, (first, context, drawn))
    return drawn.stack(), context


def writer(
    model: CharModel, characters: Characters, hardware: devices.Hardware
) -> Callable[[Settings], Iterator[str]]:
    """Returns a function that yields the prompt, then its continuation a few words at a time."""
    reading = hardware.function(partial(read, model))
    drawing = hardware.function(partial(draw_characters, model))

    def stream(settings: Settings) -> Iterator[str]:
        ids = np.insert(characters.encode(settings.prompt), 0, characters.start).astype(np.int32)
        context = reading(ids[ids != UNKNOWN])
        style = Style(
            np.int32(settings.seed),
            np.float32(settings.temperature),
            np.int32(settings.top_k),
            np.float32(settings.top_p),
        )
        yield settings.prompt
        for first in range(0, settings.length, 100):
            last = min(first + 100, settings.length)
            drawn, context = drawing(context, np.int32(first), np.int32(last), style)
            yield characters.decode(drawn)

    return stream


# The modes.


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    text = load_text(settings)
    needed = max(settings.batch_size * settings.seq_length, 20)
    if len(text.train) < needed:
        raise UserError(
            f"The text is too short: one batch needs {math.ceil(needed / 0.9):,} characters in all."
            "\nAdd more text, or lower --batch_size and --seq_length."
        )
    run.start(text)
    characters = run.asset(
        VOCABULARY,
        lambda: Characters.learn(text.train),
        extend=lambda stored: Characters.extend(stored, text.train),
        parse=Characters,
    )
    batch_at, per_epoch = training_batches(characters.encode(text.train), settings)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = CharModel(len(characters), settings)
        rate = Trapezoid(settings.learning_rate, total_steps)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1, beta_2=0.99)

    loss_fn, state = partial(training_loss, model), model.blank_state(settings.batch_size)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0, state=state)
    scores_of = partial(score, model, characters, hardware)
    stream = writer(model, characters, hardware)

    for batch in run.batches(batch_at, step, total_steps, unit="chars"):
        step(batch)
        if run.evaluation_due:  # On at most so much text, to keep it brief.
            run.report(scores_of(text.validation[:200_000]), sample="".join(stream(settings)))

    sample = "".join(stream(settings))
    run.finish(scores_of(text.validation), scores_of(text.test), sample, then="--mode=sample")


def load_model(settings: Settings, run: Run) -> tuple[CharModel, Characters]:
    characters = run.asset(VOCABULARY, parse=Characters)
    model = CharModel(len(characters), settings)
    run.restore(model)
    return model, characters


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    source = settings.eval_data
    text = read_text(source, settings.encoding) if source else run.test_split(load_text)
    with hardware.scope():
        model, characters = load_model(settings, run)
    if unknown := int((characters.encode(text) == UNKNOWN).sum()):
        console.warn(f"{unknown:,} characters are new to the model, and are scored as unknown.")
    scores = score(model, characters, hardware, text)
    print(to_json(scores))
    return scores


def sample(settings: Settings, hardware: devices.Hardware, run: Run) -> str:
    with hardware.scope():
        model, characters = load_model(settings, run)
    if unknown := {c for c in settings.prompt if characters.encode(c)[0] == UNKNOWN}:
        console.warn(f"the model has never seen {''.join(sorted(unknown))!r}, and skips them.")
    pieces = []
    for piece in writer(model, characters, hardware)(settings):
        print(console.printable(piece), end="", flush=True)
        pieces.append(piece)
    print()
    return "".join(pieces)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a SavedModel whose `generate("ROMEO:")["text"]` is what --mode=sample prints."""
    with export.scope():
        model, characters = load_model(settings, run)
    text, whole, real = (tf.TensorSpec([], type_) for type_ in (tf.string, tf.int32, tf.float32))

    @tf.function(input_signature=[text, whole, whole, real, whole, real], autograph=False)
    def generate(
        prompt: tf.Tensor,
        length: tf.Tensor = settings.length,
        seed: tf.Tensor = settings.seed,
        temperature: tf.Tensor = settings.temperature,
        top_k: tf.Tensor = settings.top_k,
        top_p: tf.Tensor = settings.top_p,
    ) -> dict[str, tf.Tensor]:
        points = tf.strings.unicode_decode(prompt, "UTF-8")
        matches = points[:, None] == characters.points[1:]  # [prompt, vocabulary - 1]
        known = tf.cast(tf.where(matches)[:, 1] + 1, tf.int32)
        context = read(model, tf.concat([[characters.start], known], 0))
        style = Style(seed, temperature, top_k, top_p)
        drawn, _ = draw_characters(model, context, 0, length, style)
        written = tf.strings.unicode_encode(tf.gather(characters.points, drawn), "UTF-8")
        return {"text": prompt + written}

    # A serving signature has no defaults, so the default one takes the prompt alone.
    serve = tf.function(lambda prompt: generate(prompt), input_signature=[text], autograph=False)
    return export.save(settings, {"serve": serve, "generate": generate}, model.variables)


recipe = Recipe(
    Settings, {"train": train, "eval": evaluate, "sample": sample, "export": export_model}, PRESETS
)
if __name__ == "__main__":
    recipe.main()
