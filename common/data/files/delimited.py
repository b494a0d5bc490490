"""Reads CSV, TSV and similar files with the `csv` module, after finding the delimiter and quoting.

The libraries give wrong results on ordinary files. The sniffers of `csv` and CleverCSV split a
short TSV of sentences at its commas, or give up. Arrow's reader must be told the delimiter, and it
refuses a title above the header and a row whose last, empty cells are left off. It also gives no
line numbers for messages.
"""

import collections
import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from common.base.errors import UserError
from common.data.files import text
from common.data.files.archives import File

DELIMITERS = "\t;,|"  # In a tie the earlier wins, because it is less likely to be punctuation.
SAMPLE_LINES = 5000
SAMPLE_CHARACTERS = 4_000_000

csv.field_size_limit(text.MAX_LINE)

Row = tuple[int, list[str]]  # The number of the row's first line, and its cells.


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quoted: bool  # If not, a quotation mark is a character like any other.
    width: int  # The most common number of cells in a row.


def parse(
    lines: Iterable[str],
    delimiter: str,
    quoted: bool,
    path: str = "",
    keep_blank: bool = False,
    keep_spaces: bool = False,
    first_line: int = 1,
) -> Iterator[Row]:
    """Yields the rows in some lines of a file. The arguments are those of `Layout` and `rows`."""
    last_line = ""

    def unpadded() -> Iterator[str]:
        """Drops the spaces after a closing quote, which the csv module refuses."""
        nonlocal last_line
        quotes = 0  # The count so far. While it is odd, a quoted cell is open.
        for line in lines:
            if quoted and '" ' in line:
                parts = line.split('"')
                for i in range(2 - quotes % 2, len(parts), 2):  # The parts after a closing quote.
                    rest = parts[i].lstrip(" ")
                    if rest.startswith(delimiter) or (not rest and i == len(parts) - 1):
                        parts[i] = rest
                line = '"'.join(parts)
            quotes += line.count('"')
            last_line = line
            yield line + "\n"

    def as_written(cell: str) -> str:
        """Spaces around a cell are padding, unless they are inside its quotes."""
        bare = cell.strip()
        if bare == cell or not bare or not quoted:
            return bare
        return cell if "\n" in cell or cell.replace('"', '""') + '"' in last_line else bare

    reader = csv.reader(
        unpadded(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = first_line
    try:
        for cells in reader:
            cells = list(map(as_written if keep_spaces else str.strip, cells))
            names_delimiter = number == 1 and cells and cells[0].lower().startswith("sep=")
            if any(cells) and not names_delimiter:
                yield number, cells
            elif keep_blank and not names_delimiter:
                yield number, cells if last_line.strip(" ") else []
            number = reader.line_num + first_line
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: a quoted cell is not closed properly ({error}).\n"
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


class _Fit(NamedTuple):
    share: float  # The fraction of the rows that have the most common width.
    width: int
    lines: list[int]  # The line numbers of those rows.


def _fit(sample: list[str], whole: bool, delimiter: str, quoted: bool) -> _Fit:
    """Measures how regular the sample's rows are with this delimiter and quoting."""
    lines: dict[int, list[int]] = collections.defaultdict(list)  # By width.
    reached = 0
    try:
        for reached, cells in parse(sample, delimiter, quoted):
            lines[len(cells)].append(reached)
    except UserError:
        # Bad quoting rules out tabs, and any delimiter if the quotes are followed by another one.
        # It proves nothing near the end of the sample, which may cut a quoted cell in two.
        cut_short = not whole and reached > len(sample) - 100
        after_quotes = set(re.findall(rf'"([{DELIMITERS}])', "\n".join(sample[reached:])))
        is_another = after_quotes and delimiter not in after_quotes
        if (delimiter == "\t" or is_another) and not cut_short:
            return _Fit(0.0, 1, [])
    several = [(len(found), width) for width, found in lines.items() if width > 1]
    rows, width = max(several, default=(0, 1))
    return _Fit(rows / max(sum(map(len, lines.values())), 1), width, lines[width] if rows else [])


def _adds_header(fit: _Fit, other: _Fit, sample: list[str]) -> bool:
    """Whether `fit` has the rows of `other`, and also a line above them that is not a sentence."""
    header = fit.lines[0]
    below = [number for number in other.lines if number >= header]
    covered = below[:1] == [header + 1] and set(below) <= set(fit.lines)
    return covered and not re.search("[,;] ", sample[header - 1])


def _sample(file: File) -> tuple[list[str], bool]:
    """Returns the first lines, and whether they are the whole file."""
    sample, size = [], 0
    for line in text.lines(file):
        sample.append(line)
        size += len(line)
        if len(sample) == SAMPLE_LINES or size > SAMPLE_CHARACTERS:
            return sample, False
    return sample, True


def _has_bare_quotes(sample: list[str]) -> bool:
    """A program that quotes cells leaves no quote inside an unquoted one."""
    cells = [cell.strip() for line in sample for cell in line.split("\t")]
    return any('"' in cell and cell[0] != '"' and cell[-1] != '"' for cell in cells)


def find_layout(file: File) -> Layout:
    sample, whole = _sample(file)
    if not any(line.strip() for line in sample):
        raise UserError(f"{file.path} is empty. Check that it is the right file.")
    # Only tab-separated files are commonly written with no quoting at all.
    plain_first = _has_bare_quotes(sample) or not any('"' in line for line in sample)
    options = [("\t", not plain_first), ("\t", plain_first), *((d, True) for d in DELIMITERS[1:])]
    fits = {option: _fit(sample, whole, *option) for option in options}
    if not (best := max(fit.share for fit in fits.values())):
        return Layout(",", True, width=1)
    # A title or a few ragged rows must not hand the choice to a comma in the text.
    first, *others = (option for option in options if fits[option].share >= 0.7 * best)
    if first[0] != "\t":  # Every row may hold a list such as a;b, or a decimal comma.
        first = next((o for o in others if _adds_header(fits[o], fits[first], sample)), first)
    option = max((o for o in options if o[0] == first[0]), key=lambda o: fits[o].share)
    return Layout(*option, width=fits[option].width)


def rows(
    file: File, layout: Layout, keep_blank: bool = False, keep_spaces: bool = False
) -> Iterator[Row]:
    """Yields the rows. With `keep_blank` it includes blank rows, and an empty line has no cells.

    With `keep_spaces`, a quoted cell keeps the white space at its start and end.
    """
    lines = text.lines(file)
    return parse(lines, layout.delimiter, layout.quoted, file.path, keep_blank, keep_spaces)
