"""--mode=predict: reads a table, and prints the same rows as CSV with their predictions."""

import collections
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import command, console, disk
from common.base.errors import UserError
from common.data.files.progress import LINE_SECONDS
from common.data.tables.drift import DriftCheck
from common.data.tables.loading import read_file_in_chunks
from common.data.tables.reading import CHUNK_ROWS, Table
from common.data.tables.schema import AnyFeatures
from common.data.tables.settings import PredictionSettings, TableSettings

Columns = dict[str, np.ndarray]

_FULL = "The rows wait there while they are checked. Free some space, or set TMPDIR."
_NUMBER = r"^[+-][\d.,]*([eE][+-]?\d+)?%?$"
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def print_predictions(
    settings: TableSettings, predict: Callable[[Table], np.ndarray | Columns]
) -> np.ndarray | Columns:
    """Prints each row with what `predict` gives: its probability, or columns by name.

    A blank row is predicted with every input missing, so the output lines up with the input.
    The file is read in chunks, so it may be larger than memory. Under `recipe.run` this prints
    nothing, and returns the new columns, or the array if there is only one.
    """
    columns = _output((table, predict(table)) for table in _chunks(settings))
    return next(iter(columns.values())) if len(columns) == 1 else columns


def print_checked_predictions(
    settings: PredictionSettings,
    drift: DriftCheck,
    predict: Callable[[Table, AnyFeatures], Columns],
) -> np.ndarray | Columns:
    """Like `print_predictions`, but first checks the whole file for errors and for drift.

    Under `recipe.run`, the flags alone decide whether the result is an array or a dict.
    """
    schema = drift.schema
    marked: list[tuple[int, str]] = []  # For each chunk: a count of rows, and the first of them.
    # A run of the first version keeps the columns that it has always printed.
    shows_marks = settings.allow_drift or settings.reader_version > 1
    # The rows wait in a file that has no name, so the table may be larger than memory.
    with tempfile.TemporaryFile(buffering=0) as waiting:
        progress, chunks = _Progress("Checked"), 0
        for table in _chunks(settings):
            named = table.named_as(schema.columns)
            features = schema.encode(named)
            drift.count(named, features)
            with disk.reporting_full(tempfile.gettempdir(), _FULL):
                content = memoryview(pickle.dumps((named, features), pickle.HIGHEST_PROTOCOL))
                while content:  # A buffered file would fail again when it is closed.
                    content = content[waiting.write(content) :]
            progress.add(len(table))
            chunks += 1
        if problem := drift.describe(table.path):
            if not settings.allow_drift:
                raise UserError(
                    f"{problem}\nThe predictions would not be reliable. Correct the file, train "
                    "on data like it, or pass --allow_drift to predict anyway."
                )
            console.warn(problem)

        def predicted() -> Iterator[tuple[Table, Columns]]:
            waiting.seek(0)
            for table, features in (pickle.load(waiting) for _ in range(chunks)):
                added = predict(table, features)
                if drift.has_marks or settings.allow_drift:
                    marks = drift.marks(table, features)
                    added |= {"drift": marks} if shows_marks else {}
                    rows = np.flatnonzero(marks != "")
                    marked.extend((len(rows), f"{table.where(i)}: {marks[i]}") for i in rows[:1])
                yield table, added

        columns = _output(predicted(), progress.rows)
    asks_for_more = settings.explain or settings.interval or settings.allow_drift
    is_array = columns and not (asks_for_more or settings.threshold != "auto")
    is_array = is_array and schema.label.task != "multiclass"
    if marked:
        is_shown = shows_marks and not (is_array and command.is_call())
        console.warn(
            f"found {console.count(sum(n for n, _ in marked), 'row')} unlike the training data. "
            f"The first is {marked[0][1]}.\n"
            + ("The column drift marks them." if is_shown else "--allow_drift would mark them.")
        )
    return next(iter(columns.values())) if is_array else columns


class _Progress:
    """Prints a line once a table proves to be long, and then every few seconds."""

    def __init__(self, verb: str, total: int = 0):
        self._verb, self._total, self.rows, self._last_line = verb, total, 0, -np.inf

    def add(self, rows: int) -> None:
        self.rows += rows
        if self.rows > CHUNK_ROWS and time.monotonic() - self._last_line >= LINE_SECONDS:
            of_all = f" of {self._total:,}" if self._total else ""
            console.say(f"{self._verb} {self.rows:,}{of_all} rows.")
            self._last_line = time.monotonic()


def _chunks(settings: TableSettings) -> Iterator[Table]:
    if not settings.data or settings.data == "builtin" or settings.data.startswith("tfds:"):
        raise UserError("--mode=predict needs the rows to predict for. Pass --data=FILE.")
    return read_file_in_chunks(settings.data, settings, keep_blank=True)


def _output(chunks: Iterable[tuple[Table, np.ndarray | Columns]], total: int = 0) -> Columns:
    """Prints the chunks. Under `recipe.run`, it returns their new columns instead."""
    kept: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    progress = _Progress("Predicted", total)
    for table, added in chunks:
        added = added if isinstance(added, dict) else {"probability": added}
        if command.is_call():
            for name, values in added.items():
                kept[name].append(values)
        else:
            if not progress.rows:
                names = [f"input_{name}" if name in added else name for name in table.names]
                print(",".join(as_cells(pa.array([*names, *added])).to_pylist()))
            given = (column.combine_chunks() for column in table.cells.columns)
            cells = [*map(as_cells, given), *map(_formatted, added.values())]
            print("\n".join(pc.binary_join_element_wise(*cells, ",").to_pylist()))
            sys.stdout.flush()
        progress.add(len(table))
    return {name: np.concatenate(parts) for name, parts in kept.items()}


def as_cells(texts: pa.Array) -> pa.Array:
    """Quotes texts for CSV. An apostrophe keeps a spreadsheet from running one as a formula."""
    distinct = pc.unique(texts)
    special = distinct.filter(pc.match_substring_regex(distinct, rf'^[=@\t+-]|[",\n]|{_CONTROL}'))
    if not len(special):
        return texts
    is_formula = pc.and_not(
        pc.match_substring_regex(special, r"^[=@\t\r+-]"),
        pc.match_substring_regex(special, _NUMBER),
    )
    cells = pc.if_else(is_formula, pc.binary_join_element_wise("'", special, ""), special)
    if pc.any(pc.match_substring_regex(cells, _CONTROL)).as_py():
        cells = pa.array(map(console.printable, cells.to_pylist()), pa.string())
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    cells = pc.if_else(pc.match_substring_regex(cells, '[",\n]'), quoted, cells)
    return pc.coalesce(cells.take(pc.index_in(texts, special)), texts)


def _formatted(values: np.ndarray) -> pa.Array:
    if values.dtype == bool:
        return pc.if_else(values, "true", "false")
    if values.dtype.kind in "OU":
        return as_cells(pa.array(values, pa.string()))
    return pa.array([f"{v:.6g}" if -1e4 < v < 1e4 else f"{v:.2f}" for v in values.tolist()])
