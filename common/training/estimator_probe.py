"""Checks that an Estimator's saved weights are used with the model that trained them.

A checkpoint records only names and shapes, so it also fits a model with another activation or
another scaling of its inputs. A new run therefore stores a probe: some sample rows, and the logits
that its model computes for them with fixed pseudo-random weights. Every later command must
reproduce those logits.
"""

import dataclasses
import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from common.base import command
from common.base.backend import tf
from common.base.errors import UserError
from common.data.splits import fingerprint
from common.data.tables.reading import Table, from_columns
from common.training.folder import unused_name
from common.training.run import Run

ASSET, ROWS = "probe.json", 256

Reader = Callable[[Table], tuple[Mapping[str, np.ndarray], np.ndarray]]  # Features and labels.


@dataclasses.dataclass
class _Probe:
    cells: dict[str, list[str]]
    reading: dict[str, str]  # The fields of the `Table` that say how its numbers are written.
    training_data: str  # A fingerprint of the training rows, as they were read.
    outputs: list[float] = dataclasses.field(default_factory=list)

    def table(self) -> Table:
        table = from_columns(self.cells, ASSET)
        return dataclasses.replace(table, **self.reading)  # type: ignore[arg-type]


def require_same_model(
    run: Run, estimator: "tf.estimator.Estimator", read: Reader, train: Table | None = None
) -> None:
    """Stores the probe of a new run, or refuses if the model or `read` has changed since then.

    In training, pass the training rows as `train`.
    """
    if train is not None and run.manifest.is_new:
        probe = _sample(train, read)
        probe.outputs = _outputs(estimator, read, probe.table()).tolist()
        stored = json.dumps(dataclasses.asdict(probe)).encode()
        run.asset(ASSET, lambda: stored, extend=lambda _: stored)
        return
    if ASSET not in run.folder.read_record().assets:
        return
    probe = _Probe(**json.loads(run.asset(ASSET)))
    try:
        outputs = _outputs(estimator, read, probe.table())
    except UserError:  # The model now reads a column that it did not read in training.
        outputs = np.empty(0)
    same = len(outputs) == len(probe.outputs) and np.allclose(outputs, probe.outputs, 1e-4, 1e-3)
    if not same or (train is not None and _as_read(train, read) != probe.training_data):
        raise _changed(run.folder.path, is_training=train is not None)


def _changed(folder: Path, is_training: bool) -> UserError:
    new = unused_name(folder)
    if is_training:
        new_run = command.to_resume(model_dir=new)
    else:
        new_run = command.with_flags(f"--model_dir={new}")
    return UserError(
        f"The model, or the way it reads the data, has changed since {folder} was trained. "
        "The saved weights do not belong to it, so nothing was run or changed.\n"
        "To use that run, undo the change to the code or the flags.\n"
        f"To train the new model, choose another --model_dir, as in: {new_run}\n"
        "To replace that run instead, add --clean."
    )


def _as_read(table: Table, read: Reader) -> str:
    features, labels = read(table)
    columns = [*(features[name] for name in sorted(features)), labels]
    return fingerprint("\0".join(each) if each.dtype == object else each for each in columns)


def _sample(train: Table, read: Reader) -> _Probe:
    """Samples only the columns that the model reads, each by itself, so no real row is stored."""
    random, first_row, cells = np.random.default_rng(0), train.take(np.arange(1)), {}
    for name in train.names:
        try:
            read(dataclasses.replace(first_row, cells=first_row.cells.drop_columns(name)))
        except (UserError, KeyError):
            cells[name] = train.cells[name].take(random.integers(len(train), size=ROWS)).to_pylist()
    reading = {name: getattr(train, name) for name in ("delimiter", "decimal_separator", "dash")}
    return _Probe(cells, reading, _as_read(train, read))


def _outputs(estimator: "tf.estimator.Estimator", read: Reader, table: Table) -> np.ndarray:
    """The labels of `table`, and its logits with weights that depend only on their names."""
    features, labels = read(table)
    with tf.Graph().as_default(), tf.device("/device:CPU:0"):
        tf.compat.v1.train.create_global_step()
        inputs = {name: tf.constant(values) for name, values in features.items()}
        spec = estimator.model_fn(inputs, None, tf.estimator.ModeKeys.PREDICT, estimator.config)
        with tf.compat.v1.Session(config=estimator.config.session_config) as session:
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(tf.compat.v1.tables_initializer())
            session.run([v.assign(_noise(v)) for v in tf.compat.v1.trainable_variables()])
            return np.append(labels, session.run(spec.predictions["logits"]))


def _noise(variable: tf.Variable) -> np.ndarray:
    # Unlike `default_rng`, `RandomState` promises the same numbers in every version of NumPy.
    random = np.random.RandomState(zlib.crc32(variable.name.encode()))
    return random.normal(0, 0.2, variable.shape.as_list()).astype(np.float32)
