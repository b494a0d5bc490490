"""--mode=predict: a table in, and the same rows out as CSV, each with its probability."""

import csv
import re
import sys
from collections.abc import Callable

import numpy as np

from common.base import command, console
from common.base.errors import UserError
from common.data.tables.loading import TableSettings, one_file
from common.data.tables.reading import Table, read_chunks

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]*([eE][+-]?\d+)?$)")


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return console.printable("'" + cell if _FORMULA.match(cell) else cell)


def print_predictions(
    settings: TableSettings, predict: Callable[[Table], np.ndarray]
) -> np.ndarray:
    """Reads and prints a chunk at a time, and returns the probabilities alone.

    So the file may be larger than memory. Under `recipe.run` nothing is printed, since a notebook
    would drown in the rows.
    """
    if not settings.data or settings.data == "builtin" or settings.data.startswith("tfds:"):
        raise UserError("--mode=predict needs the rows to predict for. Pass --data=FILE.")
    file = one_file(settings.data, settings.encoding)
    chunks = []
    for table in read_chunks(file, settings.mark, settings.plain):
        chunks.append(predict(table))
        if not command.is_call():
            _print(table, chunks[-1], with_header=len(chunks) == 1)
    return np.concatenate(chunks)


def _print(table: Table, probabilities: np.ndarray, with_header: bool) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    if with_header:
        names = [f"input_{name}" if name == "probability" else name for name in table.names]
        writer.writerow([*names, "probability"])
    columns = (map(as_text, column.to_pylist()) for column in table.cells.columns)
    rounded = (f"{probability:.6g}" for probability in probabilities)
    writer.writerows(zip(*columns, rounded, strict=True))
    sys.stdout.flush()
