"""Tables of runs."""

from collections.abc import Iterable, Mapping, Sequence

from common.base import console


def formatted(lines: Iterable[Sequence[object]]) -> str:
    return console.aligned([list(map(_cell, line)) for line in lines])


def _cell(value: object) -> str:
    return "-" if value is None else console.printable(" ".join(str(value).split())) or "''"


def score(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:.4f}" if isinstance(value, float) and abs(value) >= 0.01 else f"{value:.4g}"


def keys_of(tables: Iterable[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(key for table in tables for key in table))


def differing(tables: Sequence[Mapping[str, object]]) -> list[str]:
    """The keys that do not have the same value in all the tables."""
    return [k for k in keys_of(tables) if any(t.get(k) != tables[0].get(k) for t in tables)]
