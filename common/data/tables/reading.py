"""Tables from CSV, TSV, Excel and Parquet, as cells of text that remember where they came from."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import console
from common.base.errors import UserError
from common.data.files import delimited, parquet
from common.data.files.archives import File
from common.data.tables import blocks, header_detection, numbers, typed, units, workbooks
from common.data.tables.names import column_name, names_of

CHUNK_ROWS = 16_384
CHUNK_CELLS = 2_000_000  # As Python strings, they take ten times the memory that they do in Arrow.


@dataclasses.dataclass(frozen=True)
class Table:
    cells: pa.Table  # Strings, under names from `column_name`.
    lines: np.ndarray  # Each row's line number in its file.
    path: str
    delimiter: str = ","
    # What the flags say about reading the cells. An empty value means that they say nothing.
    decimal_separator: str = ""
    dash: str = ""
    date_order: str = ""
    first_year: int = 0
    time_zone: str = ""
    # Rows with the same number here stay in one split and one fold.
    groups: np.ndarray | None = None
    id_columns: tuple[str, ...] = ()  # The repeated IDs that these groups come from.
    headers: tuple[str, ...] = ()  # The names as the file spells them.
    index_columns: tuple[str, ...] = ()  # Those that may hold the index of a pandas DataFrame.

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def names(self) -> list[str]:
        return self.cells.column_names

    @functools.cached_property
    def is_blank(self) -> np.ndarray:
        lengths = (pc.binary_length(column) for column in self.cells.columns)
        return np.asarray(functools.reduce(pc.add, lengths)) == 0

    def take(self, rows: np.ndarray) -> "Table":
        cells, groups = self.cells.take(rows), None if self.groups is None else self.groups[rows]
        return dataclasses.replace(self, cells=cells, lines=self.lines[rows], groups=groups)

    def with_column(self, name: str, cells: pa.ChunkedArray) -> "Table":
        replaced = self.cells.set_column(self.names.index(name), name, cells)
        return dataclasses.replace(self, cells=replaced)

    def without_unit(self, name: str, unit: str) -> "Table":
        return self.with_column(name, units.without(self.cells[name], unit)) if unit else self

    def named_as(self, wanted: Collection[str]) -> "Table":
        """`Goals %` is `goals_percent` if training had to name it so, even with no `Goals` here."""
        pairs = zip(self.names, self.headers or self.names, strict=True)
        names = [new if (new := column_name(h, wanted)) in wanted else old for old, h in pairs]
        if len(set(names)) < len(names):
            return self
        return dataclasses.replace(self, cells=self.cells.rename_columns(names))

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def categories(self, name: str) -> np.ndarray:
        return np.array(pc.utf8_lower(self.cells[name]).to_pylist(), object)

    def numbers(self, name: str) -> np.ndarray:
        """A column's values, with NaN for missing ones. Anything else must be a number."""
        cells = self.number_cells(name)
        values = numbers.read(cells, self.separator_of(name) or ".")
        if len(wrong := numbers.unreadable(cells, values)):
            raise self.not_a_number(name, wrong[0])
        return values

    def number_cells(self, name: str) -> pa.ChunkedArray:
        """The cells of a numeric column, with 0 for each dash if --dash says so."""
        cells = self.cells[name]
        return pc.if_else(numbers.is_dash(cells), "0", cells) if self.dash == "zero" else cells

    def refuse_ambiguous_dashes(self, name: str) -> None:
        if not self.dash and (dashes := numbers.is_dash(self.cells[name])).any():
            raise UserError(
                f"{self.describe_cell(name, int(dashes.argmax()))}. Among numbers, a dash can "
                "mean zero or a missing value.\nSay which with --dash=zero or --dash=missing."
            )

    def describe_cell(self, name: str, row: int) -> str:
        return f"{self.where(row)}: {name} is {self.cells[name][row].as_py()[:60]!r}"

    def not_a_number(self, name: str, row: int) -> UserError:
        return UserError(
            f"{self.describe_cell(name, row)}, not a number.\n"
            f"Correct or empty that cell, or train with --categorical_columns={name}."
        )

    def describe_unreadable(self, name: str, rows: np.ndarray, wanted: str) -> str:
        others = f", as do {len(rows) - 1:,} more" if len(rows) > 1 else ""
        return f"{self.describe_cell(name, rows[0])}, not {wanted}. It counts as missing{others}."

    def separator_of(self, name: str) -> str:
        """A column's decimal separator. Empty if no column shows one."""
        cells = self.cells[name]
        known = self.decimal_separator or numbers.separator_shown_by(cells) or self.shown_separator
        return known or self._default_separator(name)

    @functools.cached_property
    def shown_separator(self) -> str:
        """The decimal separator that the columns agree on, if any shows one."""
        sample = self.cells.slice(0, CHUNK_ROWS)
        separators = {numbers.separator_shown_by(column) for column in sample.columns} - {""}
        return separators.pop() if len(separators) == 1 else ""

    def _default_separator(self, name: str) -> str:
        """For a column that could be read either way, such as one that holds only 1,234."""
        cells = self.cells[name]
        ambiguous = np.flatnonzero(pc.match_substring_regex(cells, r"\d[.,]\d"))
        if not len(ambiguous):
            return ""
        cell = cells[ambiguous[0]].as_py()
        if self.delimiter == "," or (self.delimiter != ";" and "," not in cell):
            return "."
        raise UserError(
            f"{self.where(ambiguous[0])}: {name} is {cell!r}, which may have a decimal or a "
            "thousands separator.\nSay which with --decimal_mark=point or --decimal_mark=comma."
        )


def numbers_as_trained(
    table: Table,
    name: str,
    saved_mark: str,
    span: tuple[float, float] = (-np.inf, np.inf),
    warn: Callable[[str], None] = console.warn,
) -> np.ndarray:
    """A column's values. Each cell is read the same way whatever the other rows hold.

    12,5 and 12.5 have only one reading, and 1,234 is read with the decimal separator that training
    saw, `saved_mark`. But a file whose delimiter does not go with that separator may come from
    another country. There, the other reading is used if only it is near `span`, the training range.
    """
    cells, usual = table.number_cells(name), {",": ".", ";": ","}.get(table.delimiter)
    separator = table.decimal_separator or saved_mark or usual or "."
    values = numbers.read(cells, separator)
    if len(numbers.unreadable(cells, values)):
        cells = numbers.with_booleans_as_numbers(cells)
        values = numbers.read(cells, separator)
    foreign = not table.decimal_separator and saved_mark != usual
    if foreign or len(numbers.unreadable(cells, values)):
        other = numbers.read(cells, numbers.OTHER_SEPARATOR[separator])
        fits, other_fits = (_near(reading, *span) & foreign for reading in (values, other))
        switched = np.isfinite(other) & (np.isnan(values) | (other_fits & ~fits))
        ambiguous = (np.abs(values - other) > 0) & (fits == other_fits)
        if switched.any() and ambiguous.any() and not table.decimal_separator:
            raise UserError(
                f"{table.describe_cell(name, ambiguous.argmax())}, which is ambiguous, because "
                "other rows have a different decimal separator than the training data.\n"
                "Say which this file has, with --decimal_mark=point or --decimal_mark=comma."
            )
        values = np.where(switched, other, values)
    if len(wrong := numbers.unreadable(cells, values)):
        if numbers.are_too_many(wrong, values):
            raise table.not_a_number(name, wrong[0])
        warn(table.describe_unreadable(name, wrong, "a number"))
    return values


def _near(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Marks the values whose size is within a factor of 10 of the range.

    The two readings of 1,234 differ by a factor of 1,000, so that margin tells them apart.
    """
    least = max(low, -high, 0)
    return (least / 10 <= np.abs(values)) & (np.abs(values) <= 10 * max(-low, high))


def from_columns(
    columns: Mapping[str, Sequence[object] | np.ndarray] | pa.Table,
    path: str,
    first: int = 1,
    version: int = 2,
) -> Table:
    """A table of typed data, whose decimal separator is always a point."""
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    headers = table.column_names
    names = names_of(headers, path)
    texts = [typed.as_text(table[name], f"{path}: {name}", version > 1) for name in headers]
    return Table(
        pa.table(texts, names),
        first + np.arange(len(table)),
        path,
        decimal_separator=".",
        headers=tuple(headers),
        index_columns=tuple(names[i] for i in typed.index_positions(table)),
    )


def frame_chunks(frame: object, name: str, version: int) -> Iterator[Table]:
    """Streams a pandas DataFrame or an Arrow table."""
    try:
        table = typed.as_arrow(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(f"{name} cannot be read as a table: {error}.") from None
    starts = range(0, len(table), CHUNK_ROWS)
    chunks = (from_columns(table.slice(i, CHUNK_ROWS), name, i + 1, version) for i in starts)
    return _not_empty(chunks, name)


def read_chunks(
    file: File, plain: bool = False, sheet: str = "", keep_blank: bool = False, version: int = 2
) -> Iterator[Table]:
    """Streams a table of any length. `header_detection.header_and_rows` explains the options.

    Stored runs of `version` 1 read percentages, durations, merged cells and second headers as they
    always have.
    """
    if (magic := file.head(4)) == b"PAR1":
        return _not_empty(_parquet(file, version), file.path)
    if magic == b"PK\x03\x04":
        delimiter, (rows, width) = "", workbooks.table_rows(file, sheet, as_shown=version > 1)
    else:
        layout = delimited.find_layout(file)
        delimiter, width = layout.delimiter, layout.width
        rows = blocks.rows(file, layout, keep_blank)
    found = header_detection.header_and_rows(rows, width, file.path, plain, keep_blank, version > 1)
    return _not_empty(_chunks(*found, file.path, delimiter), file.path)


def _not_empty(chunks: Iterator[Table], path: str) -> Iterator[Table]:
    if (first := next(chunks, None)) is None:
        raise UserError(f"{path} has no rows. Check that it is the right file.")
    return itertools.chain([first], chunks)


def read_table(file: File, plain: bool = False) -> Table:
    return joined(list(read_chunks(file, plain)))


def joined(parts: Sequence[Table]) -> Table:
    """The rows of several parts of one table."""
    cells = pa.concat_tables(part.cells for part in parts)
    lines = np.concatenate([part.lines for part in parts])
    groups = [part.groups for part in parts if part.groups is not None]
    return dataclasses.replace(
        parts[0], cells=cells, lines=lines, groups=np.concatenate(groups) if groups else None
    )


def _parquet(file: File, version: int) -> Iterator[Table]:
    first = 1
    for batch in parquet.batches(file, CHUNK_ROWS):
        yield from_columns(pa.Table.from_batches([batch]), file.path, first, version)
        first += len(batch)


def _chunks(
    header: list[str], rows: Iterator[delimited.Row], path: str, delimiter: str
) -> Iterator[Table]:
    """Collects the rows into tables of limited size. `delimiter` is empty for an Excel sheet."""
    if not header:
        return
    names = names_of(header, path)
    # pandas leaves the name of its index empty, and calls that column Unnamed: 0 when it reads it.
    index = tuple(names[:1]) if column_name(header[0]) in ("", "unnamed_0") else ()

    def table(columns: list[pa.ChunkedArray], lines: np.ndarray) -> Table:
        cells = pa.table(columns, names)
        return Table(
            cells, lines, path, delimiter or ",", headers=tuple(header), index_columns=index
        )

    def is_block(row: delimited.Row) -> bool:
        return isinstance(row[1], blocks.Block)

    def from_rows(rows: Iterator[delimited.Row]) -> Iterator[Table]:
        while chunk := list(itertools.islice(rows, min(CHUNK_ROWS, CHUNK_CELLS // len(names)))):
            for row in chunk:
                _check_length(row, len(names), path, delimiter)
            columns = list(zip(*(cells for _, cells in chunk), strict=False))[: len(names)]
            lines = np.array([number for number, _ in chunk])
            yield table([pa.array(column, pa.string()) for column in columns], lines)

    for are_blocks, group in itertools.groupby(rows, is_block):
        if not are_blocks:
            yield from from_rows(group)
            continue
        for last, block in cast(Iterator[tuple[int, blocks.Block]], group):
            extra = block.columns[len(names) :]
            if len(block) < len(names) or any(pc.max(column).as_py() for column in extra):
                yield from from_rows(block.rows(last))  # This raises, and names the wrong line.
            else:
                yield table(block.columns[: len(names)], np.arange(-block.size, 0) + last + 1)


def _check_length(row: delimited.Row, columns: int, path: str, delimiter: str) -> None:
    number, cells = row
    if len(cells) < columns or any(cells[columns:]):
        fix = f"Correct or remove that line. Quote any cell that has {delimiter!r} in it."
        raise UserError(
            f"{path}, line {number}: {len(cells)} cells, but {columns} columns.\n"
            + (fix if delimiter else "Name every column, or clear the cells beside them.")
        )


def require_columns(table: Table, names: list[str], hint: str = "") -> None:
    present = set(table.names)
    if missing := [name for name in names if name not in present]:
        raise UserError(
            f"{table.path} has no column {', '.join(missing[:40])}. {hint or 'Add or rename it.'}\n"
            f"Its columns are: {', '.join(table.names[:40])}"
        )
