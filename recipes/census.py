"""Wide & deep: a linear model that memorises, plus a network that generalises.

    python -m recipes.census                     predict income on UCI Adult
    python -m recipes.census --data=FILE --label=COLUMN
    python -m recipes.census --mode=predict --data=FILE

Change first: --data and --label for your own table, then --crosses. docs/census.md has the method
and what to expect.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import cli
from common.base import console
from common.base.backend import keras, tf
from common.base.errors import UserError
from common.base.flags import flag
from common.data.rows import shuffled_rows
from common.data.tables.inference import ColumnSettings, infer_schema, names_in
from common.data.tables.loading import load_tables, read_file
from common.data.tables.predictions import print_predictions
from common.data.tables.reading import Table
from common.data.tables.schema import Features, Numeric, Schema
from common.hardware.hardware import Hardware
from common.nn.dropout import Dropout
from common.nn.metrics.binary import binary_metrics, by_group, groups_in_words
from common.nn.schedules import Trapezoid
from common.training import export
from common.training.run import Run, to_json

# The features. Every column is an input unless --exclude_columns names it, and gives these:
#
#                 wide: one weight for...           deep
#   numeric       the bucket it falls in            a ramp for each gap between its knots
#   categorical   its value                         an embedding
#   cross         the hash of its parts together    nothing (numbers take part by decile)
ADULT_CROSSES = "education:occupation,age:education:occupation"
CROSS_BUCKETS = 1009
# How fast wide weights learn. Those of single columns must grow large, and crosses overfit.
COLUMN_PACE, CROSS_PACE = 10, 0.2

SCHEMA = "schema.json"


@dataclass(frozen=True)
class Settings(ColumnSettings):
    """Wide & deep."""

    model_type: str = flag(
        "wide_deep", "Which halves.", choices=("wide", "deep", "wide_deep"), short="mt", fixed=True
    )
    crosses: str = flag(ADULT_CROSSES, "Columns to combine, as in a:b,a:c:d.", fixed=True)
    hidden_units: str = flag("128,64", "Widths of the deep layers.", fixed=True)
    embedding_dim: int = flag(8, "Numbers that stand for a category.", low=1, fixed=True)
    dropout: float = flag(0.3, "Share of each layer's outputs to drop.", low=0, high=0.99)
    group_columns: str = flag("race,gender,sex", "Report error rates by these, where present.")
    epochs_between_evals: int = flag(1, "How often to validate.", short="ebe", low=1)
    stop_threshold: float = flag(
        0.0, "Stop at this validation accuracy.", short="st", low=0, high=1
    )

    batch_size: int = 256
    learning_rate: float = 0.003
    train_epochs: float = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", self.hidden_units):
            raise UserError(f"--hidden_units={self.hidden_units} must list widths, as in 128,64.")


def crosses_of(schema: Schema, settings: Settings) -> list[list[str]]:
    """Adult's crosses apply only to a table that has their columns. The user's always must."""
    crosses = [names_in(cross.replace(":", ",")) for cross in settings.crosses.split(",") if cross]
    inputs = {*schema.numeric, *schema.categorical}
    strangers = [name for cross in crosses for name in cross if name not in inputs]
    if strangers and settings.crosses != ADULT_CROSSES:
        raise UserError(f"--crosses names {strangers[0]}. Choose from {', '.join(sorted(inputs))}.")
    return [cross for cross in crosses if cross and inputs.issuperset(cross)]


# The model.


def bucket(values: tf.Tensor, boundaries: list[float]) -> tf.Tensor:
    """0 for a missing value, else 1 plus the number of boundaries that it reaches."""
    reached = values[:, None] >= tf.constant([-np.inf, *boundaries])
    return tf.reduce_sum(tf.cast(reached, tf.int32), axis=1)


def ramps(values: tf.Tensor, column: Numeric) -> tf.Tensor:
    """How far each value gets across each gap between knots, centred; and whether it is missing.

    With this a network can turn sharply at any value, as a tree does (Gorishniy et al., 2022).
    """
    knots, missing = np.array(column.knots, np.float32), tf.math.is_nan(values)[:, None]
    across = tf.clip_by_value((values[:, None] - knots[:-1]) / np.diff(knots), 0.0, 1.0)
    centred = tf.where(missing, 0.0, across - np.array(column.means, np.float32))
    return tf.concat([centred, tf.cast(missing, tf.float32)], axis=1)


def crossed(parts: list[tf.Tensor]) -> tf.Tensor:
    hashed = tf.zeros_like(parts[0])
    for part in parts:
        hashed = (hashed * 131 + part) % CROSS_BUCKETS
    return hashed


class Lookup(keras.layers.Layer):
    """One table for several columns of ids. Gives their vectors side by side."""

    def __init__(self, sizes: list[int], width: int, initializer: Any):
        super().__init__()
        self.offsets = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        self.table = self.add_weight((sum(sizes), width), initializer, name="table")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        vectors = tf.gather(self.table, ids + self.offsets)  # [batch, columns, width]
        return tf.cast(tf.reshape(vectors, [-1, self.offsets.size * vectors.shape[2]]), tf.float32)


class Wide(keras.layers.Layer):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(autocast=False)
        self.schema, self.crosses = schema, crosses_of(schema, settings)
        sizes = [len(values) + 1 for values in schema.categorical.values()]
        sizes += [len(column.knots) + 2 for column in schema.numeric.values()]
        self.lookup = Lookup(sizes + [CROSS_BUCKETS] * len(self.crosses), 1, "zeros")
        self.pace = np.array(
            [COLUMN_PACE] * len(sizes) + [CROSS_PACE] * len(self.crosses), np.float32
        )

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        coarse = {name: categories[:, i] for i, name in enumerate(self.schema.categorical)}
        ids = list(coarse.values())
        for i, (name, column) in enumerate(self.schema.numeric.items()):
            ids.append(bucket(numbers[:, i], column.knots))
            coarse[name] = bucket(numbers[:, i], column.deciles)
        ids += [crossed([coarse[name] for name in cross]) for cross in self.crosses]
        return tf.reduce_sum(self.lookup(tf.stack(ids, axis=1)) * self.pace, axis=1)


class Deep(keras.layers.Layer):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(autocast=False)
        self.schema = schema
        if sizes := [len(values) + 1 for values in schema.categorical.values()]:
            normal = keras.initializers.RandomNormal(stddev=0.3)
            self.lookup = Lookup(sizes, settings.embedding_dim, normal)
        widths = map(int, settings.hidden_units.split(","))
        self.hidden = [keras.layers.Dense(width, "relu") for width in widths]
        self.dropout = Dropout(settings.dropout)
        self.head = keras.layers.Dense(1, dtype="float32")

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        parts = [ramps(numbers[:, i], c) for i, c in enumerate(self.schema.numeric.values())]
        parts += [self.lookup(categories)] if self.schema.categorical else []
        x = tf.concat(parts, axis=1)
        for layer in self.hidden:
            x = self.dropout(layer(x), training=training)
        return self.head(x)[:, 0]


class WideDeep(keras.Model):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(autocast=False)  # Raw numbers would overflow float16.
        kinds: dict[str, Any] = {"wide": Wide, "deep": Deep}
        self.halves = [kinds[half](schema, settings) for half in settings.model_type.split("_")]
        numbers = np.zeros((1, len(schema.numeric)), np.float32)
        self(numbers, np.zeros((1, len(schema.categorical)), np.int32))  # Creates the weights.

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        """The logit of the positive label, [batch]."""
        return tf.add_n([half(numbers, categories, training=training) for half in self.halves])


# Scoring.


def labelled(table: Table, schema: Schema) -> tuple[Table, Features, np.ndarray]:
    """The rows that have a label, their features, and the labels."""
    labels = schema.label.encode(table)
    rows = np.flatnonzero(~np.isnan(labels))
    if not len(rows):
        raise UserError(f"No row of {table.path} has a {schema.label.name}. Use --mode=predict.")
    if len(rows) < len(table):
        console.warn(f"leaving out {console.count(len(table) - len(rows), 'row')} with no label.")
        table = table.take(rows)
    return table, schema.encode(table), labels[rows]


def predictor(model: WideDeep, hardware: Hardware) -> Callable[[Features], np.ndarray]:
    run_model = hardware.function(lambda features: tf.sigmoid(model(*features)))

    def predict(features: Features) -> np.ndarray:
        parts = (slice(start, start + 4096) for start in range(0, len(features.numbers), 4096))
        return np.concatenate([run_model(features.take(part)) for part in parts])

    return predict


def assess(table: Table, labels: np.ndarray, scores: np.ndarray, settings: Settings) -> Any:
    names = [name for name in names_in(settings.group_columns) if name in table.names]
    groups = {name: by_group(table.categories(name), labels, scores) for name in names}
    return binary_metrics(labels, scores) | {"groups": groups}


# The modes.


def train(settings: Settings, hardware: Hardware, run: Run) -> None:
    tables = load_tables(settings)
    run.start(tables)
    schema = Schema.load(run.asset(SCHEMA, lambda: infer_schema(tables.train, settings).dump()))
    console.say(f"Columns, as inferred (--help tells how to overrule this):\n{schema.describe()}")
    _, features, labels = labelled(tables.train, schema)
    _, validation, validation_labels = labelled(tables.validation, schema)
    test_table, test, test_labels = labelled(tables.test, schema)
    rows_at, per_epoch = shuffled_rows(len(labels), settings.batch_size, settings.seed)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = WideDeep(schema, settings)
        rate = Trapezoid(settings.learning_rate, total_steps, decay=0.9)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1)

    def loss_fn(batch: tuple[Features, tf.Tensor]) -> tf.Tensor:
        logits = model(*batch[0], training=True)
        return tf.nn.sigmoid_cross_entropy_with_logits(batch[1], logits)

    step = hardware.train_step(loss_fn, model, optimizer)
    predict = predictor(model, hardware)

    for batch in run.batches(
        lambda i: (features.take(rows_at(i)), labels[rows_at(i)]),
        step,
        total_steps,
        evaluate_every=per_epoch * settings.epochs_between_evals,
        until=lambda scores: 0 < settings.stop_threshold <= scores["accuracy"],
    ):
        step(batch)
        if run.evaluation_due:
            outcome = validation_labels, predict(validation)
            run.report(binary_metrics(*outcome), pr_curve=outcome)

    scores = assess(test_table, test_labels, predict(test), settings)
    summary = groups_in_words(scores["groups"])
    validation_scores = binary_metrics(validation_labels, predict(validation))
    run.finish(validation_scores, scores, summary, then="--mode=predict --data=FILE")


def load(settings: Settings, run: Run) -> tuple[WideDeep, Schema]:
    schema = Schema.load(run.asset(SCHEMA))
    model = WideDeep(schema, settings)
    run.restore(model)
    return model, schema


def evaluate(settings: Settings, hardware: Hardware, run: Run) -> None:
    source = settings.eval_data
    table = read_file(source, settings) if source else run.test_split(load_tables)
    with hardware.scope():
        model, schema = load(settings, run)
    table, features, labels = labelled(table, schema)
    print(to_json(assess(table, labels, predictor(model, hardware)(features), settings)))


def predict(settings: Settings, hardware: Hardware, run: Run) -> None:
    with hardware.scope():
        model, schema = load(settings, run)
    probabilities = predictor(model, hardware)
    print_predictions(settings, lambda table: probabilities(schema.encode(table)))


def export_model(settings: Settings, hardware: Hardware, run: Run) -> None:
    """Writes a SavedModel that takes raw `columns`, or serialized tf.Example `examples`."""
    with export.scope():
        model, schema = load(settings, run)
        ids = {name: export.vocabulary(values) for name, values in schema.categorical.items()}
    fields = {name: tf.io.FixedLenFeature([], tf.float32, math.nan) for name in schema.numeric}
    fields |= {name: tf.io.FixedLenFeature([], tf.string, "") for name in schema.categorical}
    specs = {name: tf.TensorSpec([None], field.dtype, name) for name, field in fields.items()}

    @tf.function(input_signature=[specs], autograph=False)
    def columns(raw: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        nothing = tf.zeros([tf.shape(raw[min(raw)])[0], 0])  # A table may lack either kind.
        numbers = [raw[name][:, None] for name in schema.numeric]
        words = {name: tf.strings.lower(tf.strings.strip(raw[name]), "utf-8") for name in ids}
        categories = [ids[name].lookup(words[name])[:, None] for name in ids]
        categories.append(tf.cast(nothing, tf.int32))
        logits = model(tf.concat([*numbers, nothing], 1), tf.concat(categories, 1))
        return {"probability": tf.sigmoid(logits)}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def examples(serialized: tf.Tensor) -> dict[str, tf.Tensor]:
        return columns(tf.io.parse_example(serialized, fields))

    functions = {"columns": columns, "examples": examples}
    export.save(settings, functions, [*model.variables, *ids.values()])


if __name__ == "__main__":
    modes = {"train": train, "eval": evaluate, "predict": predict, "export": export_model}
    cli.main(Settings, modes)
