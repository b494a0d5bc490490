"""The smallest complete recipe: which language is this sentence in?

    python -m recipes.template
    python -m recipes.template --data=FILE       a table with the columns text and label

Change first: `encode`, `build_model` and `losses`. Devices, --remote, resuming and TensorBoard
come with `hardware` and `run`. docs/writing-a-recipe.md explains both.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from common.base.backend import keras, tf
from common.base.flags import flag
from common.base.settings.run import RunSettings
from common.data.rows import shuffled_rows
from common.data.tables.labelled import Example, load_labelled, read_labelled
from common.hardware.hardware import Hardware
from common.nn.dropout import Dropout
from common.nn.schedules import Trapezoid
from common.training import recipe
from common.training.run import Run, to_json


@dataclass(frozen=True)
class Settings(RunSettings):
    """The classifier."""

    filters: int = flag(128, "Patterns of bytes to look for.", low=1, fixed=True)
    max_bytes: int = flag(64, "How much of each text to read.", low=4, fixed=True)
    dropout: float = flag(0.3, "Share of the patterns to drop.", low=0, high=0.99)

    batch_size: int = 64
    learning_rate: float = 0.01
    train_epochs: float = 6


Batch = tuple[np.ndarray, np.ndarray]  # Bytes [rows, max_bytes], and labels [rows].


def encode(examples: list[Example], labels: list[str], settings: Settings) -> Batch:
    """A label that training never saw gets the last id."""
    texts = np.array([text.encode() for text, _ in examples], f"S{settings.max_bytes}")
    ids = [labels.index(label) if label in labels else len(labels) for _, label in examples]
    return texts[:, None].view(np.uint8).astype(np.int32), np.array(ids, np.int32)


def build_model(labels: list[str], settings: Settings) -> keras.Model:
    layers = [
        keras.Input([settings.max_bytes], dtype="int32"),
        keras.layers.Embedding(256, 16),
        keras.layers.Conv1D(settings.filters, 4, activation="relu"),
        keras.layers.GlobalMaxPooling1D(),
        Dropout(settings.dropout),
        keras.layers.Dense(len(labels) + 1, dtype="float32"),
    ]
    return keras.Sequential(layers)


def losses(model: keras.Model, batch: Batch, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
    """For each row: its loss, and whether it was right."""
    texts, labels = batch
    logits = model(texts, training=training)
    right = tf.argmax(logits, 1, tf.int32) == labels
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), right


def scorer(model: keras.Model, hardware: Hardware) -> Callable[[Batch], dict[str, float]]:
    run_model = hardware.function(lambda batch: losses(model, batch))

    def score(data: Batch) -> dict[str, float]:
        parts = zip(*(np.array_split(a, len(a) // 1024 + 1) for a in data), strict=True)
        loss, accuracy = np.concatenate([run_model(part) for part in parts], axis=1).mean(axis=1)
        return {"loss": loss, "accuracy": accuracy}

    return score


def train(settings: Settings, hardware: Hardware, run: Run) -> None:
    data = load_labelled(settings)
    run.start(data)
    labels = sorted({label for _, label in data.train})
    run.asset("labels.json", lambda: json.dumps(labels).encode())
    texts, ids = encode(data.train, labels, settings)
    validation, test = (encode(split, labels, settings) for split in (data.validation, data.test))
    rows_at, per_epoch = shuffled_rows(len(ids), settings.batch_size, settings.seed)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = build_model(labels, settings)
        optimizer = keras.optimizers.AdamW(Trapezoid(settings.learning_rate, total_steps))

    step = hardware.train_step(lambda batch: losses(model, batch, True)[0], model, optimizer)
    score = scorer(model, hardware)

    for batch in run.batches(lambda i: (texts[rows_at(i)], ids[rows_at(i)]), step, total_steps):
        step(batch)
        if run.evaluation_due:
            run.report(score(validation))

    run.finish(score(validation), score(test), sample="", then="--mode=eval")


def evaluate(settings: Settings, hardware: Hardware, run: Run) -> None:
    test = (
        read_labelled(settings.eval_data) if settings.eval_data else run.test_split(load_labelled)
    )
    labels = json.loads(run.asset("labels.json"))
    with hardware.scope():
        model = build_model(labels, settings)
        run.restore(model)
    print(to_json(scorer(model, hardware)(encode(test, labels, settings))))


if __name__ == "__main__":
    recipe.main(Settings, {"train": train, "eval": evaluate})
