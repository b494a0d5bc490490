"""The rows that an ensemble learns from and is validated on.

Each member holds out one fold, and each row is validated by the members that held it out. So
every row serves both ends. With no folds, all members hold out the validation split.
"""

from typing import NamedTuple

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.data.splits import Splits
from common.data.tables import splitting
from common.data.tables.reading import Table, joined
from common.data.tables.schema import Features, Schema

ENOUGH_TO_VALIDATE = 5000  # Rows. A table of ten times that is validated on a tenth.


class TableRows(NamedTuple):
    features: Features
    labels: np.ndarray
    held_out: np.ndarray  # [rows, members]: 1 where the member never learns from the row.

    def take(self, rows: np.ndarray) -> "TableRows":
        return TableRows(self.features.take(rows), self.labels[rows], self.held_out[rows])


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


def to_learn_from(tables: Splits[Table], folds: int) -> Table:
    return joined([tables.train, tables.validation]) if folds else tables.train


def in_folds(
    tables: Splits[Table], schema: Schema, folds: int, members: int, by_group: str = ""
) -> tuple[TableRows, TableRows]:
    """The rows for training, and those for validation."""
    table, features, labels = labelled(to_learn_from(tables, folds), schema)
    if not folds:
        _, others, their_labels = labelled(tables.validation, schema)
        train = TableRows(features, labels, np.zeros((len(labels), members), np.float32))
        return train, TableRows(
            others, their_labels, np.ones((len(their_labels), members), np.float32)
        )
    fold = splitting.folds_of(table, labels, folds, by_group)
    train = TableRows(
        features, labels, (fold[:, None] == np.arange(members) % folds).astype(np.float32)
    )
    held = np.random.default_rng(0).permutation(np.flatnonzero(fold < members))
    return train, train.take(held[: max(ENOUGH_TO_VALIDATE, len(labels) // 10)])
