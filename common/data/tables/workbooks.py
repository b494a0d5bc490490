"""The rows of one sheet of an Excel workbook, as the text that a CSV would hold."""

import contextlib
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from common.base import console
from common.base.errors import UserError
from common.data.files.archives import MAX_UNPACKED_BYTES, File
from common.data.files.delimited import Row

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet

SAMPLE_ROWS = 100


def table_rows(file: File, sheet: str = "") -> tuple[Iterator[Row], int]:
    """The rows, padded to the table's width and without the margin to its left; and that width."""
    rows = _rows(file, sheet)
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


def _rows(file: File, sheet: str) -> Iterator[Row]:
    """Leaves out blank rows, and the blank cells at a row's end. A formula gives its last value."""
    import openpyxl

    with file.open() as stream, _reporting_damage(file.path):
        if sum(part.file_size for part in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED_BYTES:
            limit = MAX_UNPACKED_BYTES >> 30
            raise UserError(f"{file.path} unpacks to more than {limit} GiB. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # It warns about unknown styles.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        yield from _rows_of(_chosen(book.worksheets, sheet, file.path))


def _chosen(sheets: list["Worksheet"], wanted: str, path: str) -> "Worksheet":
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

    def length(sheet: "Worksheet") -> tuple[bool, int]:
        sample = itertools.islice(_rows_of(sheet), 2 * SAMPLE_ROWS)
        full = sum(sum(map(bool, cells)) > 1 for _, cells in sample)
        return sheet.sheet_state == "visible", min(full, SAMPLE_ROWS)

    chosen = max(sheets, key=length)
    console.say(f"Reading the sheet {chosen.title!r} of {path}. --sheet chooses among {listed}.")
    return chosen


def _rows_of(sheet: "Worksheet") -> Iterator[Row]:
    sheet.reset_dimensions()  # Many programs state them wrongly.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = list(map(_text, values))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _text(value: object) -> str:
    if isinstance(value, float):
        text = f"{value:.15g}"  # As Excel shows it. One more digit tells 1.234 from 1,234.
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return _text(value / datetime.timedelta(hours=1))
    return "" if value is None else str(value).strip()


@contextlib.contextmanager
def _reporting_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is not a valid Excel file ({error}). Save it again, or as CSV."
        ) from None
