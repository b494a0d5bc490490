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
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from common import Recipe, Run, UserError, console, devices, export, flag, keras, tf, to_json
from common.data import (
    ColumnSettings,
    Features,
    Numeric,
    Schema,
    Table,
    infer_schema,
    load_tables,
    names_in,
    print_predictions,
    read_file,
    shuffled_rows,
)
from common.nn import Dropout, Trapezoid, binary_metrics, by_group, groups_in_words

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
    crosses: str = flag(
        ADULT_CROSSES, "Columns to combine, as in a:b,a:c:d. At most 1,000, of 16 each.", fixed=True
    )
    hidden_units: str = flag(
        "128,64", "Widths of the deep layers. At most 16, of 8,192 each.", fixed=True
    )
    embedding_dim: int = flag(8, "Width of a category's vector.", low=1, high=1024, fixed=True)
    dropout: float = flag(0.3, "Share of each layer's outputs to drop.", low=0, high=0.99)
    group_columns: str = flag("race,gender,sex", "Report error rates by these, where present.")
    epochs_between_evals: int = flag(1, "How often to validate.", short="ebe", low=1, high=10**6)
    stop_threshold: float = flag(
        0.0, "Stop at this validation accuracy.", short="st", low=0, high=1, inherited=False
    )

    batch_size: int = 256
    learning_rate: float = 0.003
    train_epochs: float = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", self.hidden_units):
            raise UserError(f"--hidden_units={self.hidden_units} must list widths, as in 128,64.")
        widths, crosses = self.hidden_units.split(","), self.crosses.split(",")
        if len(widths) > 16 or max(map(float, widths)) > 8192:
            raise UserError("--hidden_units must list at most 16 widths, each at most 8,192.")
        if len(crosses) > 1000 or max(cross.count(":") for cross in crosses) >= 16:
            raise UserError("--crosses must list at most 1,000, each of at most 16 columns.")


def crosses_of(schema: Schema, settings: Settings) -> list[list[str]]:
    """Adult's crosses apply only to a table that has their columns. The user's always must."""
    crosses = [names_in(cross.replace(":", ",")) for cross in settings.crosses.split(",") if cross]
    inputs = {*schema.numeric, *schema.categorical}
    strangers = [name for cross in crosses for name in cross if name not in inputs]
    if strangers and settings.crosses != ADULT_CROSSES:
        raise UserError(f"--crosses names {strangers[0]}. Choose from {', '.join(sorted(inputs))}.")
    return [cross for cross in crosses if cross and inputs.issuperset(cross)]


# The model. Each part works on all columns at once, so a wider table takes no more ops.


class Buckets:
    """For each number: 0 if it is missing, else 1 plus how many of its boundaries it reaches."""

    def __init__(self, boundaries: list[list[float]]):
        self.counts = np.array([len(each) for each in boundaries], np.int32)
        self.boundaries = np.full((len(boundaries), self.counts.max(initial=1)), np.inf, np.float32)
        for padded, each in zip(self.boundaries, boundaries, strict=True):
            padded[: len(each)] = each

    def __call__(self, numbers: tf.Tensor) -> tf.Tensor:
        reached = tf.searchsorted(self.boundaries, tf.transpose(numbers), side="right")
        reached = tf.minimum(tf.transpose(reached), self.counts)  # [batch, columns]
        return tf.where(tf.math.is_nan(numbers), 0, 1 + reached)


class Ramps:
    """How far each number gets across each gap between knots, centred; and whether it is missing.

    With this a network can turn sharply at any value, as a tree does (Gorishniy et al., 2022).
    """

    def __init__(self, columns: list[Numeric]):
        def side_by_side(
            for_gaps: Callable[[Numeric], ArrayLike], for_missing: float
        ) -> np.ndarray:
            parts = [np.append(for_gaps(column), for_missing) for column in columns]
            return np.concatenate(parts, dtype=np.float32)

        self.column = np.repeat(range(len(columns)), [len(column.knots) for column in columns])
        self.start = side_by_side(lambda column: column.knots[:-1], 0)
        self.width = side_by_side(lambda column: np.diff(column.knots), 1)
        self.mean = side_by_side(lambda column: column.means, 0)
        self.marks_missing = side_by_side(lambda column: np.zeros_like(column.means), 1)

    def __call__(self, numbers: tf.Tensor) -> tf.Tensor:
        values = tf.gather(numbers, self.column, axis=1)  # [batch, knots of all columns]
        across = tf.clip_by_value((values - self.start) / self.width, 0.0, 1 - self.marks_missing)
        return tf.where(tf.math.is_nan(values), self.marks_missing, across - self.mean)


class Crosses:
    """Hashes each cross, by reading its columns' ids as the digits of one number."""

    def __init__(self, crosses: list[list[str]], names: list[str]):
        shape = len(crosses), max(map(len, crosses), default=0)
        self.columns, self.places = np.zeros((2, *shape), np.int32)
        for i, cross in enumerate(crosses):
            for j, name in enumerate(reversed(cross)):
                self.columns[i, j], self.places[i, j] = (
                    names.index(name),
                    pow(131, j, CROSS_BUCKETS),
                )

    def __call__(self, ids: tf.Tensor) -> tf.Tensor:
        digits = tf.gather(ids, self.columns, axis=1)  # [batch, crosses, parts]
        return tf.reduce_sum(digits * self.places % CROSS_BUCKETS, axis=2) % CROSS_BUCKETS


class Lookup(keras.layers.Layer):
    """One table for several columns of ids. Gives their vectors side by side."""

    def __init__(self, sizes: list[int], width: int, initializer: str | keras.Initializer):
        super().__init__()
        self.offsets = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        self.table = self.add_weight((sum(sizes), width), initializer, name="table")

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        vectors = tf.gather(self.table, ids + self.offsets)  # [batch, columns, width]
        return tf.cast(tf.reshape(vectors, [-1, self.offsets.size * vectors.shape[2]]), tf.float32)


class Wide(keras.layers.Layer):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(autocast=False)
        crosses, numeric = crosses_of(schema, settings), schema.numeric.values()
        self.fine = Buckets([column.knots for column in numeric])
        self.coarse = Buckets([column.deciles for column in numeric])
        self.crosses = Crosses(crosses, [*schema.categorical, *schema.numeric]) if crosses else None
        sizes = [len(values) + 1 for values in schema.categorical.values()]
        sizes += [len(column.knots) + 2 for column in numeric]
        self.lookup = Lookup(sizes + [CROSS_BUCKETS] * len(crosses), 1, "zeros")
        self.pace = np.array([COLUMN_PACE] * len(sizes) + [CROSS_PACE] * len(crosses), np.float32)

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        ids = [categories, self.fine(numbers)]
        if self.crosses:
            ids.append(self.crosses(tf.concat([categories, self.coarse(numbers)], axis=1)))
        return tf.reduce_sum(self.lookup(tf.concat(ids, axis=1)) * self.pace, axis=1)


class Deep(keras.layers.Layer):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(autocast=False)
        self.ramps = Ramps(list(schema.numeric.values())) if schema.numeric else None
        self.lookup = None
        if sizes := [len(values) + 1 for values in schema.categorical.values()]:
            normal = keras.initializers.RandomNormal(stddev=0.3)
            self.lookup = Lookup(sizes, settings.embedding_dim, normal)
        widths = map(int, settings.hidden_units.split(","))
        self.hidden = [keras.layers.Dense(width, "relu") for width in widths]
        self.dropout = Dropout(settings.dropout)
        self.head = keras.layers.Dense(1, dtype="float32")

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        parts = [self.ramps(numbers)] if self.ramps else []
        parts += [self.lookup(categories)] if self.lookup else []
        x = tf.concat(parts, axis=1)
        for layer in self.hidden:
            x = self.dropout(layer(x), training=training)
        return self.head(x)[:, 0]


class WideDeep(keras.Model):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(autocast=False)  # Raw numbers would overflow float16.
        kinds: dict[str, type[Wide | Deep]] = {"wide": Wide, "deep": Deep}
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


def probability_of(model: WideDeep, features: Features) -> tf.Tensor:
    return tf.sigmoid(model(*features))


def probabilities(model: WideDeep, hardware: devices.Hardware, features: Features) -> np.ndarray:
    return hardware.predict(partial(probability_of, model), features, rows=1024)


def assess(
    table: Table, labels: np.ndarray, scores: np.ndarray, settings: Settings
) -> dict[str, Any]:
    """The metrics, and under "groups" the error rates by each of --group_columns."""
    names = [name for name in names_in(settings.group_columns) if name in table.names]
    groups = {name: by_group(table.categories(name), labels, scores) for name in names}
    return binary_metrics(labels, scores) | {"groups": groups}


# The modes.


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    tables = load_tables(settings)
    run.start(tables)
    schema = run.asset(
        SCHEMA, lambda: infer_schema(tables.train, settings).dump(), parse=Schema.load
    )
    origin = (
        f"in {run.source.path}" if run.source else "inferred (--help tells how to overrule this)"
    )
    console.say(f"Columns, as {origin}:\n{schema.describe()}")
    if run.source and (unknown := schema.unknown_in_words(tables.train)):
        console.warn(f"these are new to that run, and count as unknown:\n{unknown}")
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
        inputs, targets = batch
        return tf.nn.sigmoid_cross_entropy_with_logits(targets, model(*inputs, training=True))

    step = hardware.train_step(loss_fn, model, optimizer)
    predict = partial(probabilities, model, hardware)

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
    schema = run.asset(SCHEMA, parse=Schema.load)
    model = WideDeep(schema, settings)
    run.restore(model)
    return model, schema


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, Any]:
    source = settings.eval_data
    table = read_file(source, settings) if source else run.test_split(load_tables)
    with hardware.scope():
        model, schema = load(settings, run)
    table, features, labels = labelled(table, schema)
    scores = assess(table, labels, probabilities(model, hardware, features), settings)
    print(to_json(scores))
    return scores


def predict(settings: Settings, hardware: devices.Hardware, run: Run) -> np.ndarray:
    """Returns each row's probability of the positive label."""
    with hardware.scope():
        model, schema = load(settings, run)
    label = schema.label
    console.say(
        f"The probability is that of the positive label: {label.name} is {label.positive!r}."
    )
    return print_predictions(
        settings, lambda table: probabilities(model, hardware, schema.encode(table))
    )


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a SavedModel that takes raw `columns`, or serialized tf.Example `examples`."""
    with export.scope():
        model, schema = load(settings, run)
        # One table serves all columns. Its keys are as in "city:porto".
        known = schema.categorical
        keys = export.vocabulary([f"{name}:{value}" for name in known for value in known[name]])
    keys_before = np.cumsum([0, *map(len, known.values())], dtype=np.int32)[:-1]
    fields = {name: tf.io.FixedLenFeature([], tf.float32, math.nan) for name in schema.numeric}
    fields |= {name: tf.io.FixedLenFeature([], tf.string, "") for name in known}
    specs = {name: tf.TensorSpec([None], field.dtype, name) for name, field in fields.items()}

    @tf.function(input_signature=[specs], autograph=False)
    def columns(raw: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        def stacked(names: list[str], dtype: tf.DType) -> tf.Tensor:
            if not names:
                return tf.zeros([tf.shape(raw[min(raw)])[0], 0], dtype)
            return tf.stack([raw[name] for name in names], axis=1)  # [batch, columns]

        words = tf.strings.lower(tf.strings.strip(stacked(list(known), tf.string)), "utf-8")
        prefixes = tf.constant([f"{name}:" for name in known], tf.string)
        categories = tf.maximum(keys.lookup(prefixes + words) - keys_before, 0)
        numbers = stacked(list(schema.numeric), tf.float32)
        return {"probability": probability_of(model, Features(numbers, categories))}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def examples(serialized: tf.Tensor) -> dict[str, tf.Tensor]:
        return columns(tf.io.parse_example(serialized, fields))

    functions = {"columns": columns, "examples": examples}
    return export.save(settings, functions, [*model.variables, keys])


recipe = Recipe(
    Settings, {"train": train, "eval": evaluate, "predict": predict, "export": export_model}
)
if __name__ == "__main__":
    recipe.main()
