"""The training and validation rows of an ensemble, with k-fold cross-validation.

Each member holds out one fold, and each row is validated by the members that held it out. Every
row is therefore used for both purposes. With no folds, all members hold out the validation split.
"""

from typing import NamedTuple

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.data.splits import Splits, fingerprint, used_earlier
from common.data.tables import splitting
from common.data.tables.loading import ROWS
from common.data.tables.reading import Table, joined
from common.data.tables.schema import Features, Schema

VALIDATION_ROWS = 5000  # Validation uses this many rows, or a tenth of the table if that is more.


class TableRows(NamedTuple):
    features: Features
    labels: np.ndarray
    held_out: np.ndarray  # [rows, members]: 1 where the member never learns from the row.

    def take(self, rows: np.ndarray) -> "TableRows":
        return TableRows(self.features.take(rows), self.labels[rows], self.held_out[rows])

    def identity(self) -> dict[str, str]:
        """For results.json. A sweep ranks only runs that were validated on the same rows."""
        return {"validation_examples": fingerprint([self.labels])}


def labelled(table: Table, schema: Schema) -> tuple[Table, Features, np.ndarray]:
    """Returns the rows that have a label, their features, and the labels."""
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


def to_learn_from(tables: Splits[Table], folds: int) -> Table:
    """With folds, no separate validation split is needed, so it is trained on too."""
    return joined([tables.train, tables.validation]) if folds else tables.train


def in_folds(
    tables: Splits[Table], schema: Schema, folds: int, members: int, by_group: str = ""
) -> tuple[TableRows, TableRows]:
    """Returns the training rows and the validation rows."""
    table, features, labels = labelled(to_learn_from(tables, folds), schema)
    if not folds:
        train = TableRows(features, labels, np.zeros((len(labels), members), np.float32))
        _, features, labels = labelled(tables.validation, schema)
        return train, TableRows(features, labels, np.ones((len(labels), members), np.float32))
    fold = splitting.folds_of(table, labels, folds, by_group)
    held_out = fold[:, None] == np.arange(members) % folds
    # With --init_from, the members may have trained on any row that the earlier run used.
    is_new = ROWS.are_new(table, "test", used_earlier.get())
    if (held_out & is_new[:, None]).any():
        held_out &= is_new[:, None]
    else:
        console.say("No row is new to the --init_from run, so validation scores may be too good.")
    train = TableRows(features, labels, held_out.astype(np.float32))
    validated = np.random.default_rng(0).permutation(np.flatnonzero(held_out.any(axis=1)))
    return train, train.take(validated[: max(VALIDATION_ROWS, len(labels) // 10)])
