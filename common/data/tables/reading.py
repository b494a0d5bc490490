"""Tables from CSV, TSV, Excel and Parquet, as cells of text that remember where they came from."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.errors import UserError
from common.data.files import delimited
from common.data.files.archives import File
from common.data.tables import framing, numbers, workbooks

MAX_COLUMNS = 2000
CHUNK_ROWS = 16_384
CHUNK_CELLS = 2_000_000  # As Python strings, they take ten times the room that they do in Arrow.


def column_name(header: str) -> str:
    """`Hours-per-Week` and `hours per week` are both `hours_per_week`."""
    return re.sub(r"[\W_]+", "_", header.lower()).strip("_")


@dataclasses.dataclass(frozen=True)
class Table:
    cells: pa.Table  # Strings, under names from `column_name`.
    lines: np.ndarray  # Of each row in its file.
    path: str
    delimiter: str = ","
    decimal_mark: str = ""  # If it is known.
    date_order: str = ""  # If the user has named it.

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def names(self) -> list[str]:
        return self.cells.column_names

    def take(self, rows: np.ndarray) -> "Table":
        return dataclasses.replace(self, cells=self.cells.take(rows), lines=self.lines[rows])

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def categories(self, name: str) -> np.ndarray:
        return np.array(pc.utf8_lower(self.cells[name]).to_pylist(), object)

    def numbers(self, name: str) -> np.ndarray:
        """A column's values, with NaN for missing ones. Anything else must be a number."""
        cells = self.cells[name]
        values = numbers.read(cells, self.mark_of(name) or ".")
        if len(wrong := numbers.strays(cells, values)):
            raise self.not_a_number(name, wrong[0])
        return values

    def cell_in_words(self, name: str, row: int) -> str:
        return f"{self.where(row)}: {name} is {self.cells[name][row].as_py()[:60]!r}"

    def not_a_number(self, name: str, row: int) -> UserError:
        return UserError(
            f"{self.cell_in_words(name, row)}, not a number.\n"
            f"Mend or empty that cell, or train with --categorical_columns={name}."
        )

    def strays_in_words(self, name: str, rows: np.ndarray, wanted: str) -> str:
        others = f", as do {len(rows) - 1:,} more" if len(rows) > 1 else ""
        return f"{self.cell_in_words(name, rows[0])}, not {wanted}. It counts as missing{others}."

    def mark_of(self, name: str) -> str:
        """A column's decimal mark. Empty if the column has none, and the others show none."""
        cells = self.cells[name]
        return self.decimal_mark or numbers.mark_shown_by(cells) or self._settled_mark(name)

    @functools.cached_property
    def shown_mark(self) -> str:
        """The decimal mark that the columns agree on, if any shows one."""
        sample = self.cells.slice(0, CHUNK_ROWS)
        marks = {numbers.mark_shown_by(column) for column in sample.columns} - {""}
        return marks.pop() if len(marks) == 1 else ""

    def _settled_mark(self, name: str) -> str:
        """For a column that could be read either way, such as one that holds only 1,234."""
        cells = self.cells[name]
        if self.shown_mark:
            return self.shown_mark
        doubtful = np.flatnonzero(pc.match_substring_regex(cells, r"\d[.,]\d"))
        if not len(doubtful):
            return ""
        cell = cells[doubtful[0]].as_py()
        if self.delimiter == "," or (self.delimiter != ";" and "," not in cell):
            return "."
        raise UserError(
            f"{self.where(doubtful[0])}: {name} is {cell!r}, which may have a decimal mark or a "
            "thousands separator.\nSay which with --decimal_mark=point or --decimal_mark=comma."
        )


def from_columns(
    columns: Mapping[str, Sequence[object] | np.ndarray] | pa.Table, path: str, first: int = 1
) -> Table:
    """For typed data, which has no doubt about its numbers."""
    table = pa.table(columns)
    texts = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            texts.append(pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null("")))
        except pa.ArrowException:
            raise UserError(f"{path}: {name} holds {column.type}. Drop that column.") from None
    cells = pa.table(texts, _names(table.column_names, path))
    return Table(cells, first + np.arange(len(cells)), path, decimal_mark=".")


def read_chunks(
    file: File, decimal_mark: str = "", plain: bool = False, sheet: str = "", date_order: str = ""
) -> Iterator[Table]:
    """Streams a table of any length. If `plain`, every row below the first full one is data."""
    if (magic := file.head(4)) == b"PAR1":
        chunks = _parquet(file)
    elif magic == b"PK\x03\x04":
        chunks = _sheet(file, decimal_mark, plain, sheet)
    else:
        layout = delimited.find_layout(file)
        rows = framing.header_and_rows(delimited.rows(file, layout), layout.width, file.path, plain)
        chunks = _chunks(*rows, file.path, layout.delimiter, decimal_mark)
    if (first := next(chunks, None)) is None:
        raise UserError(f"{file.path} has no rows. Check that it is the right file.")
    chunks = itertools.chain([first], chunks)
    return (dataclasses.replace(chunk, date_order=date_order) for chunk in chunks)


def read_table(file: File, decimal_mark: str = "", plain: bool = False) -> Table:
    return joined(list(read_chunks(file, decimal_mark, plain)))


def joined(parts: Sequence[Table]) -> Table:
    """The rows of several parts of one table."""
    cells = pa.concat_tables(part.cells for part in parts)
    lines = np.concatenate([part.lines for part in parts])
    return dataclasses.replace(parts[0], cells=cells, lines=lines)


def _parquet(file: File) -> Iterator[Table]:
    import pyarrow.parquet as pq

    with file.open() as stream:
        try:
            first = 1
            for batch in pq.ParquetFile(stream).iter_batches(CHUNK_ROWS):
                yield from_columns(pa.table(batch), file.path, first)
                first += len(batch)
        except pa.ArrowException as error:
            raise UserError(f"{file.path} is damaged ({error}). Get another copy.") from None


def _sheet(file: File, decimal_mark: str, plain: bool, sheet: str) -> Iterator[Table]:
    rows = workbooks.rows(file, sheet)
    if not (top := list(itertools.islice(rows, framing.SAMPLE_ROWS))):
        return iter(())
    # The table need not start in the first column, and a title above it may.
    full = [cells for _, cells in top if sum(map(bool, cells)) > 1] or [top[0][1]]
    margin = min(next(i for i, cell in enumerate(cells) if cell) for cells in full)
    width = max(map(len, full)) - margin
    padded = (
        (number, cells[margin:] + [""] * (margin + width - max(len(cells), margin)))
        for number, cells in itertools.chain(top, rows)
        if len(cells) > margin
    )
    framed = framing.header_and_rows(padded, width, file.path, plain)
    return _chunks(*framed, file.path, "", decimal_mark)


def _chunks(
    header: list[str], rows: Iterator[delimited.Row], path: str, delimiter: str, decimal_mark: str
) -> Iterator[Table]:
    """A sheet has no `delimiter`."""
    if not header:
        return
    names = _names(header, path)
    while chunk := list(itertools.islice(rows, min(CHUNK_ROWS, CHUNK_CELLS // len(names)))):
        for number, cells in chunk:
            if len(cells) < len(names) or any(cells[len(names) :]):
                fix = f"Mend or remove that line. Quote any cell that has {delimiter!r} in it."
                raise UserError(
                    f"{path}, line {number}: {len(cells)} cells, but {len(names)} columns.\n"
                    + (fix if delimiter else "Name every column, or clear the cells beside them.")
                )
        columns = itertools.islice(zip(*(cells for _, cells in chunk), strict=False), len(names))
        cells = pa.table([pa.array(column, pa.string()) for column in columns], names)
        lines = np.array([number for number, _ in chunk])
        yield Table(cells, lines, path, delimiter or ",", decimal_mark)


def _names(header: Sequence[str], path: str) -> list[str]:
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(header):,} columns. Keep at most {MAX_COLUMNS:,}.")
    names = [column_name(cell) or f"column_{i}" for i, cell in enumerate(header, 1)]
    name, uses = collections.Counter(names).most_common(1)[0]
    if uses > 1:
        raise UserError(f"{path} has {uses} columns named {name}. Give each its own name.")
    return names


def require_columns(table: Table, names: list[str], hint: str = "") -> None:
    present = set(table.names)
    if missing := [name for name in names if name not in present]:
        raise UserError(
            f"{table.path} has no column {', '.join(missing[:40])}. {hint or 'Add or rename it.'}\n"
            f"Its columns are: {', '.join(table.names[:40])}"
        )
