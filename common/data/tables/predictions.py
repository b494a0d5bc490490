"""--mode=predict: a table in, and the same rows out as CSV, each with its probability."""

import csv
import re
import sys
from collections.abc import Callable

import numpy as np

from common.base import console
from common.base.errors import UserError
from common.data.tables.loading import TableSettings, one_file
from common.data.tables.reading import Table, read_chunks

_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]*([eE][+-]?\d+)?$)")


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return console.printable("'" + cell if _FORMULA.match(cell) else cell)


def print_predictions(settings: TableSettings, predict: Callable[[Table], np.ndarray]) -> None:
    """Reads and prints a chunk at a time, so the file may be larger than memory."""
    if not settings.data or settings.data == "builtin" or settings.data.startswith("tfds:"):
        raise UserError("--mode=predict needs the rows to predict for. Pass --data=FILE.")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    file = one_file(settings.data, settings.encoding)
    for number, table in enumerate(read_chunks(file, settings.mark, settings.plain)):
        probabilities = (f"{probability:.6g}" for probability in predict(table))
        if number == 0:
            names = [f"input_{name}" if name == "probability" else name for name in table.names]
            writer.writerow([*names, "probability"])
        columns = (map(as_text, column.to_pylist()) for column in table.cells.columns)
        writer.writerows(zip(*columns, probabilities, strict=True))
        sys.stdout.flush()
