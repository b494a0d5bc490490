"""Working out the task from the label, and which of two values a person would call positive."""

import re

import numpy as np
import pyarrow as pa

from common.base import console
from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.reading import Table, column_name, require_columns
from common.data.tables.schema import by_frequency
from common.data.tables.targets import Classes, Label, Quantity, Target, spelled_alike

MOST_CLASSES = 1000
MOST_GRADES = 10  # So few whole numbers are taken for classes.

_YES = {"1", "+", "true", "t", "yes", "y", "positive", "pos", "good", "present"}
_YES |= {"ja", "j", "oui", "si", "sí", "sì", "sim", "tak", "да", "是", "wahr", "vrai"}
_NO = {"0", "false", "no", "n", "negative", "neg", "absent", "nein", "non", "nee", "não", "нет"}
_NOTHING = ("-", "\u2013", "\u2014", "none", "nil")  # Missing values, unless they are the "no".
_NEGATED = re.compile(r"(no|non|not|never|did not|didn't)[ _-]|<")


def infer_label(table: Table, name: str, positive: str = "", task: str = "binary") -> Target:
    require_columns(table, [name], "Name the column to predict with --label.")
    counts = _counts(table.cells[name], task)
    if len(counts) < 2:
        raise UserError(
            f"The label must have two values or more, and {name} has {len(counts)} in the training "
            f"rows{''.join(f': {value!r}' for value in counts)}. Choose another --label."
        )
    if task == "auto":
        task, why = _task(table, name, counts)
        console.say(f"The task is {task}, since {name} has {why}. --task overrules this.")
    if task == "binary":
        return _binary(name, counts, positive)
    if positive:
        raise UserError(f"--positive_label is for two classes, and this task is {task}. Drop it.")
    return _classes(table, name, counts) if task == "multiclass" else _quantity(table, name)


def _counts(cells: pa.ChunkedArray, task: str) -> dict[str, int]:
    """Each value that is not a missing one, the commonest first."""
    counted = dict(by_frequency(spelled_alike(cells)))
    values = [value for value in counted if value not in numbers.MISSING]
    if len(values) == 1:
        values += [value for value in counted if value in _NOTHING][:1]
    elif task in ("auto", "multiclass") and not set(values) <= _YES | _NO and not _numeric(values):
        values += [value for value in counted if value in ("none", "nil")]  # None, mild, severe.
    return {value: counted[value] for value in values}


def _amounts(values: list[str]) -> np.ndarray:
    readings = (numbers.read(pa.chunked_array([values]), mark) for mark in ".,")
    return max(readings, key=lambda reading: np.isfinite(reading).sum())


def _numeric(values: list[str]) -> bool:
    return bool(np.isfinite(_amounts(values)).mean() >= 0.8)


def _task(table: Table, name: str, counts: dict[str, int]) -> tuple[str, str]:
    """The task, and what shows it."""
    values = list(counts)
    if len(values) == 2:
        return "binary", "two values"
    if not _numeric(values) or numbers.are_codes(table.cells[name]):
        return "multiclass", f"{len(values):,} values that are not amounts"
    is_few = len(values) <= min(MOST_GRADES, sum(counts.values()) / 3)
    if is_few and not (_amounts(values) % 1 > 0).any():
        return "multiclass", f"only {len(values)} whole numbers"
    return "regression", f"{len(values):,} different numbers"


def _binary(name: str, counts: dict[str, int], positive: str) -> Label:
    values = list(counts)
    if len(values) != 2:
        raise UserError(
            f"The label must have two values, and {name} has {len(values):,} in the training rows: "
            f"{', '.join(map(repr, values[:6]))}.\nMerge them into two, or choose another --task."
        )
    if positive:
        positive = spelled_alike(pa.chunked_array([[positive]]))[0].as_py()
        if positive not in values:
            raise UserError(f"--positive_label must be {values[0]!r} or {values[1]!r}.")
    positive = positive or _positive(name, *values)
    share = counts[positive] / sum(counts.values())
    return Label(name, values[1 - values.index(positive)], positive, share)


def _classes(table: Table, name: str, counts: dict[str, int]) -> Classes:
    rows = sum(counts.values())
    if len(counts) > min(MOST_CLASSES, rows / 2):
        raise UserError(
            f"{name} has {len(counts):,} values in {rows:,} rows, such as {next(iter(counts))!r}. "
            f"There can be {MOST_CLASSES:,} classes, with two rows each on average.\n"
            "Merge some, or choose another --label. If they are amounts, pass --task=regression."
        )
    if rare := [value for value, count in counts.items() if count < 3]:
        console.warn(
            f"{name} has classes with only a row or two: {', '.join(map(repr, rare[:6]))}. "
            "If they are misspelled, mend them."
        )
    values = sorted(counts)
    values = [values[i] for i in np.argsort(_amounts(values), kind="stable")]
    spellings = [value for value, _ in reversed(by_frequency(table.cells[name]))]
    alike = spelled_alike(pa.chunked_array([spellings])).to_pylist()
    commonest = dict(zip(alike, spellings, strict=True))
    return Classes(name, [commonest[v] for v in values], [counts[v] / rows for v in values])


def _quantity(table: Table, name: str) -> Quantity:
    mark = table.mark_of(name)
    values = numbers.read(table.cells[name], mark or ".")
    wrong, values = numbers.strays(table.cells[name], values), values[~np.isnan(values)]
    if len(wrong) > len(values) / 4:
        raise UserError(
            f"{table.cell_in_words(name, wrong[0])}, but a regression predicts numbers.\n"
            "Mend such cells, or pass --task=multiclass."
        )
    mean, spread = float(values.mean()), float(values.std())
    if not spread:
        raise UserError(f"{name} is {mean:g} in every training row. Choose another --label.")
    skewed = bool(values.min() >= 0 and np.mean(((values - mean) / spread) ** 3) > 1)
    return Quantity(name, mean, spread, float(values.min()), float(values.max()), skewed, mark)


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
