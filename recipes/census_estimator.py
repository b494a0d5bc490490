"""Wide & deep as a real tf.estimator.DNNLinearCombinedClassifier, on UCI Adult.

    make train-census-estimator

TensorFlow 2.16 removed Estimators, so that command builds an environment with TensorFlow 2.15. The
columns, the 40 epochs and the batch size of 40 are those of the example in tensorflow/models. For
new work, copy census.py, which is faster and more accurate.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import Recipe, Run, UserError, console, devices, estimator_loop, export, flag, keras
from common import tf, to_json
from common.data import Label, Table, TableSettings, load_tables, numbers_as_trained
from common.data import print_predictions, require_columns, shuffled_rows
from common.nn import binary_metrics


@dataclass(frozen=True)
class Settings(TableSettings):
    """The Estimator."""

    unlisted = (
        *TableSettings.unlisted,
        *("preset", "checkpoint", "profile", "xla", "accumulate", "precision", "mixed_precision"),
        *("remote", "peer_wait", "trust_network"),
    )

    model_type: str = flag(
        "wide_deep",
        "Train the wide model, the deep model, or both.",
        choices=("wide", "deep", "wide_deep"),
        short="mt",
        fixed=True,
    )
    epochs_between_evals: int = flag(2, "Epochs between validations.", short="ebe", low=1)
    stop_threshold: float = flag(
        0.0, "Stop at this validation accuracy. 0 disables this.",
        short="st", low=0, high=1, inherited=False,
    )  # fmt: skip

    batch_size: int = 40
    learning_rate: float = 0.05
    train_epochs: float = 40


# The features. Each number is divided by its scale, so that the network sees values near 1.
LABEL = Label("income_bracket", "<=50k", ">50k")
SCALES = {"age": 40, "education_num": 10, "capital_gain": 7000, "capital_loss": 2000}
SCALES |= {"hours_per_week": 40}
CATEGORIES = ("education", "marital_status", "relationship", "workclass", "occupation")
AGE_BOUNDARIES = [18, 25, 30, 35, 40, 45, 50, 55, 60, 65]


def feature_columns() -> tuple[list[object], list[object]]:
    """Returns the wide columns and the deep columns."""
    fc = tf.feature_column
    numbers = [
        fc.numeric_column(name, normalizer_fn=lambda x, scale=scale: x / scale)
        for name, scale in SCALES.items()
    ]
    categories = [fc.categorical_column_with_hash_bucket(name, 1000) for name in CATEGORIES]
    ages = fc.bucketized_column(fc.numeric_column("age"), AGE_BOUNDARIES)
    crosses = [["education", "occupation"], [ages, "education", "occupation"]]
    wide = [*categories, ages, *(fc.crossed_column(keys, 1000) for keys in crosses)]
    return wide, [*numbers, *(fc.embedding_column(column, 8) for column in categories)]


def build_estimator(
    settings: Settings, hardware: devices.EstimatorHardware, run: Run
) -> "tf.estimator.Estimator":
    wide, deep = feature_columns()
    optimizers = keras.optimizers.legacy  # Estimators do not support the newer optimizers.
    model_dir = run.folder.path / "estimator"

    def rate() -> float:  # A checkpoint would store a plain number, and a resume would keep it.
        return settings.learning_rate

    return tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=wide if "wide" in settings.model_type else None,
        linear_optimizer=lambda: optimizers.Ftrl(rate),
        dnn_feature_columns=deep if "deep" in settings.model_type else None,
        dnn_optimizer=lambda: optimizers.Adagrad(rate),
        dnn_hidden_units=[100, 75, 50, 25],
        config=hardware.run_config(model_dir, settings.seed, settings.checkpoint_secs),
        warm_start_from=estimator_loop.warm_start(run.source) if run.source else None,
    )


# The input.

BLOCK = 100  # Batches per call of the Python generator, which is slow to call.


def features_of(table: Table) -> dict[str, np.ndarray]:
    require_columns(
        table, [*SCALES, *CATEGORIES], "For tables other than Adult, use recipes.census."
    )
    features = {name: np.array(table.cells[name].to_pylist(), object) for name in CATEGORIES}
    for name, scale in SCALES.items():
        # The scale of a column shows whether the comma in 7,688 is a decimal separator.
        values = numbers_as_trained(table, name, "", span=(scale / 10, 2 * scale))
        features[name] = np.nan_to_num(values).astype(np.float32)
    return features


def examples_of(table: Table) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns the features and the labels."""
    labels = LABEL.encode(table)
    if len(missing := np.flatnonzero(np.isnan(labels))):
        raise UserError(f"{table.where(missing[0])} has no {LABEL.name}. Remove that row.")
    return features_of(table), labels


def training_input(table: Table, settings: Settings, replicas: int) -> tuple[Callable, int]:
    """Returns a function that gives the batches from any step on, and the steps per epoch."""
    if settings.batch_size % replicas:
        raise UserError(f"Make --batch_size a multiple of the {replicas} devices that share it.")
    data = features, labels = examples_of(table)
    rows_at, per_epoch = shuffled_rows(len(table), settings.batch_size, settings.seed)
    shape = [None, settings.batch_size // replicas]  # Each replica draws a batch of its own.
    specs = tf.nest.map_structure(lambda a: tf.TensorSpec(shape, tf.as_dtype(a.dtype)), data)

    def blocks(first: int) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        for start in itertools.count(first, BLOCK):
            rows = np.stack([rows_at(step) for step in range(start, start + BLOCK)])
            rows = rows.reshape(BLOCK * replicas, -1)
            yield {name: column[rows] for name, column in features.items()}, labels[rows]

    def input_from(step: int) -> tf.data.Dataset:
        dataset = tf.data.Dataset.from_generator(lambda: blocks(step), output_signature=specs)
        return dataset.prefetch(1).unbatch()

    return input_from, per_epoch


def probabilities(estimator: "tf.estimator.Estimator", features: dict) -> np.ndarray:
    return estimator_loop.predict(estimator, features, "logistic")[:, 0]


def score(estimator: "tf.estimator.Estimator", table: Table) -> dict[str, float | None]:
    features, labels = examples_of(table)
    return binary_metrics(labels, probabilities(estimator, features))


# The modes.


def train(settings: Settings, hardware: devices.EstimatorHardware, run: Run) -> None:
    tables = load_tables(settings)
    input_from, per_epoch = training_input(tables.train, settings, len(hardware.devices))
    validation = examples_of(tables.validation)
    total_steps, every = settings.total_steps(per_epoch), per_epoch * settings.epochs_between_evals
    run.start(tables)
    console.say(f"The positive label is {LABEL.positive!r}.")
    if run.source:
        console.say("Categories are hashed, so the model can also learn new ones.")
    estimator = build_estimator(settings, hardware, run)
    estimator_loop.require_same_model(run, estimator, examples_of, tables.train)
    loop = estimator_loop.begin(run, estimator, [hardware.saver_on_cpu()])

    def is_good_enough() -> bool:
        scores = estimator.evaluate(lambda: tf.data.Dataset.from_tensors(validation))
        console.say(f"step {loop.step}  validation  accuracy {scores['accuracy']:.4f}")
        return bool(0 < settings.stop_threshold <= scores["accuracy"])

    # A run that stopped at a validation because it met --stop_threshold does not resume.
    is_at_validation = loop.step > 0 and loop.step % every == 0
    if not (settings.stop_threshold and is_at_validation and is_good_enough()):
        for _ in loop.stretches(input_from, total_steps, every):
            if is_good_enough():
                break

    scores = {split: score(estimator, getattr(tables, split)) for split in ("validation", "test")}
    loop.finish(run, scores, hardware.names, then="--mode=predict --data=FILE")


def load(
    settings: Settings, hardware: devices.EstimatorHardware, run: Run
) -> "tf.estimator.Estimator":
    estimator = build_estimator(settings, hardware, run)
    estimator_loop.require_same_model(run, estimator, examples_of)
    estimator_loop.sound_step(run.folder.path / "estimator")  # Skips a damaged checkpoint.
    return estimator


def evaluate(
    settings: Settings, hardware: devices.EstimatorHardware, run: Run
) -> dict[str, float | None]:
    scores = score(load(settings, hardware, run), run.test_split(load_tables))
    print(to_json(scores))
    return scores


def predict(
    settings: Settings, hardware: devices.EstimatorHardware, run: Run
) -> np.ndarray | dict[str, np.ndarray]:
    estimator = load(settings, hardware, run)
    return print_predictions(settings, lambda table: probabilities(estimator, features_of(table)))


def serving_input() -> "tf.estimator.export.ServingInputReceiver":
    """Parses serialized tf.Example protos, and treats missing values as `features_of` does."""
    examples = tf.compat.v1.placeholder(tf.string, [None], "input_example_tensor")
    fields = {name: tf.io.FixedLenFeature([], tf.float32, 0.0) for name in SCALES}
    fields |= {name: tf.io.FixedLenFeature([], tf.string, "") for name in CATEGORIES}
    parsed = tf.io.parse_example(examples, fields)
    features = {name: tf.strings.strip(parsed[name]) for name in CATEGORIES}
    features |= {name: tf.where(tf.math.is_nan(parsed[name]), 0.0, parsed[name]) for name in SCALES}
    return tf.estimator.export.ServingInputReceiver(features, {"examples": examples})


def export_model(settings: Settings, hardware: devices.EstimatorHardware, run: Run) -> Path:
    """Writes a SavedModel to a new subfolder, which is named by the time. Nothing is replaced."""
    estimator = load(settings, hardware, run)
    path = estimator.export_saved_model(str(export.folder(settings)), serving_input)
    console.say(f"Exported a SavedModel to {path.decode()}.")
    return Path(path.decode())


recipe = Recipe(
    Settings,
    {"train": train, "eval": evaluate, "predict": predict, "export": export_model},
    connect=devices.connect_estimator,
)
if __name__ == "__main__":
    recipe.main()
