"""Rows of CSV, TSV and their relatives. The delimiter and the quoting are found from the text."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from common.base.errors import UserError
from common.data.files import text
from common.data.files.archives import File

DELIMITERS = "\t;,|"  # Of two that fit equally well, the earlier is less likely to be mere text.
SAMPLE_LINES = 5000

csv.field_size_limit(text.MAX_LINE)

Row = tuple[int, list[str]]  # The number of its first line, and its cells without padding.


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quoted: bool  # If not, a quotation mark is a character like any other.
    width: int  # Of most rows.


def _parse(lines: Iterable[str], delimiter: str, quoted: bool, path: str = "") -> Iterator[Row]:
    """Leaves out blank rows."""
    padding = re.compile(rf'(?<=") +(?={re.escape(delimiter)}|$)')

    def unpadded() -> Iterator[str]:
        """Drops the spaces after a closing quote, which the csv module refuses."""
        quotes = 0  # So far. After an odd number, a cell is open.
        for line in lines:
            for match in reversed([*padding.finditer(line)]) if quoted and '" ' in line else ():
                if (quotes + line.count('"', 0, match.start())) % 2 == 0:
                    line = line[: match.start()] + line[match.end() :]
            quotes += line.count('"')
            yield line + "\n"

    reader = csv.reader(
        unpadded(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and not (number == 1 and cells[0].lower().startswith("sep=")):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: a quoted cell is not closed properly ({error}).\n"
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


def _fit(sample: list[str], delimiter: str, quoted: bool) -> tuple[float, int]:
    """The share of rows that have the commonest width, and that width."""
    widths: collections.Counter[int] = collections.Counter()
    reached = 0
    try:
        for reached, cells in _parse(sample, delimiter, quoted):  # noqa: B007
            widths[len(cells)] += 1
    except UserError:
        cut_short = len(sample) == SAMPLE_LINES and reached > SAMPLE_LINES - 100
        if delimiter == "\t" and not cut_short:
            return 0.0, 1
    several = [(rows, width) for width, rows in widths.items() if width > 1]
    rows, width = max(several, default=(0, 1))
    return rows / max(widths.total(), 1), width


def _has_bare_quotes(sample: list[str]) -> bool:
    """A program that quotes cells leaves no quote inside an unquoted one."""
    cells = [cell.strip() for line in sample for cell in line.split("\t")]
    return any('"' in cell and cell[0] != '"' and cell[-1] != '"' for cell in cells)


def find_layout(file: File) -> Layout:
    sample = list(itertools.islice(text.lines(file), SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        raise UserError(f"{file.path} is empty. Check that it is the right file.")
    # Only tab-separated files are commonly written with no quoting at all.
    plain_first = _has_bare_quotes(sample) or not any('"' in line for line in sample)
    options = [("\t", not plain_first), ("\t", plain_first), *((d, True) for d in DELIMITERS[1:])]
    fits = {option: _fit(sample, *option) for option in options}
    best = max(share for share, _ in fits.values())
    # A title or a few ragged rows must not hand the choice to a comma in the text.
    close = [option for option in options if fits[option][0] >= (0.7 if best else 0) * best]
    delimiter = close[0][0] if best else ","
    option = max((o for o in options if o[0] == delimiter), key=lambda o: fits[o][0])
    return Layout(*option, width=fits[option][1])


def rows(file: File, layout: Layout) -> Iterator[Row]:
    return _parse(text.lines(file), layout.delimiter, layout.quoted, file.path)
