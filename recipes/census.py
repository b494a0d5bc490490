"""Wide & deep: a linear model that memorises, plus a network that generalises.

    python -m recipes.census                     predict income on UCI Adult
    python -m recipes.census --data=FILE --label=COLUMN
    python -m recipes.census --mode=predict --data=FILE

The label may have two values or several, or be an amount. Change first: --data and --label for
your own table, then --crosses. docs/census.md has the method and what to expect.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from common import Recipe, Run, UserError, console, devices, export, flag, keras, tf, to_json
from common import explanations, scorecard
from common.data import (
    Classes, Label, Quantity, Target, TaskSettings,
    Features, RawColumns, Schema, Table, TableRows, infer_schema, names_in,
    in_folds, labelled, load_tables, print_predictions, read_file, shuffled_rows, to_learn_from,
)  # fmt: skip
from common.nn import Buckets, Crosses, Curves, Dropout, Lookup, MemberDense, Ramps, Trapezoid

# The features. Every column is an input unless --exclude_columns names it, and gives these:
#
#                 wide: one weight for...           deep
#   numeric       the bucket it falls in            a point on a learned curve
#   categorical   its value                         an embedding
#   cross         the hash of its parts together    nothing (numbers take part by decile)
#
# A date gives four numbers: its trend, and its place in the year, the week and the day.
ADULT_CROSSES = "education:occupation,age:education:occupation"
CROSS_BUCKETS = 1009
# How fast wide weights learn. Those of single columns must grow large, and crosses overfit.
COLUMN_PACE, CROSS_PACE = 10, 0.2
MOST_INPUTS = 2048  # Of the deep layers. A very wide table gets narrower vectors.

SCHEMA = "schema.json"


@dataclass(frozen=True)
class Settings(TaskSettings):
    """Wide & deep."""

    model_type: str = flag(
        "wide_deep", "Which halves.", choices=("wide", "deep", "wide_deep"), short="mt", fixed=True
    )
    crosses: str = flag(
        ADULT_CROSSES, "Columns to combine, as in a:b,a:c:d. At most 1,000, of 16 each.", fixed=True
    )
    hidden_units: str = flag(
        "128,128", "Widths of the deep layers. At most 16, of 8,192 each.", fixed=True
    )
    embedding_dim: int = flag(8, "Width of a column's vector.", low=1, high=1024, fixed=True)
    curves: bool = flag(
        True,
        "Embed each number on a learned curve. Off: piecewise-linear features.",
        fixed=True,
        formerly=False,
    )
    members: int = flag(10, "Models to average.", low=1, high=100, fixed=True, formerly=1)
    folds: int = flag(
        5, "Each member holds out one, to validate on. 0: all hold out the same tenth.",
        low=0, high=100, fixed=True, formerly=0,
    )  # fmt: skip
    dropout: float = flag(
        -1.0, "Share of each layer's outputs to drop. -1: by the task.", low=-1, high=0.99
    )
    group_columns: str = flag("race,gender,sex", "Report error rates by these, where present.")
    epochs_between_evals: int = flag(
        0, "How often to validate. Unset: by the run's length.", short="ebe", low=0, high=10**6
    )
    stop_threshold: float = flag(
        0.0, "Stop at this validation accuracy.", short="st", low=0, high=1, inherited=False
    )

    batch_size: int = 256
    learning_rate: float = 0.003

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", self.hidden_units):
            raise UserError(f"--hidden_units={self.hidden_units} must list widths, as in 128,64.")
        widths, crosses = self.hidden_units.split(","), self.crosses.split(",")
        if len(widths) > 16 or max(map(float, widths)) > 8192:
            raise UserError("--hidden_units must list at most 16 widths, each at most 8,192.")
        if len(crosses) > 1000 or max(cross.count(":") for cross in crosses) >= 16:
            raise UserError("--crosses must list at most 1,000, each of at most 16 columns.")
        if self.folds == 1:
            raise UserError("--folds=1 would hold out every row. Pass 0, or 2 or more.")
        if -1 < self.dropout < 0:
            raise UserError(f"--dropout={self.dropout} must be a share from 0, or -1.")


def fitted(settings: Settings, label: Target, rows: int) -> Settings:
    """Fits the length of training, the dropout and the rate to the task and the table's size."""
    if isinstance(label, Quantity) and settings.stop_threshold:
        raise UserError("--stop_threshold is an accuracy, and a regression has none. Leave it out.")
    # A yes or no says little, so it is the soonest overfitted. An amount says most.
    if isinstance(label, Label):
        dropout, steps = 0.3, min(max(rows // 10, 300), 1800)
    else:
        steps = min(max(rows // 2, 600), 3000)
        dropout = 0.0 if isinstance(label, Quantity) else 0.3 if rows < 3000 else 0.1
    if isinstance(label, Classes) and rows >= 10_000:  # Or its steps would end too soon.
        settings = replace(settings, learning_rate=3 * settings.learning_rate)
        console.say(f"With so many rows, --learning_rate is tripled to {settings.learning_rate:g}.")
    per_epoch = math.ceil(rows / settings.batch_size)
    if settings.dropout < 0:
        settings = replace(settings, dropout=dropout)
    if not (settings.train_steps or settings.train_epochs):
        settings = replace(settings, train_steps=max(steps, 5 * per_epoch))
    steps_between = min(max(settings.total_steps(per_epoch) // 30, 10), 200)
    epochs_between = settings.epochs_between_evals or max(steps_between // per_epoch, 1)
    return replace(settings, epochs_between_evals=epochs_between)


def crosses_of(schema: Schema, settings: Settings) -> list[list[str]]:
    """Adult's crosses apply only to a table that has their columns. The user's always must."""
    crosses = [names_in(cross.replace(":", ",")) for cross in settings.crosses.split(",") if cross]
    inputs = {*schema.numeric, *schema.categorical}
    strangers = [name for cross in crosses for name in cross if name not in inputs]
    if strangers and settings.crosses != ADULT_CROSSES:
        raise UserError(f"--crosses names {strangers[0]}. Choose from {', '.join(sorted(inputs))}.")
    return [cross for cross in crosses if cross and inputs.issuperset(cross)]


# The model is an ensemble, whose members share no weights. Each half gives their logits side by
# side, as [batch, members, outputs].


def outputs_for(label: Target) -> int:
    return len(label.values) if isinstance(label, Classes) else 1


class WideHalf(keras.layers.Layer):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(name="wide", autocast=False)
        crosses, numeric = crosses_of(schema, settings), schema.numeric.values()
        self.fine = Buckets([column.knots for column in numeric])
        self.coarse = Buckets([column.deciles for column in numeric])
        names = [*schema.categorical, *schema.numeric]
        self.crosses = Crosses(crosses, names, CROSS_BUCKETS) if crosses else None
        sizes = [len(values) + 1 for values in schema.categorical.values()]
        sizes += [len(column.knots) + 2 for column in numeric]
        members, outputs = settings.members, outputs_for(schema.label)
        self.lookup = Lookup(sizes + [CROSS_BUCKETS] * len(crosses), members * outputs, "zeros")
        self.shape = [-1, len(sizes) + len(crosses), members, outputs]
        scale: float = COLUMN_PACE  # To multiply a weight is to multiply its learning rate.
        if settings.curves and settings.model_type == "wide_deep":
            # Beside curves, it takes many rows to learn more from a bucket than its noise.
            scale = 0 if isinstance(schema.label, Quantity) else (schema.rows / 10_000) ** 2
            scale = min(max(scale, 0.3), COLUMN_PACE)
        self.scale = np.array([scale] * len(sizes) + [CROSS_PACE] * len(crosses), np.float32)

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        ids = [categories, self.fine(numbers)]
        if self.crosses:
            ids.append(self.crosses(tf.concat([categories, self.coarse(numbers)], axis=1)))
        weights = tf.reshape(self.lookup(tf.concat(ids, axis=1)), self.shape)
        return tf.reduce_sum(weights * self.scale[:, None, None], axis=1)


class DeepHalf(keras.layers.Layer):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(name="deep", autocast=False)
        numeric = list(schema.numeric.values())
        sizes = [len(values) + 1 for values in schema.categorical.values()]
        self.members, self.width = settings.members, settings.embedding_dim
        if settings.curves:
            self.width = max(min(self.width, MOST_INPUTS // (len(numeric) + len(sizes))), 1)
        self.curves = self.ramps = self.lookup = None
        if numeric and settings.curves:
            self.curves = Curves(numeric, self.members * self.width)
        elif numeric:
            self.ramps = Ramps(numeric)
        if sizes:
            normal = keras.initializers.RandomNormal(stddev=0.3)
            self.lookup = Lookup(sizes, self.members * self.width, normal)
        widths = map(int, settings.hidden_units.split(","))
        self.hidden = [MemberDense(width, tf.nn.relu) for width in widths]
        self.dropout = Dropout(max(settings.dropout, 0))
        self.head = MemberDense(outputs_for(schema.label), dtype="float32")

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        def regrouped(vectors: tf.Tensor, columns: int) -> tf.Tensor:
            vectors = tf.reshape(vectors, [-1, columns, self.members, self.width])
            vectors = tf.transpose(vectors, [0, 2, 1, 3])
            return tf.reshape(vectors, [-1, self.members, columns * self.width])

        parts = []
        if self.curves:
            parts.append(regrouped(self.curves(numbers), numbers.shape[1]))
        if self.ramps:
            parts.append(tf.stack([self.ramps.flat(numbers)] * self.members, axis=1))
        if self.lookup:
            parts.append(regrouped(self.lookup(categories), categories.shape[1]))
        x = tf.concat(parts, axis=2)  # [batch, members, inputs]
        for layer in self.hidden:
            x = self.dropout(layer(x), training=training)
        return self.head(x)


class WideDeep(keras.Model):
    def __init__(self, schema: Schema, settings: Settings):
        super().__init__(autocast=False)  # Raw numbers would overflow float16.
        kinds: dict[str, type[WideHalf | DeepHalf]] = {"wide": WideHalf, "deep": DeepHalf}
        self.halves = [kinds[half](schema, settings) for half in settings.model_type.split("_")]
        self.label, self.members, self.trust = schema.label, settings.members, None
        if settings.folds and not isinstance(schema.label, Quantity):
            self.trust = self.add_weight((), "zeros", name="trust", autocast=False)
        numbers = np.zeros((1, len(schema.numeric)), np.float32)
        self(numbers, np.zeros((1, len(schema.categorical)), np.int32))  # Creates the weights.

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        """The whole ensemble's logits: [batch], or of several classes, [batch, classes]."""
        outputs = self.by_member(Features(numbers, categories), training)
        return as_logits(self.label, self.calibrated(tf.reduce_mean(outputs, axis=1)))

    def by_member(self, features: Features, training: bool = False) -> tf.Tensor:
        return tf.add_n([half(*features, training=training) for half in self.halves])

    def out_of_fold(self, outputs: tf.Tensor, held_out: tf.Tensor) -> tf.Tensor:
        """The calibrated mean of the members that `held_out`, [batch, members], marks."""
        shares = held_out / tf.maximum(tf.reduce_sum(held_out, axis=1, keepdims=True), 1.0)
        return self.calibrated(tf.reduce_sum(outputs * shares[:, :, None], axis=1))

    def calibrated(self, outputs: tf.Tensor) -> tf.Tensor:
        """A model is too sure of what it has memorised. This scales its logits by 0 to 2."""
        if self.trust is None:
            return outputs
        return outputs * 2 * tf.sigmoid(20 * self.trust)  # The 20 lets it keep up with the model.


# The three tasks. Outputs of zero are the trivial guess.


def as_logits(label: Target, outputs: tf.Tensor) -> tf.Tensor:
    if isinstance(label, Classes):
        return outputs + np.log(label.guess, dtype=np.float32)
    if isinstance(label, Label) and label.guess:
        return outputs[..., 0] + float(np.log(label.guess / (1 - label.guess)))
    return outputs[..., 0]


def losses(label: Target, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    if isinstance(label, Label):
        return tf.nn.sigmoid_cross_entropy_with_logits(labels + tf.zeros_like(logits), logits)
    if isinstance(label, Classes):
        chosen = tf.one_hot(tf.cast(labels, tf.int32), len(label.values))
        return -tf.reduce_sum(chosen * tf.nn.log_softmax(logits), axis=-1)
    if label.skewed:  # Poisson's deviance learns the mean; a loss on logarithms would fall short.
        actual, log_predicted = tf.maximum(labels / label.guess, 1e-30), logits * label.log_spread
        deviance = actual * (tf.math.log(actual) - log_predicted - 1) + tf.exp(log_predicted)
        return deviance / label.log_spread**2
    return (logits - (labels - label.guess) / label.spread) ** 2 / 2


def as_answers(label: Target, logits: tf.Tensor) -> tf.Tensor:
    """Probabilities, or amounts in the label's units."""
    if isinstance(label, Label):
        return tf.sigmoid(logits)
    if isinstance(label, Classes):
        return tf.nn.softmax(logits)
    if label.skewed:
        return tf.minimum(label.guess * tf.exp(logits * label.log_spread), 2 * label.high)
    return tf.maximum(label.guess + label.spread * logits, 0 if label.low >= 0 else -np.inf)


# Scoring.


def answer_graph(model: WideDeep, batch: tuple[Features, tf.Tensor]) -> tf.Tensor:
    features, held_out = batch
    outputs = model.out_of_fold(model.by_member(features), held_out)
    return as_answers(model.label, as_logits(model.label, outputs))


def answers(
    model: WideDeep,
    hardware: devices.Hardware,
    features: Features,
    held_out: np.ndarray | None = None,  # Unset: the rows are new to all members.
) -> np.ndarray:
    if held_out is None:
        held_out = np.ones((len(features.numbers), model.members), np.float32)
    return hardware.predict(partial(answer_graph, model), (features, held_out), rows=512)


# The modes.


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    tables = load_tables(settings)
    run.start(tables)
    folds = 0 if settings.split_by_time else settings.folds  # A fold's past is another's future.
    table = to_learn_from(tables, folds)
    schema = run.asset(SCHEMA, lambda: infer_schema(table, settings).dump(), parse=Schema.load)
    origin = (
        f"in {run.source.path}" if run.source else "inferred (--help tells how to overrule this)"
    )
    console.say(f"Columns, as {origin}:\n{schema.describe()}")
    if run.source and (unknown := schema.unknown_in_words(table)):
        console.warn(f"these are new to that run, and count as unknown:\n{unknown}")
    label = schema.label
    rows, validation = in_folds(tables, schema, folds, settings.members, settings.split_by_group)
    test_table, test, test_labels = labelled(tables.test, schema)
    settings = fitted(settings, label, len(rows.labels))
    rows_at, per_epoch = shuffled_rows(len(rows.labels), settings.batch_size, settings.seed)
    total_steps = settings.total_steps(per_epoch)

    with hardware.scope():
        model = WideDeep(schema, settings)
        rate = Trapezoid(settings.learning_rate, total_steps, decay=0.9)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1)

    def loss_fn(batch: TableRows) -> tf.Tensor:
        own = model.by_member(batch.features, training=True)  # [batch, members, outputs]
        # Where a member holds the row out, the loss trains the calibration alone.
        out_of_fold = model.out_of_fold(tf.stop_gradient(own), batch.held_out)
        outputs = tf.where(batch.held_out[:, :, None] > 0, out_of_fold[:, None], own)
        return losses(label, as_logits(label, outputs), batch.labels[:, None])

    def answers_held_out(rows: TableRows) -> np.ndarray:
        return answers(model, hardware, rows.features, rows.held_out)

    step = hardware.train_step(loss_fn, model, optimizer)
    for batch in run.batches(
        lambda i: rows.take(rows_at(i)),
        step,
        total_steps,
        evaluate_every=per_epoch * settings.epochs_between_evals,
        until=lambda scores: 0 < settings.stop_threshold <= scores["accuracy"],
    ):
        step(batch)
        if run.evaluation_due:
            outcome = validation.labels, answers_held_out(validation)
            curve = outcome if isinstance(label, Label) else None
            run.report(scorecard.metrics(label, *outcome), pr_curve=curve)

    outcome = validation.labels, answers_held_out(validation)
    importance = explanations.importance(schema, validation, answers_held_out)
    run.report({}, images=scorecard.charts(label, *outcome, importance))
    predicted = answers(model, hardware, test)
    groups = scorecard.of_groups(label, test_table, test_labels, predicted, settings.group_columns)
    run.finish(
        scorecard.metrics(label, *outcome),
        scorecard.with_groups(label, test_labels, predicted, groups),
        scorecard.in_words(label, groups, importance),
        then="--mode=predict --data=FILE",
        baseline=scorecard.of_trivial_guess(label, test_labels),
        more={"task": label.task, "importance": importance},
    )


def load(settings: Settings, run: Run) -> tuple[WideDeep, Schema]:
    schema = run.asset(SCHEMA, parse=Schema.load)
    model = WideDeep(schema, settings)
    run.restore(model)
    return model, schema


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, object]:
    source = settings.eval_data
    table = read_file(source, settings) if source else run.test_split(load_tables)
    with hardware.scope():
        model, schema = load(settings, run)
    table, features, labels = labelled(table, schema)
    predicted = answers(model, hardware, features)
    groups = scorecard.of_groups(schema.label, table, labels, predicted, settings.group_columns)
    scores = scorecard.with_groups(schema.label, labels, predicted, groups)
    if trivial := scorecard.of_trivial_guess(schema.label, labels):
        console.say(f"The trivial guess scores {to_json(trivial)}")
    print(to_json(scores))
    return scores


def predict(
    settings: Settings, hardware: devices.Hardware, run: Run
) -> np.ndarray | dict[str, np.ndarray]:
    with hardware.scope():
        model, schema = load(settings, run)
    answer = partial(answers, model, hardware)
    console.say(f"{schema.label.name} is {schema.label.describe()}.")

    def new_columns(table: Table) -> dict[str, np.ndarray]:
        features = schema.encode(table)
        columns = schema.label.columns(answer(features))
        if settings.explain:
            columns |= explanations.reasons(schema, table, features, answer, settings.explain)
        return columns

    return print_predictions(settings, new_columns)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a SavedModel that takes raw `columns`, or serialized tf.Example `examples`."""
    with export.scope():
        model, schema = load(settings, run)
        raw, label = RawColumns(schema), schema.label

    @tf.function(input_signature=[raw.specs], autograph=False)
    def columns(cells: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        found = as_answers(label, model(*raw.encode(cells)))
        if not isinstance(label, Classes):
            return {"probability" if isinstance(label, Label) else "prediction": found}
        best = tf.gather(label.values, tf.argmax(found, axis=1))
        classes = tf.broadcast_to(label.values, tf.shape(found))
        return {"prediction": best, "probabilities": found, "classes": classes}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False)
    def examples(serialized: tf.Tensor) -> dict[str, tf.Tensor]:
        return columns(tf.io.parse_example(serialized, raw.fields))

    functions = {"columns": columns, "examples": examples}
    return export.save(settings, functions, [*model.variables, raw.vocabulary])


recipe = Recipe(
    Settings, {"train": train, "eval": evaluate, "predict": predict, "export": export_model}
)
if __name__ == "__main__":
    recipe.main()
