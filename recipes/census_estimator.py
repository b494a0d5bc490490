"""Wide & deep as a real tf.estimator.DNNLinearCombinedClassifier, on UCI Adult.

    make train-census-estimator

Estimator left TensorFlow in 2.16, so that target builds an environment with 2.15. The columns,
the 40 epochs and the batch of 40 are those of tensorflow/models. For new work, copy census.py,
which is faster and more accurate.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import cli, devices
from common.base import console
from common.base.backend import keras, tf
from common.base.errors import UserError
from common.base.flags import flag
from common.data.rows import shuffled_rows
from common.data.tables import adult
from common.data.tables.loading import TableSettings, load_tables, read_file
from common.data.tables.predictions import print_predictions
from common.data.tables.reading import Table, require_columns
from common.data.tables.schema import Label
from common.hardware.estimator import EstimatorHardware
from common.nn.metrics.binary import binary_metrics
from common.training import export
from common.training.estimator_loop import EstimatorLoop, sound_step
from common.training.run import Run, to_json


@dataclass(frozen=True)
class Settings(TableSettings):
    """The Estimator."""

    model_type: str = flag(
        "wide_deep", "Which halves.", choices=("wide", "deep", "wide_deep"), short="mt", fixed=True
    )
    epochs_between_evals: int = flag(2, "How often to validate.", short="ebe", low=1)
    stop_threshold: float = flag(
        0.0, "Stop at this validation accuracy.", short="st", low=0, high=1
    )

    batch_size: int = 40
    learning_rate: float = 0.05
    train_epochs: float = 40


# The features. A number's scale is about its spread, so that the network sees values near 1.
LABEL = Label(adult.LABEL, "<=50k", ">50k")
SCALES = {"age": 40, "education_num": 10, "capital_gain": 7000, "capital_loss": 2000}
SCALES |= {"hours_per_week": 40}
CATEGORIES = ("education", "marital_status", "relationship", "workclass", "occupation")
AGE_BOUNDARIES = [18, 25, 30, 35, 40, 45, 50, 55, 60, 65]


def feature_columns() -> tuple[list[Any], list[Any]]:
    """The wide columns and the deep ones."""
    fc = tf.feature_column
    numbers = [fc.numeric_column(n, normalizer_fn=lambda x, s=s: x / s) for n, s in SCALES.items()]
    categories = [fc.categorical_column_with_hash_bucket(name, 1000) for name in CATEGORIES]
    ages = fc.bucketized_column(fc.numeric_column("age"), AGE_BOUNDARIES)
    crosses = [["education", "occupation"], [ages, "education", "occupation"]]
    wide = [*categories, ages, *(fc.crossed_column(keys, 1000) for keys in crosses)]
    return wide, [*numbers, *(fc.embedding_column(column, 8) for column in categories)]


def build_estimator(settings: Settings, hardware: EstimatorHardware, run: Run) -> Any:
    wide, deep = feature_columns()
    optimizers = keras.optimizers.legacy  # Estimator never learned to use the newer ones.
    model_dir = run.folder.path / "estimator"
    return tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=wide if "wide" in settings.model_type else None,
        linear_optimizer=lambda: optimizers.Ftrl(settings.learning_rate),
        dnn_feature_columns=deep if "deep" in settings.model_type else None,
        dnn_optimizer=lambda: optimizers.Adagrad(settings.learning_rate),
        dnn_hidden_units=[100, 75, 50, 25],
        config=hardware.run_config(model_dir, settings.seed, settings.checkpoint_secs),
    )


# The input.


def features_of(table: Table) -> dict[str, np.ndarray]:
    require_columns(table, [*SCALES, *CATEGORIES], "For tables unlike Adult, use recipes.census.")
    numbers = {name: np.nan_to_num(table.numbers(name)).astype(np.float32) for name in SCALES}
    return numbers | {name: np.array(table.cells[name].to_pylist(), object) for name in CATEGORIES}


def labels_of(table: Table) -> np.ndarray:
    labels = LABEL.encode(table)
    if len(missing := np.flatnonzero(np.isnan(labels))):
        raise UserError(f"{table.where(missing[0])} has no {LABEL.name}. Remove that row.")
    return labels


def training_input(table: Table, settings: Settings, replicas: int) -> tuple[Callable, int]:
    """Returns the input from any step on, and the number of steps in an epoch."""
    if settings.batch_size % replicas:
        raise UserError(f"Make --batch_size a multiple of the {replicas} devices that share it.")
    data = features_of(table), labels_of(table)
    rows_at, per_epoch = shuffled_rows(len(table), settings.batch_size, settings.seed)
    shape = [None, settings.batch_size // replicas]  # Each replica draws a batch of its own.
    specs = tf.nest.map_structure(lambda a: tf.TensorSpec(shape, tf.as_dtype(a.dtype)), data)

    def blocks(first: int) -> Iterator[Any]:
        for start in itertools.count(first, 100):  # Many batches for each call into Python.
            rows = np.stack([rows_at(step) for step in range(start, start + 100)])
            rows = rows.reshape(100 * replicas, -1)
            yield {name: column[rows] for name, column in data[0].items()}, data[1][rows]

    def input_from(step: int) -> tf.data.Dataset:
        dataset = tf.data.Dataset.from_generator(lambda: blocks(step), output_signature=specs)
        return dataset.prefetch(1).unbatch()

    return input_from, per_epoch


def probabilities(estimator: Any, table: Table) -> np.ndarray:
    features = features_of(table)
    batches = estimator.predict(
        lambda: tf.data.Dataset.from_tensor_slices(features).batch(4096),
        predict_keys=["logistic"],
        yield_single_examples=False,
    )
    return np.concatenate([batch["logistic"][:, 0] for batch in batches])


def score(estimator: Any, table: Table) -> dict[str, float]:
    return binary_metrics(labels_of(table), probabilities(estimator, table))


# The modes.


def train(settings: Settings, hardware: EstimatorHardware, run: Run) -> None:
    tables = load_tables(settings)
    input_from, per_epoch = training_input(tables.train, settings, len(hardware.devices))
    validation = features_of(tables.validation), labels_of(tables.validation)
    run.start(tables)
    run.begin()
    estimator = build_estimator(settings, hardware, run)
    total_steps, every = settings.total_steps(per_epoch), per_epoch * settings.epochs_between_evals

    loop = EstimatorLoop(estimator, settings, [hardware.saver_on_cpu()])
    for step in loop.stretches(input_from, total_steps, every):
        scores = estimator.evaluate(lambda: tf.data.Dataset.from_tensors(validation))
        console.say(f"step {step}  validation  accuracy {scores['accuracy']:.4f}")
        if 0 < settings.stop_threshold <= scores["accuracy"]:
            break

    results = {"step": loop.step, "best_step": loop.step, "train": {"loss": loop.train_loss}}
    results |= {"finished": not loop.out_of_time}
    results |= {"validation": score(estimator, tables.validation)}
    results |= {"test": score(estimator, tables.test)}
    run.conclude(results, "", then="--mode=predict --data=FILE")


def load(settings: Settings, hardware: EstimatorHardware, run: Run) -> Any:
    sound_step(run.folder.path / "estimator")
    return build_estimator(settings, hardware, run)


def evaluate(settings: Settings, hardware: EstimatorHardware, run: Run) -> None:
    source = settings.eval_data
    table = read_file(source, settings) if source else run.test_split(load_tables)
    print(to_json(score(load(settings, hardware, run), table)))


def predict(settings: Settings, hardware: EstimatorHardware, run: Run) -> None:
    estimator = load(settings, hardware, run)
    print_predictions(settings, lambda table: probabilities(estimator, table))


def export_model(settings: Settings, hardware: EstimatorHardware, run: Run) -> None:
    """Writes a SavedModel that takes serialized tf.Example, in a folder named by the time."""
    fields = {name: tf.io.FixedLenFeature([1], tf.float32) for name in SCALES}
    fields |= {name: tf.io.VarLenFeature(tf.string) for name in CATEGORIES}
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(fields)
    path = load(settings, hardware, run).export_saved_model(str(export.folder(settings)), receiver)
    console.say(f"Exported a SavedModel to {path.decode()}.")


if __name__ == "__main__":
    modes = {"train": train, "eval": evaluate, "predict": predict, "export": export_model}
    cli.main(Settings, modes, connect=devices.connect_estimator)
