"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $1,234 or 12%.

Arrow converts plain numbers. Babel and Arrow's `decimal_point` are no use for the others: the first
reads 1,5 as 15 or, if strict, refuses 1 234,5; the second knows no thousands separators.
"""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Spellings of a missing value, in lower case.
MISSING = ["", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "n.a.", "nan", "null", "none"]
MISSING += ["nil", "missing", "<na>", "#n/a", "#na", "#value!", "#div/0!", "\\n", "(blank)"]

OTHER_MARK = {".": ",", ",": "."}
_BOUND = r"(?i)^[<>≤≥~≈]=? *| *(\+|or more|or less|or over|and over|and above)$"
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def _pattern(mark: str) -> str:
    point, group = (r"\.", ",") if mark == "." else (",", r"\.")
    grouped = rf"[1-9]\d{{0,2}}(({group}\d{{2,3}})*{group}\d{{3}}|([ ']\d{{3}})+)"
    return rf"^[+-]?(({grouped}|\d+)({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


def is_missing(cells: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))


def are_codes(cells: pa.ChunkedArray) -> bool:
    """Whether some have leading zeros, as postcodes do."""
    return bool(pc.any(pc.match_substring_regex(cells, r"^0\d{3,}$")).as_py())


def _plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without units, and with ASCII's signs and spaces."""
    if pc.all(pc.match_substring_regex(cells, r"^[0-9.,-]*$")).as_py():
        return cells
    for pattern, replacement in (
        ("[\u00a0\u202f\u2009]", " "),
        ("\u2212", "-"),
        ("\u2019", "'"),
        (" ?[$€£¥%] ?", ""),
        (r"^\((.*)\)$", r"-\1"),  # Accountants' negatives.
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def parse(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    """The values if the decimal mark is `mark`, and NaN for any cell that is then no number."""
    values = _converted(cells, mark)
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


def _converted(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return np.asarray(pc.cast(pc.if_else(is_missing(cells), "nan", cells), pa.float64()))
    cells = _plain(cells)
    cells = pc.if_else(pc.match_substring_regex(cells, _pattern(mark)), cells, "nan")
    for separator in (" ", "'", OTHER_MARK[mark]):
        cells = pc.replace_substring(cells, separator, "")
    return np.asarray(pc.cast(pc.replace_substring(cells, ",", "."), pa.float64()))


def read(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    """`parse`, which also takes a bound, such as 3+ or <0.5, for its number."""
    values = parse(cells, mark)
    if len(rows := strays(cells, values)):
        rest = [[cell.translate(_FULL_WIDTH) for cell in cells.take(rows).to_pylist()]]
        values[rows] = parse(pc.replace_substring_regex(pa.chunked_array(rest), _BOUND, ""), mark)
    return values


def strays(cells: pa.ChunkedArray, values: np.ndarray) -> np.ndarray:
    """The rows that are neither a number nor a spelling of a missing one."""
    rows = np.flatnonzero(np.isnan(values))
    return rows[~is_missing(cells.take(rows))] if len(rows) else rows


def are_too_many(strays: np.ndarray, values: np.ndarray) -> bool:
    """To be slips: the column then holds something else."""
    return bool(len(strays) > max(10, 9 * np.isfinite(values).sum()))


def are_most(cells: pa.ChunkedArray) -> bool:
    """Nine cells in ten are numbers, with one decimal mark or the other."""
    return any(np.isfinite(parse(cells, mark)).mean() >= 0.9 for mark in ".,")


def with_marks(cells: pa.ChunkedArray) -> np.ndarray:
    """The rows whose reading may depend on the decimal mark."""
    return np.flatnonzero(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))


def mark_shown_by(cells: pa.ChunkedArray) -> str:
    """ "." or "," if more cells are numbers with that decimal mark than with the other, else ""."""
    if not len(rows := with_marks(cells)):
        return ""
    for sample in (rows[:200], rows):  # The first few settle nearly every column.
        point, comma = (np.isfinite(read(cells.take(sample), mark)).sum() for mark in ".,")
        if abs(point - comma) > len(sample) / 2:
            break
    return "" if point == comma else "." if point > comma else ","
