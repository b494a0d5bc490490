"""The rows of one sheet of an Excel workbook, as the text that a CSV would hold."""

import collections
import dataclasses
import datetime
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from common.base import console
from common.base.errors import UserError
from common.data.files import workbooks
from common.data.files.archives import File
from common.data.files.delimited import Row
from common.data.files.workbooks import Sheet
from common.data.tables.header_detection import is_total
from common.data.tables.names import MAX_COLUMNS

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell

SAMPLE_ROWS = 100

# openpyxl does not report these two when it streams a sheet, so they are found in the sheet's XML.
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_FORMULA = re.compile(
    rb"<(?:\w+:)?c\b([^<>]*)>\s*<(?:\w+:)?f\b[^<>]*(?:/>|>[^<>]*</[\w:]+>)\s*"
    rb"(?:<(?:\w+:)?v\b[^<>]*>([^<>]*))?"
)
# Strict Open XML differs from the usual format in these names.
_STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(spreadsheetml|drawingml|officeDocument)/")
_USUAL = rb"http://schemas.openxmlformats.org/\1/2006/"


def table_rows(file: File, sheet: str, as_shown: bool) -> tuple[Iterator[Row], int]:
    """The rows, padded to the table's width and without the margin to its left; and that width.

    With `as_shown`, a percentage has its sign, and a merged cell fills all the cells it covers.
    """
    rows = _rows(file, sheet, as_shown)
    top = list(itertools.islice(rows, 2 * SAMPLE_ROWS))
    # The table need not start in the first column, although a title above it may.
    full = [cells for _, cells in top if sum(map(bool, cells)) > 1] or [c for _, c in top[:1]]
    margin = min((next(i for i, cell in enumerate(cells) if cell) for cells in full), default=0)
    width = max(map(len, full), default=0) - margin

    def padded() -> Iterator[Row]:
        last = 0
        for number, cells in itertools.chain(top, rows):
            if any(cells[:margin]):
                console.say(f"{file.path}, line {number}: skipping the cells left of the table.")
            yield from ((blank, []) for blank in range(last + 1, number))
            last, cells = number, cells[margin:]
            yield number, cells and cells + [""] * (width - len(cells))

    return padded(), width


def _rows(file: File, wanted: str, as_shown: bool) -> Iterator[Row]:
    """Leaves out blank rows, and the blank cells at a row's end. A formula gives its last value."""
    with workbooks.opened(_in_usual_format(file)) as sheets, workbooks.reporting_damage(file):
        if not sheets:
            raise UserError(f"{file.path} has no sheet of cells. Save the table as CSV.")
        sheet = _chosen(sheets, wanted, file.path)
        with sheet.worksheet._get_source() as source:
            xml = source.read() if as_shown else b""
        merged, unsaved = _merged_ranges(xml), _unsaved_formulas(xml)
        del xml
        expansion = file.expansion()
        for number, cells in _filled_in(_cells_of(sheet, as_shown), merged):
            expansion.add(64 + sum(8 + len(cell) for cell in cells), "when its cells are read")
            if number in unsaved and not (any(cells) and is_total(cells)):
                raise UserError(
                    f"{file.path}: the formula in cell {unsaved[number]} of {sheet.title!r} has no "
                    "saved value.\nOpen the file in Excel or LibreOffice, recalculate, and save it."
                )
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells


def _in_usual_format(file: File) -> File:
    """Converts a Strict Open XML workbook, which openpyxl would see as having no sheets."""
    with file.open() as stream, workbooks.reporting_damage(file):
        archive = workbooks.checked_archive(file, stream)
        names = archive.namelist()
        if "_rels/.rels" not in names or not _STRICT.search(archive.read("_rels/.rels")):
            return file
        with zipfile.ZipFile(converted := io.BytesIO(), "w") as copy:
            for name in names:
                content = _STRICT.sub(_USUAL, archive.read(name))
                copy.writestr(name, content.replace(b' conformance="strict"', b""))
    return dataclasses.replace(
        file, path=file.path.removesuffix(".gz"), _open=lambda: io.BytesIO(converted.getvalue())
    )


def _merged_ranges(xml: bytes) -> list[tuple[int, int, int, int]]:
    """The first column, first row, last column and last row of each merged cell, counted from 1."""
    from openpyxl.utils import range_boundaries

    return [range_boundaries(name.decode()) for name in _MERGED.findall(xml)]


def _unsaved_formulas(xml: bytes) -> dict[int, str]:
    """For each row that has a formula with no value, the name of such a cell."""
    formulas = [(tag, value) for tag, value in _FORMULA.findall(xml) if b't="str"' not in tag]
    # XlsxWriter calculates nothing, and saves every formula with the value 0.
    placeholders = len(formulas) >= 20 and all(value == b"0" for _, value in formulas)
    unsaved = (tag for tag, value in formulas if placeholders or not value)
    names = (re.search(rb"""r=["']([A-Z]+(\d+))""", tag) for tag in unsaved)
    return {int(name[2]): name[1].decode() for name in names if name}


def _filled_in(rows: Iterator[Row], merged: list[tuple[int, int, int, int]]) -> Iterator[Row]:
    """Repeats the value of each merged cell downwards, and in the data also across."""
    starting = collections.defaultdict(list)
    for left, top, right, bottom in merged:
        starting[top].append((left - 1, min(right, MAX_COLUMNS), bottom))
    covering: list[tuple[int, int, int, str]] = []
    is_below_header = False
    for number, cells in rows:
        covering = [each for each in covering if each[2] >= number]
        covering += [(*each, cells[each[0]]) for each in starting[number] if each[0] < len(cells)]
        for left, right, _, value in covering:
            cells += [""] * (right - len(cells))
            cells[left] = value
        filled = [i for i, cell in enumerate(cells) if cell]
        # A title, the name of a group of columns, a note or a total is not a value of each column.
        if covering and is_below_header and len(filled) > 1 and not is_total(cells):
            for left, right, _, value in covering:
                cells[left:right] = [value] * (right - left)
        is_merged_across = any(right != left + 1 for left, right, *_ in covering)
        is_below_header |= len(filled) > 1 and not is_merged_across
        yield number, cells


def _chosen(sheets: list[Sheet], wanted: str, path: str) -> Sheet:
    titles = [sheet.title.strip().lower() for sheet in sheets]
    listed = ", ".join(repr(sheet.title) for sheet in sheets)
    if wanted.strip().lower() in titles:
        return sheets[titles.index(wanted.strip().lower())]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(sheets):
        return sheets[int(wanted) - 1]
    if len(sheets) == 1:  # The run's saved --sheet also applies to files for prediction.
        if wanted:
            console.warn(f"{path} has no sheet {wanted!r}. Reading its only one, {listed}.")
        return sheets[0]
    if wanted:
        raise UserError(f"{path} has no sheet {wanted!r}. Give --sheet one of {listed}.")

    def length(sheet: Sheet) -> tuple[bool, int]:
        filled = (sum(bool(_text(value)) for value in values) for _, values in sheet.rows())
        full = sum(count > 1 for count in itertools.islice(filter(None, filled), 2 * SAMPLE_ROWS))
        return sheet.is_visible, min(full, SAMPLE_ROWS)

    chosen = max(sheets, key=length)
    console.say(f"Reading the sheet {chosen.title!r} of {path}. --sheet chooses among {listed}.")
    return chosen


def _cells_of(sheet: Sheet, as_shown: bool) -> Iterator[Row]:
    def text(cell: "ReadOnlyCell") -> str:
        if as_shown and type(cell.value) in (int, float) and _is_percentage(cell.number_format):
            return _text(100.0 * cell.value) + "%"
        return _text(cell.value)

    sheet.worksheet.reset_dimensions()  # Many programs state them wrongly.
    return enumerate((list(map(text, row)) for row in sheet.worksheet.iter_rows()), 1)


def _is_percentage(number_format: str) -> bool:
    """A percent sign that is quoted or escaped is only a label, and does not scale the number."""
    return "%" in number_format and "%" in re.sub(r'"[^"]*"|[\\_*].', "", number_format)


def _text(value: object) -> str:
    if isinstance(value, float):
        text = f"{value:.15g}"  # As Excel shows it. One more digit tells 1.234 from 1,234.
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return _text(value / datetime.timedelta(hours=1))
    return "" if value is None else str(value).strip()
