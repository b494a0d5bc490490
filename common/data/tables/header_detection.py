"""Finds the table in a file: below its title and units, and above its totals and notes."""

import collections
import functools
import heapq
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import console
from common.base.errors import UserError
from common.data.catalogue import adult
from common.data.files.delimited import Row
from common.data.tables import numbers
from common.data.tables.blocks import Block

SAMPLE_ROWS = 200
TITLE_ROWS = 30

_NUMBER = re.compile(r"[^\w]*\d[\d\W]*(e[+-]?\d+)?\+?", re.IGNORECASE)  # Or a date.
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
_MISSING = frozenset(numbers.MISSING)


def header_and_rows(
    rows: Iterator[Row], width: int, path: str, plain: bool, keep_blank: bool, second_headers: bool
) -> tuple[list[str], Iterator[Row]]:
    """The header's cells, and the rows of data.

    If `plain`, the first full row is the header and every later one is data. With `keep_blank`,
    blank rows and repeats of the header come out as rows of empty cells, so no row changes place.
    With `second_headers`, more rows of names below the header are left out.
    """
    skipped: list[Row] = []  # A heap, ordered by line number.
    skip = functools.partial(heapq.heappush, skipped)

    def filled_rows() -> Iterator[Row]:
        for row in rows:
            if any(row[1]):
                yield row
            elif keep_blank:
                skip(row)

    (line, header), data = _header_and_data(filled_rows(), width, path, plain, second_headers, skip)

    def with_blank_rows() -> Iterator[Row]:
        for row in data:
            while skipped and skipped[0][0] < row[0]:
                if (number := heapq.heappop(skipped)[0]) > line:
                    yield number, [""] * len(header)
            yield row
        # Empty lines at the end are not rows, unlike a line such as `,,` or `""`.
        last = max((number for number, cells in skipped if cells), default=line)
        yield from ((n, [""] * len(header)) for n, _ in sorted(skipped) if line < n <= last)

    return header, with_blank_rows() if keep_blank else data


def _header_and_data(
    rows: Iterator[Row],
    width: int,
    path: str,
    plain: bool,
    second_headers: bool,
    on_repeat: Callable[[Row], None],
) -> tuple[Row, Iterator[Row]]:
    # A title is shorter than the table, or fills one cell of a row that a spreadsheet has padded.
    titles = 0
    for row in rows:
        # pandas leaves the name of its index column empty.
        has_index = not plain and width == len(row[1]) == 2 and row[0] == 1 and not row[1][0]
        if len(row[1]) >= width - 1 and (_filled(row) >= min(width, 2) or has_index):
            break
        titles += 1
    else:
        return (0, []), rows
    top = [row, *itertools.islice(rows, SAMPLE_ROWS - 1)]
    if adult.is_row(row[1]):
        return (row[0] - 1, list(adult.COLUMNS[: len(row[1])])), itertools.chain(top, rows)
    first, *below = top if plain else top[_title_rows(top) :]
    header = first[1][: _length(first)]  # Lines may end with a delimiter.
    if titles := titles + len(top) - 1 - len(below):
        lines = console.count(titles, "line")
        console.say(f"{path}: skipping {lines} above the header, which is on line {first[0]}.")
    if plain:
        return (first[0], header), itertools.chain(below, rows)
    if _holds_values(first, below):
        raise UserError(
            f"{path}, line {first[0]}: these look like values, not names: "
            f"{', '.join(header[:6])}.\n"
            "Add a first row that names the columns. If this row does, pass --table_layout=plain."
        )
    if below and _holds_units(below[0], below[1:]):
        console.warn(f"{path}, line {below.pop(0)[0]}: leaving out this row of units.")
    while second_headers and below and _continues_header(first, below[0], below[1:]):
        console.warn(
            f"{path}, line {below.pop(0)[0]}: leaving out this row, which continues the header. "
            "If it is data, pass --table_layout=plain."
        )
    return (first[0], header), _only_data(itertools.chain(below, rows), first, path, on_repeat)


def _filled(row: Row) -> int:
    return sum(map(bool, row[1]))


def _length(row: Row) -> int:
    """The number of cells up to the last that is filled."""
    return next(i for i in range(len(row[1]), 0, -1) if row[1][i - 1])


def _columns(row: Row, below: list[Row]) -> Iterator[tuple[str, list[str]]]:
    """Each cell of `row`, and the values under it. Rows that repeat `row` say nothing about it."""
    others = [cells for _, cells in below if cells != row[1]]
    for i, cell in enumerate(row[1]):
        values = (cells[i].lower() for cells in others if i < len(cells))
        yield cell.lower(), [value for value in values if value not in _MISSING]


def _are_numbers(values: list[str]) -> bool:
    return sum(bool(_NUMBER.fullmatch(value)) for value in values) > 0.8 * len(values)


def _words_over_numbers(row: Row, below: list[Row]) -> int:
    """How many columns of numbers have a word in `row`. 0 if any cell looks like data."""
    count = 0
    for cell, values in _columns(row, below):
        if cell in values or _NUMBER.fullmatch(cell):
            return 0
        count += cell not in _MISSING and _are_numbers(values)
    return count


def _title_rows(top: list[Row]) -> int:
    """Counts the rows of several cells above the header, such as names of column groups."""
    length = collections.Counter(map(_length, top[len(top) // 2 :])).most_common(1)[0][0]
    i = next((i for i, row in enumerate(top[:TITLE_ROWS]) if _length(row) >= length), 0)
    row = top[i]
    if i and _holds_values(row, top[i + 1 :]):
        return 0
    if len(top) > i + 2 and _filled(following := top[i + 1]) >= length:
        set_apart = following[0] > row[0] + 1 and top[i + 2][0] == following[0] + 1
        may_be_title = set_apart or _filled(row) < _filled(following)
        if may_be_title and _words_over_numbers(following, top[i + 2 :]):
            return i + 1
    return i


def _holds_values(row: Row, below: list[Row]) -> bool:
    """Whether a third of the cells are numbers, or most are values of their own columns."""
    values = numbers.parse(pa.chunked_array([row[1]]), ".")
    is_number = np.isfinite(values)
    if is_number.sum() > 1 and (np.diff(values[is_number]) == 1).all():  # 0, 1, 2, or years.
        return False
    # A column that holds its own name or nothing is a column of check marks.
    recurs = [cell in under and len(set(under)) > 1 for cell, under in _columns(row, below)]
    repeats = sum(cells == row[1] for _, cells in below)
    return bool(
        is_number.mean() >= 1 / 3
        or (is_number | recurs).sum() > max(_length(row) / 2, 1)
        or repeats > max(len(below) / 5, 2)
    )


def _holds_units(row: Row, below: list[Row]) -> bool:
    if set(row[1]) <= {"", "-"}:
        return bool(below)
    words = _words_over_numbers(row, below)
    return words > 1 or words == sum(cell.lower() not in _MISSING for cell in row[1]) == 1


def _continues_header(header: Row, row: Row, below: list[Row]) -> bool:
    """Survey tools write the answer options, or the questions, in a second row of names."""
    if len(below) < 15 or any(_NUMBER.fullmatch(cell) for cell in row[1]):
        return False
    odd = usual = 0
    has_gap = any(cell and not name for name, cell in zip(header[1][1:], row[1][1:], strict=False))
    for cell, values in _columns(row, below):
        kinds = set(values)
        is_closed = len(kinds) > 1 and min(collections.Counter(values).values()) > 1
        if cell in _MISSING:
            has_gap |= len(values) == len(below) and not cell
        elif cell in kinds:
            usual += len(kinds) > 1  # A column of check marks holds its own option.
        else:
            odd += _are_numbers(values) or (is_closed and len(kinds) <= len(values) / 4)
    return not usual and odd >= (2 if has_gap else 3)


def _unpacked(rows: Iterator[Row], header: Row) -> Iterator[Row]:
    """Splits into rows each block that may hold a total or a repeat of the header."""
    pattern = rf"(?i)^({_TOTAL.pattern})$"
    for number, cells in rows:
        if isinstance(cells, Block):
            first = cells.columns[0]
            has_gaps = not pc.min(first).as_py()
            leading = cells.columns if has_gaps else [first]
            has_total = any(pc.any(pc.match_substring_regex(c, pattern)).as_py() for c in leading)
            named = zip(cells.columns, header[1], strict=False)
            if has_total or all(pc.any(pc.equal(c, name)).as_py() for c, name in named):
                yield from cells.rows(number)
                continue
        yield number, cells


def _only_data(
    rows: Iterator[Row], header: Row, path: str, on_repeat: Callable[[Row], None]
) -> Iterator[Row]:
    """Leaves out the totals and notes at the end, and the header where files have been joined."""
    held: list[Row] = []  # These are a footer if no data follows.
    totals_are_data, repeats, last = False, 0, header[0]
    for row in _unpacked(rows, header):
        number, cells = row
        set_apart = bool(held) or number > last + 1
        if cells == header[1]:
            repeats += 1
            on_repeat(row)
        elif _is_note(row, header, set_apart) or (not totals_are_data and is_total(cells)):
            held.append(row)
        else:
            totals_are_data |= any(is_total(cells) for _, cells in held)
            yield from held
            yield row
            held, last = [], number
    if last == header[0]:  # No data came before them, so they are not a footer.
        yield from held
    elif held:
        console.warn(f"{path}, line {held[0][0]}: leaving out the totals or notes from here on.")
    if repeats:
        console.warn(f"{path}: leaving out {console.count(repeats, 'repeat')} of the header.")


def is_total(cells: list[str]) -> bool:
    if not _TOTAL.fullmatch(cells[0] or next(filter(None, cells))):
        return False
    return sum(cell not in _MISSING and not _NUMBER.fullmatch(cell) for cell in cells) == 1


def _is_note(row: Row, header: Row, set_apart: bool) -> bool:
    """A line of words with no delimiter, or a sentence alone in its row after an empty one."""
    first, alone = row[1][0], len(row[1]) == 1
    if len(header[1]) == 1 or not (alone or (set_apart and " " in first and _filled(row) == 1)):
        return False
    return not _NUMBER.fullmatch(first)
