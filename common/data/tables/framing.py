"""Where the table is in a file: below its title and units, and above its totals and notes."""

import collections
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from common.base import console
from common.base.errors import UserError
from common.data.catalogue import adult
from common.data.files.delimited import Row
from common.data.tables import numbers

SAMPLE_ROWS = 200
TITLE_ROWS = 30

_NUMBER = re.compile(r"[^\w]*\d[\d\W]*(e[+-]?\d+)?\+?", re.IGNORECASE)  # Or a date.
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)
_MISSING = frozenset(numbers.MISSING)


def header_and_rows(
    rows: Iterator[Row], width: int, path: str, plain: bool
) -> tuple[list[str], Iterator[Row]]:
    """If `plain`, the first full row is the header and every later one is data."""
    # A title is shorter than the table, or fills one cell of a row that a spreadsheet has padded.
    rows = itertools.dropwhile(lambda r: len(r[1]) < width - 1 or _filled(r) < min(width, 2), rows)
    if not (top := list(itertools.islice(rows, SAMPLE_ROWS))):
        return [], rows
    if adult.is_row(top[0][1]):
        return list(adult.COLUMNS[: len(top[0][1])]), itertools.chain(top, rows)
    first, *below = top if plain else top[_title_rows(top) :]
    header = first[1][: _reach(first)]  # Lines may end with a delimiter.
    if plain:
        return header, itertools.chain(below, rows)
    if _holds_values(first, below):
        raise UserError(
            f"{path}, line {first[0]}: these are values, not names, by the look of them: "
            f"{', '.join(header[:6])}.\n"
            "Add a first row that names the columns. If it does, pass --table_layout=plain."
        )
    if below and _holds_units(below[0], below[1:]):
        console.warn(f"{path}, line {below.pop(0)[0]}: leaving out this row of units.")
    return header, _only_data(itertools.chain(below, rows), first, path)


def _filled(row: Row) -> int:
    return sum(map(bool, row[1]))


def _reach(row: Row) -> int:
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
    """How many columns of numbers have a word in `row`. None, if any of its cells is like data."""
    count = 0
    for cell, values in _columns(row, below):
        if cell in values or _NUMBER.fullmatch(cell):
            return 0
        count += cell not in _MISSING and _are_numbers(values)
    return count


def _title_rows(top: list[Row]) -> int:
    """The rows above the header that have several cells: export details, or names of groups."""
    reach = collections.Counter(map(_reach, top[len(top) // 2 :])).most_common(1)[0][0]
    i = next((i for i, row in enumerate(top[:TITLE_ROWS]) if _reach(row) >= reach), 0)
    row = top[i]
    if i and _holds_values(row, top[i + 1 :]):
        return 0
    if len(top) > i + 2 and _filled(following := top[i + 1]) >= reach:
        set_apart = following[0] > row[0] + 1 and top[i + 2][0] == following[0] + 1
        if (set_apart or _filled(row) < reach) and _words_over_numbers(following, top[i + 2 :]):
            return i + 1
    return i


def _holds_values(row: Row, below: list[Row]) -> bool:
    """Whether a third of the cells are numbers, or most are values of their own columns."""
    values = numbers.parse(pa.chunked_array([row[1]]), ".")
    is_number = np.isfinite(values)
    if is_number.sum() > 1 and (np.diff(values[is_number]) == 1).all():  # 0, 1, 2, or years.
        return False
    # A column that holds its own name or nothing is a column of ticks.
    recurs = [cell in under and len(set(under)) > 1 for cell, under in _columns(row, below)]
    repeats = sum(cells == row[1] for _, cells in below)
    return bool(
        is_number.mean() >= 1 / 3
        or (is_number | recurs).sum() > max(_reach(row) / 2, 1)
        or repeats > max(len(below) / 5, 2)
    )


def _holds_units(row: Row, below: list[Row]) -> bool:
    if set(row[1]) <= {"", "-"}:
        return bool(below)
    words = _words_over_numbers(row, below)
    return words > 1 or words == sum(cell.lower() not in _MISSING for cell in row[1]) == 1


def _only_data(rows: Iterator[Row], header: Row, path: str) -> Iterator[Row]:
    """Leaves out the totals and notes at the end, and the header where files have been joined."""
    held: list[Row] = []  # These are a footer if no data follows.
    totals_are_data, repeats, last = False, 0, header[0]
    for row in rows:
        number, cells = row
        if cells == header[1]:
            repeats += 1
        elif _is_note(row, header, bool(held) or number > last + 1) or (
            not totals_are_data and _is_total(cells)
        ):
            held.append(row)
        else:
            totals_are_data |= any(_is_total(cells) for _, cells in held)
            yield from held
            yield row
            held, last = [], number
    if last == header[0]:  # There is no table for them to be the footer of.
        yield from held
    elif held:
        console.warn(f"{path}, line {held[0][0]}: leaving out the totals or notes from here on.")
    if repeats:
        console.warn(f"{path}: leaving out {console.count(repeats, 'repeat')} of the header.")


def _is_total(cells: list[str]) -> bool:
    if not _TOTAL.fullmatch(cells[0] or next(filter(None, cells))):
        return False
    return sum(cell not in _MISSING and not _NUMBER.fullmatch(cell) for cell in cells) == 1


def _is_note(row: Row, header: Row, set_apart: bool) -> bool:
    """A line of words with no delimiter, or a sentence alone in its row after an empty one."""
    first, alone = row[1][0], len(row[1]) == 1
    if len(header[1]) == 1 or not (alone or (set_apart and " " in first and _filled(row) == 1)):
        return False
    return not _NUMBER.fullmatch(first)
