"""--mode=predict: reads a table, and prints the same rows as CSV with their predictions."""

import collections
import csv
import re
import sys
from collections.abc import Callable, Iterator

import numpy as np

from common.base import command, console
from common.base.errors import UserError
from common.data.tables.loading import read_file_in_chunks
from common.data.tables.reading import Table
from common.data.tables.settings import TableSettings

Columns = dict[str, np.ndarray]

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]*([eE][+-]?\d+)?$)")


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return console.printable("'" + cell if _FORMULA.match(cell) else cell)


def print_predictions(
    settings: TableSettings, predict: Callable[[Table], np.ndarray | Columns]
) -> np.ndarray | Columns:
    """Prints each row with what `predict` gives: its probability, or columns by name.

    A blank row is predicted with every input missing, so the output lines up with the input.
    The file is read in chunks, so it may be larger than memory. Under `recipe.run` this prints
    nothing, and returns the new columns, or the array if there is only one.
    """
    if not settings.data or settings.data == "builtin" or settings.data.startswith("tfds:"):
        raise UserError("--mode=predict needs the rows to predict for. Pass --data=FILE.")
    kept: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for number, table in enumerate(read_file_in_chunks(settings.data, settings, keep_blank=True)):
        added = predict(table)
        added = added if isinstance(added, dict) else {"probability": added}
        if command.is_call():
            for name, values in added.items():
                kept[name].append(values)
        else:
            _print(table, added, with_header=number == 0)
    columns = {name: np.concatenate(chunks) for name, chunks in kept.items()}
    return next(iter(columns.values())) if len(columns) == 1 else columns


def _print(table: Table, added: Columns, with_header: bool) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    if with_header:
        names = [f"input_{name}" if name in added else name for name in table.names]
        writer.writerow(map(as_text, [*names, *added]))
    given = (map(as_text, column.to_pylist()) for column in table.cells.columns)
    writer.writerows(zip(*given, *map(_cells, added.values()), strict=True))
    sys.stdout.flush()


def _cells(values: np.ndarray) -> Iterator[str]:
    if values.dtype == object:
        return map(as_text, values)
    return (f"{value:.6g}" if abs(value) < 1e4 else f"{value:.2f}" for value in values)
