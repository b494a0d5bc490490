"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $1,234 or 12%."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Spellings of a missing value, in lower case.
MISSING = ["", "?", "-", "--", "\u2013", "\u2014", ".", "na", "n/a", "n.a.", "nan", "null", "none"]
MISSING += ["nil", "missing", "<na>", "#n/a", "#na", "#value!", "#div/0!", "\\n", "(blank)"]


def _pattern(mark: str) -> str:
    point, group = (r"\.", ",") if mark == "." else (",", r"\.")
    grouped = rf"[1-9]\d{{0,2}}(({group}\d{{2,3}})*{group}\d{{3}}|([ ']\d{{3}})+)"
    return rf"^[+-]?(({grouped}|\d+)({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


def is_missing(cells: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)))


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
    cells = _plain(cells)
    cells = pc.if_else(pc.match_substring_regex(cells, _pattern(mark)), cells, "nan")
    cells = pc.replace_substring_regex(cells, "[ ',]" if mark == "." else "[ '.]", "")
    values = np.asarray(pc.cast(pc.replace_substring(cells, ",", "."), pa.float64()))
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


def mark_shown_by(cells: pa.ChunkedArray) -> str:
    """ "." or "," if more cells are numbers with that decimal mark than with the other, else ""."""
    with_point, with_comma = (np.isfinite(parse(cells, mark)).sum() for mark in ".,")
    return "" if with_point == with_comma else "." if with_point > with_comma else ","
