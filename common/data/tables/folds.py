"""The training and validation rows of an ensemble, with k-fold cross-validation.

Each member holds out one fold, and each row is validated by the members that held it out. Every
row is therefore used for both purposes. With no folds, all members hold out the validation split.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.data.splits import Splits, fingerprint, used_earlier
from common.data.tables import splitting
from common.data.tables.loading import ROWS
from common.data.tables.reading import Table, joined
from common.data.tables.schema import AnyFeatures, Schema
from common.data.tables.settings import TableSettings

VALIDATION_ROWS = 5000  # Validation uses this many rows, or a tenth of the table if that is more.


class TableRows(NamedTuple):
    features: AnyFeatures
    labels: np.ndarray
    held_out: np.ndarray  # [rows, members]: 1 where the member never learns from the row.

    def take(self, rows: np.ndarray) -> "TableRows":
        return TableRows(self.features.take(rows), self.labels[rows], self.held_out[rows])

    def identity(self) -> dict[str, str]:
        """For results.json. A sweep ranks only runs that were validated on the same rows."""
        return {"validation_examples": fingerprint([self.labels])}


def labelled(table: Table, schema: Schema) -> tuple[Table, AnyFeatures, np.ndarray]:
    """Returns the rows that have a label, their features, and the labels."""
    table = table.named_as([*schema.columns, schema.label.name])
    labels = schema.label.encode(table)
    rows = np.flatnonzero(~np.isnan(labels))
    if not len(rows):
        raise UserError(
            f"No row of {table.path} has a value for {schema.label.name}. "
            "For rows with no label, use --mode=predict."
        )
    if len(rows) < len(table):
        console.warn(f"leaving out {console.count(len(table) - len(rows), 'row')} with no label.")
        table = table.take(rows)
    return table, schema.encode(table), labels[rows]


class TrainingRows(NamedTuple):
    table: Table  # The cells of `train`.
    train: TableRows
    validation: TableRows  # A sample of `held_out`, which is scored during training.
    held_out: TableRows  # Every row that some member does not train on.
    validated: np.ndarray  # Where the rows of `validation` are in `held_out`.
    is_held_out: np.ndarray  # A mask of `train` with folds, and else of the validation split.


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """Divides a table's splits into the rows to train on and the rows to validate on."""

    tables: Splits[Table]
    folds: int = 0
    by_group: str = ""

    def with_folds(self, folds: int, settings: TableSettings) -> "TrainingData":
        """A split by time gets none, because folds would train on the validation rows' future."""
        if folds == 1:
            raise UserError("--folds=1 would hold out every row. Pass 0, or 2 or more.")
        folds = 0 if settings.split_by_time else folds
        return TrainingData(self.tables, folds, settings.split_by_group)

    @property
    def table(self) -> Table:
        """With folds, no separate validation split is needed, so it is trained on too."""
        tables = self.tables
        return joined([tables.train, tables.validation]) if self.folds else tables.train

    def encode(self, schema: Schema, members: int) -> TrainingRows:
        table, features, labels = labelled(self.table, schema)
        if not self.folds:
            train = TableRows(features, labels, np.zeros((len(labels), members), np.float32))
            _, features, labels = labelled(self.tables.validation, schema)
            rows = TableRows(features, labels, np.ones((len(labels), members), np.float32))
            every = np.ones(len(labels), bool)
            return TrainingRows(table, train, rows, rows, np.flatnonzero(every), every)
        fold = splitting.folds_of(table, labels, self.folds, self.by_group)
        held_out = fold[:, None] == np.arange(members) % self.folds
        # With --init_from, the members may have trained on any row that the earlier run used.
        is_new = ROWS.are_new(table, "test", used_earlier.get())
        if (held_out & is_new[:, None]).any():
            held_out &= is_new[:, None]
        else:
            console.say(
                "No row is new to the --init_from run, so validation scores may be too good."
            )
        train, mask = TableRows(features, labels, held_out.astype(np.float32)), held_out.any(axis=1)
        rows = train.take(np.flatnonzero(mask))
        sample = np.random.default_rng(0).permutation(mask.sum())
        sample = sample[: max(VALIDATION_ROWS, len(labels) // 10)]
        return TrainingRows(table, train, rows.take(sample), rows, sample, mask)


def to_learn_from(tables: Splits[Table], folds: int) -> Table:
    """The table that a model with this many folds is trained on."""
    return TrainingData(tables, folds).table


def in_folds(
    tables: Splits[Table], schema: Schema, folds: int, members: int, by_group: str = ""
) -> tuple[TableRows, TableRows]:
    """Returns the training rows and the validation rows."""
    rows = TrainingData(tables, folds, by_group).encode(schema, members)
    return rows.train, rows.validation
