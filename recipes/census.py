"""Wide & deep (Cheng et al., 2016): a linear model that memorizes, and a network that generalizes.

    python -m recipes.census                     predict income on UCI Adult
    python -m recipes.census --preset=plain      train the textbook model
    python -m recipes.census --data=FILE --label=COLUMN
    python -m recipes.census --mode=predict --data=FILE

The label can be binary, multiclass or a regression target. docs/census.md explains the method.
"""
# A line marked "Improvement" goes beyond the paper. You can delete it (an `if` with its body).

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import Recipe, Run, console, devices, export, flag, keras, nn, tf, to_json
from common import explanations, scorecard
from common.data import AnyFeatures, Head, PredictionSettings, RawColumns, Schema, Table, TableRows
from common.data import DriftCheck, TrainingData, decision_rule, head_for, infer_schema, load_tables
from common.data import automatic, print_checked_predictions, shuffled_rows, with_automatic_defaults
from common.data import ADULT_CROSSES, category_sizes, example_features, parse_crosses, parse_widths

SCHEMA = "schema.json"  # The run folder stores the column types and vocabularies under this name.


@dataclass(frozen=True)
class Settings(PredictionSettings):
    """Wide & deep."""

    model_type: str = flag(
        "wide_deep",
        "Train the wide model, the deep model, or both.",
        choices=("wide", "deep", "wide_deep"),
        short="mt",
        fixed=True,
    )
    crosses: str = flag(ADULT_CROSSES, "Columns to cross, as in a:b,a:c:d.", fixed=True)
    cross_buckets: int = flag(1009, "Hash buckets per cross.", low=2, high=10**5, fixed=True)
    hidden_units: str = flag("128,128", "Widths of the hidden layers.", fixed=True)
    # An automatic default is adapted to the table by `with_automatic_defaults`.
    embedding_dim: int = flag(automatic(8), "Embedding size.", low=1, high=1024, fixed=True)
    dropout: float = flag(automatic(0.0), "Dropout rate.", low=0, high=0.99)

    # The flags of the improvements.
    members: int = flag(automatic(5), "Size of the ensemble.", low=1, high=100, fixed=True)
    folds: int = flag(5, "Cross-validation folds. 0 disables this.", low=0, high=100, fixed=True)
    calibration: bool = flag(True, "Calibrate probabilities by temperature scaling.", fixed=True)
    numeric_embeddings: bool = flag(True, "Embed numbers instead of using quantiles.", fixed=True)
    curves: bool = flag(True, "Learn the numeric embeddings instead of fixing them.", fixed=True)
    column_rate_scale: float = flag(
        automatic(10.0), "Learning rate multiplier for wide weights of columns.", low=0, fixed=True
    )
    cross_rate_scale: float = flag(
        0.2, "Learning rate multiplier for wide weights of crosses.", low=0, fixed=True
    )
    text_rate_scale: float = flag(
        10.0, "Learning rate multiplier for the weights of words.", low=0, fixed=True
    )

    epochs_between_evals: int = flag(
        automatic(1), "Epochs between validations.", short="ebe", low=1, inherited=False
    )
    stop_threshold: float = flag(
        0.0, "Stop at this validation accuracy. 0 disables this.",
        short="st", low=0, high=1, inherited=False,
    )  # fmt: skip

    batch_size: int = 256
    learning_rate: float = automatic(0.003)
    train_steps: int = automatic(2000)
    patience: int = automatic(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_widths(self.hidden_units)  # This refuses a malformed list before any data is read.


PLAIN: dict[str, float | str] = {"members": 1, "folds": 0, "calibration": False, "text_columns": ""}
PLAIN |= {"numeric_embeddings": False, "column_rate_scale": 1.0, "cross_rate_scale": 1.0}
PLAIN |= {"embedding_dim": 8, "dropout": 0.0, "learning_rate": 0.003, "train_steps": 2000}


# The model. An ensemble trains several copies of the model at once. Each copy is called a member.
# So each layer here returns [batch, members, outputs]. With --members=1, there is no ensemble.


class Wide(keras.layers.Layer):
    """A linear model over categories, bucketized numbers and cross-product transformations."""

    def __init__(self, schema: Schema, settings: Settings, outputs: int):
        super().__init__(autocast=False)  # Raw numbers could overflow float16.
        # Crosses use coarse buckets (deciles), so that each combination has enough rows.
        self.buckets = nn.Buckets([column.knots for column in schema.numeric.values()])
        self.deciles = nn.Buckets([column.deciles for column in schema.numeric.values()])
        crosses = parse_crosses(settings.crosses, schema)
        names = [*schema.categorical, *schema.numeric]
        self.crosses = nn.Crosses(crosses, names, settings.cross_buckets)
        scales = [settings.column_rate_scale] * len(names)
        scales += [settings.cross_rate_scale] * len(crosses)
        self.linear = nn.SparseLinear(
            category_sizes(schema) + self.buckets.sizes + self.crosses.sizes,
            outputs,
            rate_scales=scales,  # Improvement: columns learn faster than crosses, which overfit.
        )

    def call(self, numbers: tf.Tensor, categories: tf.Tensor) -> tf.Tensor:
        crossed = self.crosses(tf.concat([categories, self.deciles(numbers)], axis=1))
        return self.linear(tf.concat([categories, self.buckets(numbers), crossed], axis=1))


class Deep(keras.layers.Layer):
    """A feed-forward network over the continuous features and the embeddings of categories."""

    def __init__(self, schema: Schema, settings: Settings, outputs: int):
        super().__init__(autocast=False)
        numeric, width = list(schema.numeric.values()), settings.embedding_dim
        continuous = nn.QuantileNormalization(numeric)
        if settings.numeric_embeddings:  # Improvement: a learned curve for each number.
            continuous = nn.NumericEmbeddings(numeric, width, settings.curves)
        self.continuous = continuous
        self.embeddings = nn.CategoryEmbeddings(category_sizes(schema), width)
        layers = []
        for units in parse_widths(settings.hidden_units):
            layers += [keras.layers.Dense(units, activation="relu"), nn.Dropout(settings.dropout)]
        self.network = nn.MemberSequential([*layers, keras.layers.Dense(outputs, dtype="float32")])

    def call(self, numbers: tf.Tensor, categories: tf.Tensor, training: bool = False) -> tf.Tensor:
        inputs = tf.concat([self.continuous(numbers), self.embeddings(categories)], axis=-1)
        return self.network(inputs, training=training)


class WideDeep(keras.layers.Layer):
    """Adds the logits of the components, so that they are trained jointly."""

    def __init__(self, schema: Schema, settings: Settings, outputs: int):
        super().__init__(autocast=False)
        self.components, self.text = [], None
        if "wide" in settings.model_type:
            self.components.append(Wide(schema, settings, outputs))
        if "deep" in settings.model_type:
            self.components.append(Deep(schema, settings, outputs))
        if schema.text:  # Improvement: a linear model over the words of text columns.
            self.text = nn.BagOfWords([*schema.text.values()], outputs, settings.text_rate_scale)

    def call(
        self,
        numbers: tf.Tensor,
        categories: tf.Tensor,
        words: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        logits = [part(numbers, categories, training=training) for part in self.components]
        if self.text is not None:
            logits.append(self.text(words))
        return tf.add_n(logits)


def build_model(schema: Schema, settings: Settings) -> tuple[nn.Ensemble, Head]:
    """Also returns the head, which holds the task's loss, predictions and metrics."""
    head = head_for(schema.label)
    calibrate = settings.calibration and head.is_classifier
    model = nn.Ensemble(
        WideDeep(schema, settings, head.logits_dimension),
        example_features(schema),
        members=settings.members,  # Improvement: average several models.
        calibration=nn.TemperatureScaling() if calibrate else None,  # Improvement: calibration.
    )
    return model, head


def predictor(model: nn.Ensemble, head: Head, hardware: devices.Hardware) -> Callable:
    """Returns a function that takes the model's inputs and gives predictions, all as arrays."""

    def on_batch(inputs: tuple) -> tf.Tensor:
        return head.predictions(model(*inputs))

    rows = max(2048 // head.logits_dimension, 256)  # With many classes, a row takes more memory.
    return lambda *inputs: hardware.predict(on_batch, inputs, rows=rows, compiled=True)


# The modes.


def train(settings: Settings, hardware: devices.Hardware, run: Run) -> None:
    tables = load_tables(settings)
    run.start(tables)
    data = TrainingData(tables)
    data = data.with_folds(settings.folds, settings)  # Improvement: folds. Calibration needs them.

    # Infer the type of each column, and choose the values of the flags that were not given.
    table = data.table
    schema = run.asset(SCHEMA, lambda: infer_schema(table, settings).dump(), parse=Schema.load)
    console.say(f"Columns (--help lists the flags that change these):\n{schema.describe()}")
    if run.source:
        schema.warn_about_unknown(table)
    settings.check_task(schema.label.task)
    settings = with_automatic_defaults(settings, schema, table)  # Improvement: automatic defaults.
    run.resolve(settings)

    with hardware.scope():
        model, head = build_model(schema, settings)
    predict = predictor(model, head, hardware)
    rows = data.encode(schema, model.members)
    rows_at, per_epoch = shuffled_rows(len(rows.train.labels), settings.batch_size, settings.seed)
    total_steps = settings.total_steps(per_epoch)
    with hardware.scope():
        rate = nn.Trapezoid(settings.learning_rate, total_steps, decay=0.9)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1)

    def loss_fn(batch: TableRows) -> tf.Tensor:
        # `held_out` says which members validate on each row. They do not learn from that row.
        logits = model.member_logits(batch.features, batch.held_out)
        return head.loss(batch.labels[:, None], logits)

    step = hardware.train_step(loss_fn, model, optimizer)
    for batch in run.batches(
        lambda i: rows.train.take(rows_at(i)),
        step,
        total_steps,
        evaluate_every=per_epoch * settings.epochs_between_evals,
        until=lambda scores: 0 < settings.stop_threshold <= scores["accuracy"],
    ):
        step(batch)
        if run.evaluation_due:
            features, labels, held_out = rows.validation
            outcome = labels, predict(features, held_out)
            pr_curve = outcome if schema.label.task == "binary" else None
            run.report(head.metrics(*outcome), pr_curve=pr_curve)

    # The model now has the weights that did best in validation.
    validation = scorecard.validate(schema, rows, predict, settings, run.folder.path)
    run.report({}, images=validation.charts)  # This only sends the charts to TensorBoard.
    test = scorecard.test(schema, tables.test, predict, settings, run.folder.path)
    run.finish(
        validation.scores,
        test.scores,
        f"{validation.text}\n\n{test.text}".strip(),
        then="--mode=predict --data=FILE",
        baseline=test.baseline,
        more=validation.details,
    )


def load(settings: Settings, run: Run) -> tuple[Schema, nn.Ensemble, Head]:
    schema = run.asset(SCHEMA, parse=Schema.load)
    model, head = build_model(schema, settings)
    run.restore(model)
    return schema, model, head


def evaluate(settings: Settings, hardware: devices.Hardware, run: Run) -> dict[str, object]:
    table = run.test_split(load_tables)
    with hardware.scope():
        schema, model, head = load(settings, run)
    predict = predictor(model, head, hardware)
    report = scorecard.test(schema, table, predict, settings, run.folder.path)
    if report.baseline:
        console.say(f"The trivial guess scores {to_json(report.baseline)}")
    print(to_json(report.scores))
    return report.scores


def predict_rows(settings: Settings, hardware: devices.Hardware, run: Run) -> np.ndarray | dict:
    with hardware.scope():
        schema, model, head = load(settings, run)
    predict = predictor(model, head, hardware)
    rule = decision_rule(schema.label, settings, run.folder.path)  # --threshold or --interval.
    drift = DriftCheck.load(run.folder.path, schema)
    console.say(f"{schema.label.name} is {schema.label.describe()}.")

    def new_columns(table: Table, features: AnyFeatures) -> dict[str, np.ndarray]:
        predictions = predict(features)
        reasons = explanations.reasons(schema, table, features, predict, settings.explain)
        return schema.label.columns(predictions) | rule.columns(predictions) | reasons

    return print_checked_predictions(settings, drift, new_columns)


def export_model(settings: Settings, hardware: devices.Hardware, run: Run) -> Path:
    """Writes a SavedModel that includes the preprocessing, so it takes raw columns."""
    with export.scope():
        schema, model, head = load(settings, run)
        raw = RawColumns(schema)
    rule = decision_rule(schema.label, settings, run.folder.path)

    def outputs(features: AnyFeatures) -> dict[str, tf.Tensor]:
        logits = model(features)
        return head.serving_outputs(logits) | rule.serving_outputs(head.predictions(logits))

    return export.save(settings, raw.signatures(outputs), [*model.variables, raw.vocabulary])


modes = {"train": train, "eval": evaluate, "predict": predict_rows, "export": export_model}
recipe = Recipe(Settings, modes, presets={"plain": PLAIN})
if __name__ == "__main__":
    recipe.main()
