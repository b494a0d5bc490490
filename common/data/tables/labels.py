"""A label's two values, and which of them a person would call positive."""

import re

import numpy as np
import pyarrow as pa

from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.reading import Table, column_name, require_columns
from common.data.tables.schema import Label, by_frequency, spelled_alike

_YES = {"1", "+", "true", "t", "yes", "y", "positive", "pos", "good", "present"}
_YES |= {"ja", "j", "oui", "si", "sí", "sì", "sim", "tak", "да", "是", "wahr", "vrai"}
_NO = {"0", "false", "no", "n", "negative", "neg", "absent", "nein", "non", "nee", "não", "нет"}
_NOTHING = ("-", "\u2013", "\u2014", "none", "nil")  # Missing values, unless they are the "no".
_NEGATED = re.compile(r"(no|non|not|never|did not|didn't)[ _-]|<")


def infer_label(table: Table, name: str, positive: str = "") -> Label:
    require_columns(table, [name], "Name the column to predict with --label.")
    cells = spelled_alike(table.cells[name])
    counted = [value for value, _ in by_frequency(cells)]
    values = [value for value in counted if value not in numbers.MISSING]
    if len(values) == 1:
        values += [value for value in counted if value in _NOTHING][:1]
    if len(values) != 2:
        raise UserError(
            f"The label must have two values, and {name} has {len(values):,} in the training rows: "
            f"{', '.join(map(repr, values[:6]))}.\nMerge them into two, or choose another --label."
        )
    if positive:
        positive = spelled_alike(pa.chunked_array([[positive]]))[0].as_py()
        if positive not in values:
            raise UserError(f"--positive_label must be {values[0]!r} or {values[1]!r}.")
    positive = positive or _positive(name, *values)
    return Label(name, values[1 - values.index(positive)], positive)


def _positive(name: str, common: str, rare: str) -> str:
    """The greater of two numbers; or the value that says yes; or else the rarer."""
    amounts = numbers.parse(pa.chunked_array([[common, rare]]), ".")
    if np.isfinite(amounts).all():
        return common if amounts[0] > amounts[1] else rare
    return common if _assent(common, rare, name) > _assent(rare, common, name) else rare


def _assent(value: str, other: str, name: str) -> int:
    """1 for a yes, -1 for a no, and 0 for a value that is neither."""
    negations = [prefix + other for prefix in ("un", "in", "non", "not", "dis")]
    if value in (*_NO, *_NOTHING, *negations) or _NEGATED.match(value):
        return -1
    return int(value in _YES or value.startswith(">") or name in _names_for(value))


def _names_for(value: str) -> list[str]:
    """A column called `approved` or `is_approved` asks whether it is `approved`."""
    return [prefix + column_name(value) for prefix in ("", "is_", "has_", "was_")]
