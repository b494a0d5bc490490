"""The names of columns, which ignore case and punctuation unless that would make two alike."""

import collections
import re
from collections.abc import Container, Sequence

from common.base.errors import UserError

MAX_COLUMNS = 2000

_SIGNS = {"%": "percent", "#": "number", "$": "dollars", "€": "euros", "£": "pounds", "/": "per"}
_SIGNS |= {"+": "plus", "<": "under", ">": "over", "*": "star", "?": "question", "°": "degrees"}


def column_name(header: str, present: Container[str] = ()) -> str:
    """`Hours-per-Week` is `hours_per_week`. `Goals %` is `goals_percent` if that is `present`."""
    return spelled if (spelled := _with_signs(header)) in present else _without_signs(header)


def names_in(listed: str, present: Container[str] = ()) -> list[str]:
    """The column names in a comma-separated flag."""
    return [column_name(name, present) for name in listed.split(",") if name.strip()]


def names_of(header: Sequence[str], path: str) -> list[str]:
    """The column names for a header. Signs are spelled out only where two names would be alike."""
    if len(header) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(header):,} columns. Keep at most {MAX_COLUMNS:,}.")
    uses = collections.Counter(map(_without_signs, header))
    names = [
        (_with_signs(cell) if uses[_without_signs(cell)] > 1 else _without_signs(cell))
        or f"column_{i}"
        for i, cell in enumerate(header, 1)
    ]
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise UserError(f"{path} has {count} columns named {name}. Give each its own name.")
    return names


def _without_signs(header: str) -> str:
    return re.sub(r"[\W_]+", "_", header.lower()).strip("_")


def _with_signs(header: str) -> str:
    header = re.sub(r"-(?=\W*$)", " minus ", header)
    return _without_signs("".join(f" {_SIGNS[c]} " if c in _SIGNS else c for c in header))
