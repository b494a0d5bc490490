"""Dates and times as people write them, and the numbers that a model gets from them.

A date is parsed by regular expressions, which Arrow and TensorFlow both run with RE2. So an
exported model, which cannot call a date library, reads a date exactly as training did.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.backend import tf
from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.reading import Table

T = TypeVar("T")
Array = TypeVar("Array", np.ndarray, tf.Tensor)

PARTS = ("trend", "day_of_year", "day_of_week", "hour")
ORDERS = {"mdy": "month first", "dmy": "day first", "ymd": "year first"}

# In English, German, French, Spanish, Portuguese, Italian and Dutch.
_MONTHS = (
    "jan|january|januar|jänner|janv|janvier|ene|enero|janeiro|gen|gennaio|januari",
    "feb|february|februar|févr?|février|febrero|fev|fevereiro|febbraio|februari",
    "mar|march|mär|mrz|märz|mars|marzo|março|mrt|maart",
    "apr|april|avr|avril|abr|abril|aprile",
    "may|mai|mayo|maio|mag|maggio|mei",
    "jun|june|juni|juin|junio|junho|giu|giugno",
    "jul|july|juli|juil|juillet|julio|julho|lug|luglio",
    "aug|august|août|ago|agosto|augustus",
    "sept?|september|septembre|septiembre|set|setembro|settembre",
    "oct|october|okt|oktober|octobre|octubre|out|outubro|ott|ottobre",
    "nov|november|novembre|noviembre|novembro",
    "dec|december|dez|dezember|déc|décembre|dic|diciembre|dezembro|dicembre",
)
# Zone names, by hours east of UTC. IST is left out because it names three zones.
_ZONES = {-8: "pst", -7: "pdt|mst", -6: "mdt|cst", -5: "cdt|est", -4: "edt", 0: "z|utc|gmt|wet"}
_ZONES |= {1: "cet|mez|bst|west", 2: "cest|mesz|eet", 3: "eest", 8: "hkt|sgt", 9: "jst|kst"}
_ZONES |= {10: "aest", 11: "aedt", 12: "nzst", 13: "nzdt"}
_NO_ZONE, _UNKNOWN_ZONE = 9998, 9999  # In place of an offset, which is written as in -0530.

_YEAR, _ANY_YEAR, _SMALL = r"((?:1[6-9]|2[01])\d\d)", r"((?:1[6-9]|2[01])?\d\d)", r"(\d\d?)"
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d))?(?:[.,]\d+)? ?(?:([ap])\.? ?m\.?)?"
_ZONE = r"((?: ?(?:z|utc|[a-z]{2,3}t|me[sz]+|uhr)\b)?(?: ?[+-]\d\d?(?::?\d\d)?)?)"


# These rewrite a lower-case date as its numbers, with a # before that of a named month, and then
# `|hour minute second afternoon offset`.
_CLEANING = [
    (r"[|=#@~]", "?"),  # The rules below use these characters as markers.
    (r"[\s\p{Zs}]+", " "),
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+", ""),
    (r"(\d)(st|nd|rd|th|er)\b", r"\1"),
    (r" (of|de|at|um|à) ", " "),
    (r"^(\d{8})t(\d\d)(\d\d)($|[z+-])", r"\1t\2\300\4"),  # The basic format of ISO 8601.
    (r"^(\d{8})[t_ ]?(\d\d)(\d\d)(\d\d)($|[.,z+-])", r"\1 \2:\3:\4\5"),
    # The time moves behind a bar, and its zone behind an at sign.
    (r"(^| )(\d\d?) ?([ap]\.?m)\b", r"\1\2:00\3"),
    (r"(^| )(\d\d?)h(\d\d)$", r"\1\2:\3"),
    (r"^(\d\d?:\d\d) ?-\d\d:\d\d$", r"\1"),  # 10:00-11:00 is a time slot, not an offset.
    (rf"^(.*?)(?:^|[ t:]){_CLOCK}{_ZONE}(.*)$", r"\1 \7|\2 \3 0\4 x\5@\6"),
    (r"^([^|]+)$", r"\1|0 0 0 x@"),
    (r"\|12( \d+ \d+ x[ap]@)", r"|0\1"),
    (r"(\|(0?\d|1[01]) \d+ \d+ )xp@", r"\1 1@"),
    (r"x[ap]?@", "0@"),
    # The zone becomes a number, with a tilde for its minus sign.
    (r"@[ a-z]*([+-])(\d\d?):?(\d\d)$", r"@\1\2\3;"),
    (r"@[ a-z]*([+-]\d\d?)$", r"@\100;"),
    *((rf"@ ?({names})$", f"@{100 * hours};") for hours, names in _ZONES.items()),
    (r"@( ?uhr)?$", f"@{_NO_ZONE};"),
    (r"@[^;]*$", f"@{_UNKNOWN_ZONE};"),
    (r"@-(.*);", r" ~\1"),
    (r"@\+?(.*);", r" \1"),
    *((rf"(^|\PL)({names})([^\pL|].*\||\|)", rf"\1 #{i} \3") for i, names in enumerate(_MONTHS, 1)),
    (r"[-/., '年月日]+", " "),
    (r"^ | ?(\|)", r"\1"),
]


def _ordering(order: str) -> list[tuple[str, str]]:
    """The rules that then give `year month day hour minute second afternoon offset`."""
    three_numbers = {
        "mdy": (rf"^{_SMALL} {_SMALL} {_ANY_YEAR}\|", r"=\3 \1 \2 "),
        "dmy": (rf"^{_SMALL} {_SMALL} {_ANY_YEAR}\|", r"=\3 \2 \1 "),
        "ymd": (rf"^(\d\d) {_SMALL} {_SMALL}\|", r"=\1 \2 \3 "),
    }
    return [
        # A date that has been recognised starts with an equals sign.
        (rf"^{_YEAR} #?{_SMALL} {_SMALL}\|", r"=\1 \2 \3 "),
        (r"^((?:19|20)\d\d)(\d\d)(\d\d)\|", r"=\1 \2 \3 "),
        (rf"^{_SMALL} #(\d+) {_ANY_YEAR}\|", r"=\3 \2 \1 "),
        (rf"^#(\d+) {_SMALL} {_ANY_YEAR}\|", r"=\3 \1 \2 "),
        three_numbers[order],
        (rf"^{_YEAR} #?{_SMALL}\|", r"=\1 \2 1 "),
        (rf"^{_SMALL} {_YEAR}\|", r"=\2 \1 1 "),
        (rf"^#(\d+) {_ANY_YEAR}\|", r"=\2 \1 1 "),
        (r"^\|", "=1970 1 1 "),
        (r"^([^=].*)?$", f"2000 0 0 0 0 0 0 {_NO_ZONE}"),
        ("^=", ""),
        ("~", "-"),
    ]


def _fields(cells: pa.ChunkedArray, orders: Iterable[str]) -> Iterator[np.ndarray]:
    """For each order, the eight numbers that the rules give for each cell, as [8, rows]."""
    distinct = pc.unique(cells)
    cleaned = _rewritten(pc.utf8_lower(distinct), _CLEANING, pc.replace_substring_regex)
    for order in orders:
        text = _rewritten(cleaned, _ordering(order), pc.replace_substring_regex)
        fields = np.asarray(pc.list_flatten(pc.split_pattern(text, " ")).cast(pa.float64()))
        yield fields.reshape(-1, 8)[np.asarray(pc.index_in(cells, distinct))].T


def _fields_in_graph(cells: tf.Tensor, orders: Iterable[str]) -> Iterator[tf.Tensor]:
    lower = tf.strings.lower(tf.strings.strip(cells), "utf-8")
    cleaned = _rewritten(lower, _CLEANING, tf.strings.regex_replace)
    for order in orders:
        text = _rewritten(cleaned, _ordering(order), tf.strings.regex_replace)
        fields = tf.strings.to_number(tf.strings.split(text).values, tf.float64)
        yield tf.transpose(tf.reshape(fields, [-1, 8]))


def _rewritten(text: T, rules: list[tuple[str, str]], replace: Callable[[T, str, str], T]) -> T:
    for pattern, replacement in rules:
        text = replace(text, pattern, replacement)
    return text


def _days_until(year: Array, month: Array | int = 1) -> Array:
    """Days from 1970 to the start of a month. Years start in March, so a leap day comes last."""
    year, month = year + (month - 3) // 12, (month - 3) % 12
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * month + 2) // 5 - 719_468


def _is_valid(fields: Array) -> Array:
    year, month, day, hour, minute, second, afternoon = (fields[i] for i in range(7))
    length = _days_until(year, month + 1) - _days_until(year, month)
    hours = hour + 12 * afternoon + minute / 60 + second / 3600
    date_exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= length)
    return date_exists & (hours <= 24) & (minute < 60) & (second <= 60)


def _differ(one: Array, other: Array) -> Array:
    """The rows that are valid dates in two orders, and are not the same date."""
    different = (one[0] != other[0]) | (one[1] != other[1]) | (one[2] != other[2])
    return _is_valid(one) & _is_valid(other) & different


def _minutes(offset: Array, where: Callable[..., Array]) -> Array:
    """The offset -0530 is -330 minutes."""
    minutes = abs(offset) // 100 * 60 + abs(offset) % 100
    return where(offset < 0, -minutes, minutes)


def _offset(time_zone: str) -> float:
    return 0.0 if time_zone.lower() == "utc" else float(time_zone.replace(":", ""))


@dataclasses.dataclass(frozen=True)
class Dates:
    """How a column of dates is read, as learned from the training rows.

    The defaults are those of a stored schema that lacks the field.
    """

    order: str  # Of day, month and year. Empty if the training rows do not show it.
    features: dict[str, str]  # The name of each part that is an input.
    first_year: int = 1940  # Two-digit years are this year or one of the next 99. 0: ambiguous.
    # If training saw only two-digit years, the century is unknown, so 45 and 2045 are one year.
    ignore_century: bool = False
    time_zone: str = "ignore"  # Times are converted to this offset. Empty if training saw none.

    def read(self, table: Table, name: str, warn: Callable[[str], None]) -> np.ndarray:
        """The `PARTS` of each cell, as [rows, 4]. The table's flags describe its own cells."""
        cells = table.cells[name]
        order = table.date_order or self.order or _order_in(table, name) or "mdy"
        (fields,) = _fields(cells, [order])
        first_year, time_zone = table.first_year or self.first_year, table.time_zone
        for rows, problem in self._ambiguities(fields, first_year, time_zone):
            if rows.any():
                raise UserError(f"{table.describe_cell(name, rows.argmax())}. {problem}")
        parts = np.stack(self._parts(fields, first_year, time_zone, np.where), axis=1)
        values = np.where(_is_valid(fields)[:, None], parts, np.nan)
        if not len(wrong := numbers.unreadable(cells, values[:, 0])):
            return values
        for other in {"mdy", "dmy"} - {order}:
            if len(fits := wrong[_is_valid(*_fields(cells.take(wrong), [other]))]):
                raise UserError(
                    f"{table.describe_cell(name, fits[0])}, but its dates are read "
                    f"{ORDERS[order]}.\nIf all the dates in this file are {ORDERS[other]}, pass "
                    f"--date_order={other}. If not, write them all in one order."
                )
        if numbers.are_too_many(wrong, values[:, 0]):
            raise UserError(
                f"{table.describe_cell(name, wrong[0])}, not a date. Write it as in 2024-12-31."
            )
        warn(table.describe_unreadable(name, wrong, "a date"))
        return values

    def read_in_graph(self, cells: tf.Tensor) -> tf.Tensor:
        """`read`, for an exported model. An ambiguous date raises `InvalidArgumentError`."""
        orders = dict.fromkeys([self.order, "mdy", "dmy"] if self.order else ORDERS)
        fields, *others = _fields_in_graph(cells, orders)
        refused = tf.zeros_like(cells, tf.bool)
        for other in others:
            fits_only_other = ~_is_valid(fields) & _is_valid(other)
            refused |= fits_only_other if self.order else _differ(fields, other)
            fields = tf.where(fits_only_other, other, fields)
        for rows, _ in self._ambiguities(fields, self.first_year, ""):
            refused |= rows
        message = "These dates are ambiguous. Write them as in the training data:"
        check = tf.debugging.Assert(~tf.reduce_any(refused), [message, cells[refused]])
        with tf.control_dependencies([check]):
            parts = tf.stack(self._parts(fields, self.first_year, "", tf.where), axis=1)
            return tf.where(_is_valid(fields)[:, None], tf.cast(parts, tf.float32), np.nan)

    def _ambiguities(
        self, fields: Array, first_year: int, time_zone: str
    ) -> Sequence[tuple[Array, str]]:
        """Masks of the rows that cannot be read without a flag, each with its message."""
        found = []
        if not first_year:
            problem = "Its century is ambiguous.\nGive the earliest year, as in --first_year=1930."
            found.append((fields[0] < 100, problem))
        if "ignore" not in (self.time_zone, time_zone):
            problem = (
                "That time zone is unknown or ambiguous.\n"
                "Write an offset such as +05:30, or pass --time_zone=ignore to use the clock time."
            )
            found.append((fields[7] == _UNKNOWN_ZONE, problem))
        if not (self.time_zone or time_zone):
            problem = (
                "It has a time zone, but the times in the training data had none.\nName their "
                "zone, as in --time_zone=UTC or --time_zone=+01:00, or pass --time_zone=ignore."
            )
            found.append((fields[7] != _NO_ZONE, problem))
        return [(rows & _is_valid(fields), problem) for rows, problem in found]

    def _parts(
        self, fields: Array, first_year: int, time_zone: str, where: Callable[..., Array]
    ) -> list[Array]:
        year, month, day, hour, minute, second, afternoon, offset = (fields[i] for i in range(8))
        year = where(year < 100, first_year + (year - first_year) % 100, year)
        if self.ignore_century:
            year = self.first_year + (year - self.first_year) % 100
        days = _days_until(year, month) + day - 1
        hours = hour + 12 * afternoon + minute / 60 + second / 3600
        if (self.time_zone or time_zone) and "ignore" not in (self.time_zone, time_zone):
            zero = 0 * offset
            target = zero + _offset(self.time_zone or time_zone)
            offset = where(offset == _NO_ZONE, zero + _offset(time_zone or self.time_zone), offset)
            shift = _minutes(target, where) - _minutes(offset, where)
            minutes = 60 * (hour + 12 * afternoon) + minute + shift
            days, hours = days + minutes // 1440, minutes % 1440 / 60 + second / 3600
            year += (days - _days_until(year)) // (_days_until(year + 1) - _days_until(year))
        return [days + hours / 24, days - _days_until(year) + 1, (days + 3) % 7 + 1, hours]


def are_dates(cells: pa.ChunkedArray) -> bool:
    """Whether nine in ten of `cells`, which must not be missing, are dates. 2020.1 is a number."""
    sample = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), 200), dtype=int))
    if not pc.any(pc.match_substring_regex(sample, r"\d\D.*\d|\d{4}|\D\d\d|\d ?[apAP]")).as_py():
        return False
    if numbers.are_most(sample):
        compact = pc.all(pc.match_substring_regex(sample, r"^\d{8}(\d{6})?$")).as_py()
        return bool(compact and _is_valid(*_fields(sample, ["ymd"])).all())
    return any(_is_valid(fields).mean() >= 0.9 for fields in _fields(sample, ORDERS))


def infer(table: Table, name: str) -> Dates:
    """How to read a column of dates. Raises `UserError` if the order of its dates is ambiguous."""
    order = table.date_order or _order_in(table, name)
    (fields,) = _fields(table.cells[name], [order or "mdy"])
    years, *_, offsets = fields[:, _is_valid(fields)]
    time_zone = table.time_zone
    if not time_zone and len(offsets := offsets[offsets < _NO_ZONE]):
        distinct, counts = np.unique(offsets, return_counts=True)
        time_zone = f"{distinct[counts.argmax()]:+05.0f}"
    if table.first_year or not len(years):
        return Dates(order, {}, table.first_year, False, time_zone)
    return Dates(order, {}, _first_year(np.unique(years)), bool(years.max() < 100), time_zone)


def instants(cells: pa.ChunkedArray, order: str) -> np.ndarray:
    """A number for each date that is the same however it is written, for comparing rows."""
    (fields,) = _fields(cells, [order])
    in_utc = Dates(order, {}, ignore_century=True, time_zone="UTC")
    days = in_utc._parts(fields, in_utc.first_year, "", np.where)[0]
    return np.where(_is_valid(fields), np.floor(1440 * days + 1e-3), np.nan)


def _needing_an_order(cells: pa.ChunkedArray) -> np.ndarray:
    return np.flatnonzero(pc.match_substring_regex(cells, r"(^|\s)\d\d?[-/. ]+\d\d?[-/. ]+\d\d"))


def possible_orders(cells: pa.ChunkedArray) -> list[str]:
    """The orders in which the most cells are valid dates."""
    if not len(rows := _needing_an_order(cells)):
        return list(ORDERS)
    fields = dict(zip(ORDERS, _fields(cells.take(rows), ORDERS), strict=True))
    counts = {order: _is_valid(each).sum() for order, each in fields.items()}
    orders = [order for order in ORDERS if counts[order] == max(counts.values())]
    # A first number that takes nearly every value from 1 to 31, and no other, is the day.
    if orders == ["dmy", "ymd"] and len(np.unique(fields["dmy"][2])) >= 28:
        return ["dmy"]
    return orders


def _order_in(table: Table, name: str) -> str:
    """The order that a column shows. Empty if the order makes no difference to its dates."""
    cells = table.cells[name]
    orders = possible_orders(cells)
    if len(orders) > 1 and len(rows := _needing_an_order(cells)):
        first, *others = _fields(cells.take(rows), orders)
        if len(differing := rows[np.any([_differ(first, other) for other in others], axis=0)]):
            choices = " or ".join(f"--date_order={each} ({ORDERS[each]})" for each in orders)
            raise UserError(
                f"{table.describe_cell(name, differing[0])}, which is ambiguous: no date in that "
                f"column shows the order of day, month and year.\nPass {choices}."
            )
    return "" if len(orders) > 1 and "mdy" in orders else orders[0]


def _first_year(years: np.ndarray) -> int:
    """The start of the 100 years that are centred on these distinct years, or 0 if they are not."""
    short, full = years[years < 100], years[years >= 100]
    if len(full):
        fits = np.ptp(full) < 100
        return int((full[0] + full[-1]) // 2 - 49) if fits else 0
    # Two-digit years lie on a circle. The column starts after the widest gap, if one stands out.
    gaps = np.diff(short, prepend=short[-1] - 100)
    if len(gaps) > 1 and gaps.max() < 2 * np.sort(gaps)[-2]:
        return 0
    middle = short[gaps.argmax()] + (100 - gaps.max()) // 2
    return int(1950 + (middle - 1950) % 100 - 49)
