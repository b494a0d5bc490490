"""A character-level language model: a recurrent network that writes one character at a time.

    python -m recipes.shakespeare                     train on Tiny Shakespeare
    python -m recipes.shakespeare --preset=plain      train the textbook model
    python -m recipes.shakespeare --mode=sample --prompt="ROMEO:"

Use --data for your own text, and then try --rnn_units and --train_steps. With a GPU, try
--preset=gpu. docs/shakespeare.md explains the model and how to change it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import Loss, Recipe, Run, RunSettings, UserError, flag, keras, tf
from common import console, devices, export, nn, to_json
from common.data import UNKNOWN, Characters, TextGenerator
from common.data import load_text, scoring_windows, text_signatures


@dataclass(frozen=True)
class Settings(RunSettings):
    """Flags of the character model."""

    # A resume cannot change a flag with fixed=True. The run does not store one with saved=False.
    cell: str = flag("lstm", "Type of recurrent layer.", choices=("lstm", "gru"), fixed=True)
    embedding_dim: int = flag(64, "Size of a character embedding.", low=1, high=8192, fixed=True)
    rnn_units: int = flag(256, "Units in each recurrent layer.", low=1, high=8192, fixed=True)
    num_layers: int = flag(1, "Number of recurrent layers.", low=1, high=32, fixed=True)
    seq_length: int = flag(64, "Characters in each training sequence.", low=1, high=16_384)
    dropout: float = flag(0.15, "Dropout rate after each recurrent layer.", low=0, high=0.99)

    # The flags of the lines that are marked "Improvement". --preset=plain turns them all off.
    ngram: int = flag(
        3, "Also embed character n-grams up to this length. 1 disables this.",
        low=1, high=32, fixed=True,
    )  # fmt: skip
    lookback: int = flag(
        1024, "Search this many recent characters for repeated text. 0 disables this.",
        low=0, high=8192, fixed=True,
    )  # fmt: skip
    copy_gate: bool = flag(True, "Learn to copy the text that --lookback finds.", fixed=True)
    output_scale: float = flag(
        4.0, "Multiply the recurrent outputs by this factor. 1 disables this.", low=0.01, fixed=True
    )

    prompt: str = flag("", "Text for the sample to continue.", saved=False)
    length: int = flag(500, "Number of characters to sample.", low=0, high=10**7, saved=False)
    temperature: float = flag(0.8, "Sampling temperature. 0 is greedy.", low=0, saved=False)
    top_k: int = flag(
        0, "Sample from the k most likely characters. 0 disables this.",
        low=0, high=10**6, saved=False,
    )  # fmt: skip
    top_p: float = flag(
        1.0, "Sample from the most likely characters whose probabilities add up to p.",
        low=0, high=1, saved=False,
    )  # fmt: skip

    batch_size: int = 32
    learning_rate: float = 0.012
    train_steps: int = 1700
    train_epochs: float = 60  # Only a short text reaches this limit first.

    @property
    def sampling(self) -> nn.Sampling:
        return nn.Sampling(self.seed, self.temperature, self.top_k, self.top_p)


PRESETS: dict[str, dict[str, float]] = {
    "plain": {"ngram": 1, "lookback": 0, "copy_gate": False, "output_scale": 1.0},
    "quick": {"rnn_units": 176, "dropout": 0.0, "train_steps": 800},
    "gpu": {
        "ngram": 1,
        "lookback": 0,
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

# The model.


class State(NamedTuple):
    """What each row of a batch remembers of the text so far."""

    recurrent: list[tf.Tensor]  # Each tensor is [batch, size].
    history: tf.Tensor  # The most recent ids, [batch, history_size]. Only improvements read it.


class CharRNN(keras.Model):
    """Embedding, LSTM, Dense. To remove an improvement, delete its line in `call`."""

    def __init__(self, vocabulary_size: int, settings: Settings):
        super().__init__(name="char_rnn")
        # `nn` is common.nn, whose layers act like Keras's. A Stack is `num_layers` LSTMs or GRUs.
        self.embedding = nn.Embedding(vocabulary_size, settings.embedding_dim)
        cell = settings.cell  # Or any Keras recurrent layer, such as keras.layers.SimpleRNN.
        self.rnn = nn.Stack(cell, settings.rnn_units, settings.num_layers, settings.dropout)
        self.dropout = nn.Dropout(settings.dropout)
        self.dense = nn.Dense(vocabulary_size)

        # The improvements. Each returns its input unchanged when its flag turns it off.
        self.ngrams = nn.NGramEmbedding(self.embedding, settings.ngram)
        self.repeats = nn.RepeatEmbedding(self.embedding, enabled=settings.lookback > 0)
        self.output_scale = nn.OutputScale(settings.output_scale)
        self.copy_gate = nn.CopyGate(enabled=settings.copy_gate and settings.lookback > 0)
        self.history_size = settings.ngram - 1 + settings.lookback

        self(np.zeros((1, 1), np.int32), self.initial_state(1))  # Creates the weights.

    def initial_state(self, rows: int) -> State:
        sizes = tf.nest.flatten(self.rnn.state_size)
        recurrent = [np.zeros((rows, size), np.float32) for size in sizes]
        return State(recurrent, np.zeros((rows, self.history_size), np.int64))

    def call(self, ids: tf.Tensor, state: State, training: bool = False) -> tuple[tf.Tensor, State]:
        """Maps ids [batch, time] to logits [batch, time, vocabulary] and the next state."""
        x = self.embedding(ids)
        x = self.ngrams(x, ids, state.history)  # Improvement: embeds the last few characters.
        x = self.repeats(x, ids, state.history)  # Improvement: finds text that occurred earlier.
        x, *recurrent = self.rnn(x, state.recurrent, training=training)
        x = self.output_scale(x)  # Improvement: the dense layer starts to learn sooner.
        x = self.dropout(x, training=training)
        logits = self.dense(x)
        logits = self.copy_gate(logits, x, ids, state.history)  # Improvement: copies repeated text.
        return logits, State(recurrent, nn.updated_history(state.history, ids))


# The batches.

Batch = tuple[np.ndarray, np.ndarray]  # Ids [batch, time + 1], and whether to reset each row.
ScoringBatch = tuple[np.ndarray, np.ndarray]  # The same ids, and a mask [batch, time].

RESET_PROBABILITY = 1 / 32  # The chance that a row's state is reset to zeros at a step.


def training_batches(ids: np.ndarray, settings: Settings) -> tuple[Callable[[int], Batch], int]:
    """Returns the function from a step to its batch, and the number of steps in an epoch.

    Each row continues through its own part of the text, so its state can be carried from one batch
    to the next (truncated backpropagation through time). Each epoch starts at a new offset. Rows
    are reset at random, so that the model also learns to start from zeros, as it does on a prompt.
    """
    rows, time = settings.batch_size, settings.seq_length
    per_epoch = len(ids) // (rows * time)

    def batch_at(step: int) -> Batch:
        epoch, position = divmod(step, per_epoch)
        offset = np.random.default_rng([settings.seed, epoch]).integers(len(ids))
        starts = offset + np.arange(rows) * (len(ids) // rows) + position * time
        windows = ids.take(starts[:, None] + np.arange(time + 1), mode="wrap")
        reset = np.random.default_rng([settings.seed, step, 2]).random(rows) < RESET_PROBABILITY
        # TensorFlow keeps int32 tensors on the host, which would stall a GPU.
        return windows.astype(np.int64), reset | (position == 0)

    return batch_at, per_epoch


# The loss.


def window_loss(model: CharRNN, windows: tf.Tensor, state: State, training: bool) -> Loss:
    """Returns the cross-entropy of each next character, [batch, time], and the next state."""
    logits, state = model(windows[:, :-1], state, training=training)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(windows[:, 1:], logits)
    return Loss(losses, state=state)


def training_loss(model: CharRNN, batch: Batch, state: State) -> Loss:
    windows, reset = batch
    state = tf.nest.map_structure(lambda x: tf.where(reset[:, None], tf.zeros_like(x), x), state)
    return window_loss(model, windows, state, training=True)


def scoring_loss(model: CharRNN, batch: ScoringBatch, state: State) -> Loss:
    windows, mask = batch
    return window_loss(model, windows, state, training=False)._replace(mask=mask)


def score(
    model: CharRNN, characters: Characters, hardware: devices.Hardware, text: str
) -> dict[str, float]:
    """Scores every character of a text, carrying the state from batch to batch."""
    ids = np.insert(characters.encode(text), 0, characters.start)
    loss_fn, state = partial(scoring_loss, model), model.initial_state(1)
    loss = hardware.evaluate(loss_fn, scoring_windows(ids), state=state)["loss"]
    return {"loss": loss, "bits_per_char": loss / math.log(2)}


# The modes.


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    text = load_text(settings)
    needed = max(settings.batch_size * settings.seq_length, 20)
    if len(text.train) < needed:
        raise UserError(
            f"The text is too short: training needs {math.ceil(needed / 0.9):,} characters."
            "\nAdd more text, or lower --batch_size and --seq_length."
        )
    run.start(text)
    # A new run learns the vocabulary and stores it with the weights. A resume reads it back.
    characters = run.asset(
        VOCABULARY,
        lambda: Characters.learn(text.train),
        extend=lambda stored: Characters.extend(stored, text.train),
        parse=Characters,
    )
    batch_at, per_epoch = training_batches(characters.encode(text.train), settings)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = CharRNN(len(characters), settings)
        learning_rate = nn.Trapezoid(settings.learning_rate, total_steps)
        optimizer = keras.optimizers.AdamW(learning_rate, weight_decay=0.1, beta_2=0.99)

    loss_fn, state = partial(training_loss, model), model.initial_state(settings.batch_size)
    step = hardware.train_step(loss_fn, model, optimizer, clip_norm=1.0, state=state)
    scores_of = partial(score, model, characters, hardware)
    generator = TextGenerator(model, characters, hardware.function)
    write = partial(generator.stream, settings.prompt, settings.length, settings.sampling)

    # `run.batches` only yields batches. It takes `step` in order to save and resume training.
    for batch in run.batches(batch_at, step, total_steps, unit="chars"):
        step(batch)
        if run.evaluation_due:  # Scoring at most 200,000 characters keeps this quick.
            run.report(scores_of(text.validation[:200_000]), sample="".join(write()))

    validation, test = scores_of(text.validation), scores_of(text.test)
    run.finish(validation, test, sample="".join(write()), then="--mode=sample")


def load_model(settings: Settings, run: Run) -> tuple[CharRNN, Characters]:
    characters = run.asset(VOCABULARY, parse=Characters)
    model = CharRNN(len(characters), settings)
    run.restore(model)
    return model, characters


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    text = run.test_split(load_text)
    with hardware.scope():
        model, characters = load_model(settings, run)
    if unknown := int((characters.encode(text) == UNKNOWN).sum()):
        console.warn(f"{unknown:,} characters are new to the model, and are scored as unknown.")
    scores = score(model, characters, hardware, text)
    print(to_json(scores))
    return scores


def sample(settings: Settings, hardware: devices.Hardware, run: Run) -> str:
    with hardware.scope():
        generator = TextGenerator(*load_model(settings, run), hardware.function)
    pieces = []
    for piece in generator.stream(settings.prompt, settings.length, settings.sampling):
        print(console.printable(piece), end="", flush=True)
        pieces.append(piece)
    print()
    return "".join(pieces)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a SavedModel whose `generate("ROMEO:")["text"]` is what --mode=sample prints."""
    with export.scope():
        model, characters = load_model(settings, run)
    signatures = text_signatures(model, characters, settings.length, settings.sampling)
    return export.save(settings, signatures, model.variables)


recipe = Recipe(
    Settings, {"train": train, "eval": evaluate, "sample": sample, "export": export_model}, PRESETS
)
if __name__ == "__main__":
    recipe.main()
