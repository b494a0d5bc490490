"""Reading numbers with the decimal mark that training saw."""

from collections.abc import Callable

import numpy as np

from common.base import console
from common.data.tables import numbers
from common.data.tables.reading import Table

_USUAL_MARKS = {",": ".", ";": ","}  # By delimiter.


def numbers_as_trained(
    table: Table,
    name: str,
    saved_mark: str,
    span: tuple[float, float] = (-np.inf, np.inf),
    warn: Callable[[str], None] = console.warn,
) -> np.ndarray:
    """A column's values, each of which is the same whatever rows stand beside it.

    12,5 and 12.5 can be read only one way, and 1,234 is read with the saved mark. But a file whose
    delimiter does not go with that mark may come from another country. There the other reading
    is taken if it alone lies in `span`, the values that training saw.
    """
    cells, usual = table.cells[name], _USUAL_MARKS.get(table.delimiter)
    mark = table.decimal_mark or saved_mark or usual or "."
    values = numbers.read(cells, mark)
    foreign = not table.decimal_mark and saved_mark != usual
    if foreign or len(numbers.strays(cells, values)):
        other = numbers.read(cells, numbers.OTHER_MARK[mark])
        fits, other_fits = (_near(reading, *span) & foreign for reading in (values, other))
        switched = np.isfinite(other) & (np.isnan(values) | (other_fits & ~fits))
        doubtful = np.flatnonzero((np.abs(values - other) > 0) & (fits == other_fits))
        if switched.any() and len(doubtful) and not table.decimal_mark:
            warn(
                f"{table.cell_in_words(name, doubtful[0])}, read as {values[doubtful[0]]:g}, but "
                "other rows have another decimal mark. --decimal_mark says which this file has."
            )
        values = np.where(switched, other, values)
    if len(wrong := numbers.strays(cells, values)):
        if numbers.are_too_many(wrong, values):
            raise table.not_a_number(name, wrong[0])
        warn(table.strays_in_words(name, wrong, "a number"))
    return values


def _near(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Two readings differ by a factor of 1,000, so a factor of 10 leaves no doubt."""
    least = max(low, -high, 0)
    return (least / 10 <= np.abs(values)) & (np.abs(values) <= 10 * max(-low, high))
