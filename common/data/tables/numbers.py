"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $1,234 or 12%.

Arrow converts plain numbers. For the others, Babel reads 1,5 as 15 (or, if strict, refuses
1 234,5), and Arrow's `decimal_point` option does not allow thousands separators.
"""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Accountants write zero as a dash. Others write a missing value that way.
DASHES = [
    form.format(dash, currency)
    for form in ("{0}", "{1}{0}", "{1} {0}", "{0} {1}")
    for dash in ("-", "--", "\u2013", "\u2014", "\u2212")
    for currency in "$€£¥₹"
]
# Spellings of a missing value, in lower case. The first ones can also be the name of a class.
# A label loses its final dot before it is looked up here, so n.a. is also listed without it.
MISSING_OR_CLASS = ["na", "n/a", "n.a", "null", "none", "nil", "missing"]
MISSING = [*MISSING_OR_CLASS, *DASHES, "", "?", ".", "n.a.", "nan", "<na>", "#n/a", "#na"]
MISSING += ["#value!", "#div/0!", "\\n", "(blank)"]

TRUE = ["true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"]
FALSE = ["false", "falsch", "faux", "falso", "onwaar"]

OTHER_SEPARATOR = {".": ",", ",": "."}
_BOUND = r"(?i)^[<>≤≥~≈]=? *| *(\+|or more|or less|or over|and over|and above)$"
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def _pattern(separator: str) -> str:
    point, group = (r"\.", ",") if separator == "." else (",", r"\.")
    grouped = rf"[1-9]\d{{0,2}}(({group}\d{{2,3}})*{group}\d{{3}}|([ ']\d{{3}})+)"
    return rf"^[+-]?(({grouped}|\d+)({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


def is_missing(cells: pa.ChunkedArray) -> np.ndarray:
    return _is_among(cells, MISSING)


def may_be_a_class(cells: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING_OR_CLASS)))


def is_dash(cells: pa.ChunkedArray) -> np.ndarray:
    return _is_among(cells, DASHES)


def _is_among(cells: pa.ChunkedArray, spellings: list[str]) -> np.ndarray:
    """Excel's accounting format pads the space between a currency sign and its dash."""
    distinct = pc.unique(cells)
    plain = pc.utf8_lower(distinct)
    if pc.any(pc.match_substring_regex(plain, r"  |\x{a0}")).as_py():
        plain = pc.replace_substring_regex(plain, r"[ \x{a0}]+", " ")
    found = distinct.filter(pc.is_in(plain, pa.array(spellings)))
    return np.asarray(pc.is_in(cells, found)) if len(found) else np.zeros(len(cells), bool)


def with_booleans_as_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    lower = pc.ascii_lower(cells)
    cells = pc.if_else(pc.is_in(lower, pa.array(TRUE)), "1", cells)
    return pc.if_else(pc.is_in(lower, pa.array(FALSE)), "0", cells)


def are_codes(cells: pa.ChunkedArray) -> bool:
    """Whether some cells have leading zeros, as postcodes do."""
    return bool(pc.any(pc.match_substring_regex(cells, r"^0\d{3,}$")).as_py())


def _plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Removes currency and percent signs, and converts other signs and spaces to ASCII."""
    if pc.all(pc.match_substring_regex(cells, r"^[0-9.,-]*$")).as_py():
        return cells
    for pattern, replacement in (
        ("[\u00a0\u202f\u2009]", " "),
        ("\u2212", "-"),
        ("\u2019", "'"),
        (r" ?[\p{Sc}%] ?", ""),
        (r"^\((.*)\)$", r"-\1"),  # Accountants' negatives.
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def parse(cells: pa.ChunkedArray, separator: str) -> np.ndarray:
    """The values with this decimal separator, and NaN for any cell that is then not a number."""
    values = _converted(cells, separator)
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


def _converted(cells: pa.ChunkedArray, separator: str) -> np.ndarray:
    if separator == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return np.asarray(pc.cast(cells, pa.float64()))
        with contextlib.suppress(pa.ArrowInvalid):
            return np.asarray(pc.cast(pc.if_else(is_missing(cells), "nan", cells), pa.float64()))
    cells = _plain(cells)
    cells = pc.if_else(pc.match_substring_regex(cells, _pattern(separator)), cells, "nan")
    for thousands in (" ", "'", OTHER_SEPARATOR[separator]):
        cells = pc.replace_substring(cells, thousands, "")
    return np.asarray(pc.cast(pc.replace_substring(cells, ",", "."), pa.float64()))


def read(cells: pa.ChunkedArray, separator: str) -> np.ndarray:
    """Like `parse`, but also reads a bound, such as 3+ or <0.5, and a duration, in hours."""
    values = parse(cells, separator)
    if len(rows := unreadable(cells, values)):
        rest = [cell.translate(_FULL_WIDTH) for cell in cells.take(rows).to_pylist()]
        bare = pc.replace_substring_regex(pa.chunked_array([rest]), _BOUND, "")
        values[rows] = np.fmax(parse(bare, separator), list(map(_hours, rest)))
    return values


def _hours(cell: str) -> float:
    """Reads a duration as Excel and pandas write it: 26:30:00, or 1 days 02:30:00."""
    if not (match := _DURATION.fullmatch(cell)):
        return np.nan
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return 24 * days + hours + minutes / 60 + seconds / 3600


def are_durations(cells: pa.ChunkedArray) -> bool:
    return pc.mean(pc.match_substring_regex(cells, f"^{_DURATION.pattern}$")).as_py() >= 0.9


def unreadable(cells: pa.ChunkedArray, values: np.ndarray) -> np.ndarray:
    """The rows that have no value, although they are not written as missing."""
    rows = np.flatnonzero(np.isnan(values))
    return rows[~is_missing(cells.take(rows))] if len(rows) else rows


def are_too_many(wrong: np.ndarray, values: np.ndarray) -> bool:
    """Whether there are too many unreadable cells for them to be typos."""
    return bool(len(wrong) > max(10, 9 * np.isfinite(values).sum()))


def are_most(cells: pa.ChunkedArray) -> bool:
    """Whether nine cells in ten are numbers, with either decimal separator."""
    return any(np.isfinite(parse(cells, separator)).mean() >= 0.9 for separator in ".,")


def separator_shown_by(cells: pa.ChunkedArray) -> str:
    """The decimal separator with which more cells are numbers. Empty if there is a tie."""
    if not len(rows := np.flatnonzero(pc.match_substring_regex(cells, "[.,]"))):
        return ""
    for sample in (rows[:200], rows):  # The first few settle nearly every column.
        sampled = cells.take(sample)
        point, comma = (np.isfinite(read(sampled, separator)).sum() for separator in ".,")
        if abs(point - comma) > len(sample) / 2:
            break
    return "" if point == comma else "." if point > comma else ","
