"""Numbers that are written with a unit, as in 40 kW or EUR 12."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.data.tables import numbers
from common.data.tables.categories import by_frequency

_CURRENCIES = r"usd|eur|gbp|inr|jpy|cny|chf|cad|aud|brl|mxn|sek|nok|dkk|pln|zar|aed|rs\.?|rp|kr\.?"
_CURRENCIES += r"|(?:us|[acrs]|nz|hk)\$"
_NUMBER = r"[-+\x{2212}]?\p{Sc}? ?[.,]?\d[\d.,'\p{Zs}]*?"
_UNIT = r"[\pL°/][\pL°²³/.· ]{0,11}[23]?"
_WITH_UNIT = rf"^(?:({_CURRENCIES})\p{{Zs}}?{_NUMBER}|{_NUMBER}\p{{Zs}}?({_UNIT}))$"
# Beside bare numbers, 1.2k does not mean 1.2.
_MULTIPLIER = re.compile(r"[kmb]|mm|mn|bn|mio\.?|thousand|[mb]illion|lakhs?|lacs?|cr|crores?")


def units_in(cells: pa.ChunkedArray) -> list[tuple[str, int]]:
    """The units of these cells, in lower case and with their counts, the commonest first."""
    for needed in (r"\d", r"[^\d.,+-]"):
        cells = cells.filter(pc.match_substring_regex(cells, needed))
    if not len(cells):  # The full pattern is slow to compile, and most columns end here.
        return []
    cells = pc.utf8_lower(cells)
    cells = cells.filter(pc.match_substring_regex(cells, _WITH_UNIT))
    return by_frequency(pc.replace_substring_regex(cells, _WITH_UNIT, r"\1\2"))


def unit_of(cells: pa.ChunkedArray) -> str:
    """The unit of most cells, if nine in ten are numbers without it. No cell may be missing."""
    sample = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), 1000), dtype=int))
    unit, count = next(iter(units_in(sample)), ("", 0))
    enough = len(sample) if _MULTIPLIER.fullmatch(unit) else len(sample) / 2
    return unit if unit and count >= enough and numbers.are_most(without(sample, unit)) else ""


def without(cells: pa.ChunkedArray, unit: str) -> pa.ChunkedArray:
    """Removes the unit. A cell with another unit stays as it is, so it is not read as a number."""
    if not unit:
        return cells
    unit = rf"(?i:\Q{unit}\E)"
    return pc.replace_substring_regex(cells, rf"^{unit}\p{{Zs}}*|\p{{Zs}}*{unit}$", "")
