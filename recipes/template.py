"""The smallest complete recipe: which language is this sentence in?

    python -m recipes.template
    python -m recipes.template --data=FILE       a table with the columns text and label

Start by changing `encode`, `build_model` and `scores`. The `hardware` and `run` objects handle
devices, --remote, resuming and TensorBoard. docs/writing-a-recipe.md shows how to use them.
"""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np

from common import Recipe, Run, RunSettings, console, devices, flag, keras, tf, to_json
from common.data import Example, load_labelled, shuffled_rows
from common.nn import Dropout, Trapezoid


@dataclass(frozen=True)
class Settings(RunSettings):
    """The classifier."""

    # A resume cannot change a flag with fixed=True.
    filters: int = flag(128, "Number of convolution filters.", low=1, high=16_384, fixed=True)
    max_bytes: int = flag(64, "Bytes of each text to read.", low=4, high=65_536, fixed=True)
    dropout: float = flag(0.3, "Dropout rate.", low=0, high=0.99)

    batch_size: int = 64
    learning_rate: float = 0.01
    train_epochs: float = 6


Batch = tuple[np.ndarray, np.ndarray]  # Bytes [rows, max_bytes], and labels [rows].


def encode(examples: list[Example], labels: list[str], settings: Settings) -> Batch:
    """Returns padded bytes and label ids. A label that training never saw gets the last id."""
    texts = np.zeros((len(examples), settings.max_bytes), np.int32)  # Short texts end in zeros.
    for row, (text, _) in zip(texts, examples, strict=True):
        start = list(text.encode()[: settings.max_bytes])
        row[: len(start)] = start
    ids = [labels.index(label) if label in labels else len(labels) for _, label in examples]
    return texts, np.array(ids, np.int32)


def build_model(labels: list[str], settings: Settings) -> keras.Model:
    layers = [
        keras.Input([settings.max_bytes], dtype="int32"),
        keras.layers.Embedding(256, 16),
        keras.layers.Conv1D(settings.filters, 4, activation="relu"),
        keras.layers.GlobalMaxPooling1D(),
        Dropout(settings.dropout),
        keras.layers.Dense(len(labels) + 1),  # The extra class is for labels not seen in training.
    ]
    return keras.Sequential(layers)


def scores(model: keras.Model, batch: Batch, training: bool = False) -> dict[str, tf.Tensor]:
    """Returns each row's loss, and whether its prediction is correct."""
    texts, labels = batch
    logits = model(texts, training=training)  # [rows, labels + 1]
    return {
        "loss": tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
        "accuracy": tf.argmax(logits, 1, tf.int32) == labels,
    }


def label_list(examples: list[Example], stored: bytes = b"[]") -> bytes:
    """Lists the labels. With --init_from, those in `stored` keep their positions."""
    known = json.loads(stored)
    new = sorted({label for _, label in examples} - set(known))
    if known and new:
        console.say(f"Adding the labels {', '.join(new)}.")
    return json.dumps(known + new).encode()


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    data = load_labelled(settings)
    run.start(data)
    # The labels are stored with the weights. With --init_from, `extend` adds any new ones.
    listing = partial(label_list, data.train)
    labels = run.asset("labels.json", listing, extend=listing, parse=json.loads)
    texts, ids = encode(data.train, labels, settings)
    validation = encode(data.validation, labels, settings)
    rows_at, per_epoch = shuffled_rows(len(ids), settings.batch_size, settings.seed)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = build_model(labels, settings)
        optimizer = keras.optimizers.AdamW(Trapezoid(settings.learning_rate, total_steps))

    def batch_at(step: int) -> Batch:
        rows = rows_at(step)
        return texts[rows], ids[rows]

    def loss(batch: Batch) -> tf.Tensor:
        return scores(model, batch, training=True)["loss"]

    step = hardware.train_step(loss, model, optimizer)
    score = partial(hardware.evaluate, partial(scores, model))

    # `run.batches` only yields batches. It takes `step` in order to save and resume training.
    for batch in run.batches(batch_at, step, total_steps):
        step(batch)
        if run.evaluation_due:
            run.report(score(validation))

    run.finish(score(validation), score(encode(data.test, labels, settings)), then="--mode=eval")


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, float]:
    test = run.test_split(load_labelled)
    labels = run.asset("labels.json", parse=json.loads)
    with hardware.scope():
        model = build_model(labels, settings)
        run.restore(model)
    result = hardware.evaluate(partial(scores, model), encode(test, labels, settings))
    print(to_json(result))
    return result


recipe = Recipe(Settings, {"train": train, "eval": evaluate})
if __name__ == "__main__":
    recipe.main()
