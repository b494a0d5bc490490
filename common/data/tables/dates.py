"""Dates and times as people spell them, and the numbers that a model gets from them.

A date is rewritten by regular expressions, which Arrow and TensorFlow both run with RE2. So an
exported model, which can call no library of dates, reads a date just as training did.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import console
from common.base.backend import tf
from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.reading import Table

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
_YEAR, _ANY_YEAR, _SMALL = r"((?:1[6-9]|2[01])\d\d)", r"((?:1[6-9]|2[01])?\d\d)", r"(\d\d?)"
_ZONE = r"(?: ?(?:z|utc|gmt|[a-z]{2,3}t|me[sz]+|uhr)\b)?(?: ?[+-]\d\d(?::?\d\d)?)?"
_CLOCK = r"(\d\d?):(\d\d)(?::(\d\d))?(?:[.,]\d+)? ?(?:([ap])\.? ?m\.?)?"


def _rules(order: str) -> list[tuple[str, str]]:
    """These turn a date in lower case into `year month day hour minute second afternoon`."""
    first_or_second = {
        "mdy": (rf"^{_SMALL} {_SMALL} {_ANY_YEAR}\|", r"=\3 \1 \2 "),
        "dmy": (rf"^{_SMALL} {_SMALL} {_ANY_YEAR}\|", r"=\3 \2 \1 "),
        "ymd": (rf"^(\d\d) {_SMALL} {_SMALL}\|", r"=\1 \2 \3 "),
    }
    return [
        (r"[|=#]", "?"),  # These are marks of the rules below.
        (r"[\s\p{Zs}]+", " "),
        (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[., ]+", ""),
        (r"(\d)(st|nd|rd|th|er)\b", r"\1"),
        (r" (of|de|at|um|à) ", " "),
        # The time goes behind a bar. Its zone is dropped: the hour is that on the writer's clock.
        (r"(^| )(\d\d?) ?([ap]\.?m)\b", r"\1\2:00\3"),
        (r"(^| )(\d\d?)h(\d\d)$", r"\1\2:\3"),
        (rf"^(.*?)(?:^|[ t:]){_CLOCK}{_ZONE}(.*)$", r"\1 \6|\2 \3 0\4 x\5"),
        (r"^([^|]+)$", r"\1|0 0 0 x"),
        (r"\|12( \d+ \d+ x[ap])$", r"|0\1"),
        (r"(\|(0?\d|1[01]) \d+ \d+ )xp$", r"\1 1"),
        (r"x[ap]?$", "0"),
        *(
            (rf"(^|\PL)({names})([^\pL|].*\||\|)", rf"\1 #{i} \3")
            for i, names in enumerate(_MONTHS, 1)
        ),
        (r"[-/., '年月日]+", " "),
        (r"^ | ?(\|)", r"\1"),
        # A date that is understood starts with an equals sign.
        (rf"^{_YEAR} #?{_SMALL} {_SMALL}\|", r"=\1 \2 \3 "),
        (r"^((?:19|20)\d\d)(\d\d)(\d\d)\|", r"=\1 \2 \3 "),
        (rf"^{_SMALL} #(\d+) {_ANY_YEAR}\|", r"=\3 \2 \1 "),
        (rf"^#(\d+) {_SMALL} {_ANY_YEAR}\|", r"=\3 \1 \2 "),
        first_or_second[order],
        (rf"^{_YEAR} #?{_SMALL}\|", r"=\1 \2 1 "),
        (rf"^{_SMALL} {_YEAR}\|", r"=\2 \1 1 "),
        (rf"^#(\d+) {_ANY_YEAR}\|", r"=\2 \1 1 "),
        (r"^\|", "=1970 1 1 "),
        (r"^=([0-3]\d) ", r"=20\1 "),
        (r"^=(\d\d) ", r"=19\1 "),
        (r"^([^=].*)?$", "0 0 0 0 0 0 0"),
        ("^=", ""),
    ]


def _calendar(fields: Sequence[Array]) -> tuple[list[Array], Array]:
    """The `PARTS`, and whether there is such a date."""
    year, month, day, hour, minute, second, afternoon = fields

    def days_until(year: Array, month: Array | int) -> Array:
        """From 1970 to the month's start. Years are counted from March, to end on the leap day."""
        year, month = year + (month - 3) // 12, (month - 3) % 12
        leap_days = year // 4 - year // 100 + year // 400
        return 365 * year + leap_days + (153 * month + 2) // 5 - 719_468

    days = days_until(year, month) + day - 1
    hours = hour + 12 * afternoon + minute / 60 + second / 3600
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (days < days_until(year, month + 1))
    exists &= (hours <= 24) & (minute < 60) & (second <= 60)
    return [days + hours / 24, days - days_until(year, 1) + 1, (days + 3) % 7 + 1, hours], exists


def parse(cells: pa.ChunkedArray, order: str) -> np.ndarray:
    """The `PARTS` of each cell, [rows, 4]. NaN for a cell that is no date in this order."""
    distinct = pc.unique(cells)
    text = pc.utf8_lower(distinct)
    for pattern, replacement in _rules(order):
        text = pc.replace_substring_regex(text, pattern, replacement)
    fields = pc.list_flatten(pc.split_pattern(text, " ")).cast(pa.float64())
    parts, exists = _calendar(list(np.asarray(fields).reshape(-1, 7).T))
    values = np.where(exists[:, None], np.stack(parts, axis=1), np.nan)
    return values[np.asarray(pc.index_in(cells, distinct))]


def parse_in_graph(cells: tf.Tensor, order: str) -> tf.Tensor:
    """`parse`, for an exported model."""
    text = tf.strings.lower(tf.strings.strip(cells), "utf-8")
    for pattern, replacement in _rules(order):
        text = tf.strings.regex_replace(text, pattern, replacement)
    fields = tf.strings.to_number(tf.strings.split(text).values, tf.float64)
    parts, exists = _calendar(tf.unstack(tf.reshape(fields, [-1, 7]), axis=1))
    return tf.where(exists[:, None], tf.cast(tf.stack(parts, axis=1), tf.float32), np.nan)


def _count(cells: pa.ChunkedArray, order: str) -> int:
    return int(np.isfinite(parse(cells, order)[:, 0]).sum())


def are_dates(cells: pa.ChunkedArray) -> bool:
    """Nine in ten of `cells`, none of which is missing, are dates. 2020.1 is a number."""
    sample = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), 200), dtype=int))
    if not pc.any(pc.match_substring_regex(sample, r"\d\D.*\d|\d{4}|\D\d\d|\d ?[apAP]")).as_py():
        return False
    if numbers.are_most(sample):
        compact = pc.all(pc.match_substring_regex(sample, r"^\d{8}$")).as_py()
        return compact and _count(sample, "ymd") == len(sample)
    return any(_count(sample, order) >= 0.9 * len(sample) for order in ORDERS)


def order_of(table: Table, name: str) -> str:
    """The order of day and month in a column. With a warning, if nothing in it shows that."""
    if table.date_order:
        return table.date_order
    cells = table.cells[name]
    cells = cells.filter(pc.match_substring_regex(cells, r"(^|\s)\d\d?[-/. ]+\d\d?[-/. ]+\d\d"))
    if not len(cells):
        return "mdy"
    counts = {order: _count(cells, order) for order in ORDERS}
    fitting = [order for order in ORDERS if counts[order] == max(counts.values())]
    example = cells[0].as_py()
    european = "/" not in example or table.delimiter == ";"
    order = "dmy" if european and "dmy" in fitting else fitting[0]
    if others := [f"--date_order={other}" for other in fitting if other != order]:
        console.warn(
            f"{name} has dates such as {example[:40]!r}, which are ambiguous: the day cannot be "
            f"told from the {'month' if {'mdy', 'dmy'} <= set(fitting) else 'year'}. They are "
            f"read {ORDERS[order]}. If that is wrong, pass {' or '.join(others)}."
        )
    return order


@dataclasses.dataclass(frozen=True)
class Dates:
    """A column of dates."""

    order: str
    features: dict[str, str]  # The name of each part that is an input.

    def read(self, table: Table, name: str, warn: Callable[[str], None]) -> np.ndarray:
        """The `PARTS`, [rows, 4]."""
        cells, order = table.cells[name], table.date_order or self.order
        values = parse(cells, order)
        if not len(wrong := numbers.strays(cells, values[:, 0])):
            return values
        for other in {"mdy", "dmy"} - {order}:
            if len(fits := wrong[np.isfinite(parse(cells.take(wrong), other)[:, 0])]):
                raise UserError(
                    f"{table.cell_in_words(name, fits[0])}, but its dates are read "
                    f"{ORDERS[order]}.\nIf this file has them all {ORDERS[other]}, pass "
                    f"--date_order={other}. If not, write them all one way."
                )
        if numbers.are_too_many(wrong, values[:, 0]):
            raise UserError(
                f"{table.cell_in_words(name, wrong[0])}, not a date. Write it as in 2024-12-31."
            )
        warn(table.strays_in_words(name, wrong, "a date"))
        return values
