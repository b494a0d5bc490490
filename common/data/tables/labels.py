"""Infers the task from the label, and which of two classes a person would call positive."""

import dataclasses
import re

import numpy as np
import pyarrow as pa

from common.base import console
from common.base.errors import UserError
from common.data.tables import numbers, units
from common.data.tables.categories import by_frequency
from common.data.tables.names import column_name
from common.data.tables.reading import Table, require_columns
from common.data.tables.targets import Classes, Label, Quantity, Target, spelled_alike

MAX_CLASSES = 1000
MAX_WHOLE_NUMBER_CLASSES = 10  # A label with more different numbers is a regression target.

_YES = {"1", "+", "true", "t", "yes", "y", "positive", "pos", "good", "present"}
_YES |= {"ja", "j", "oui", "si", "sí", "sì", "sim", "tak", "да", "是", "wahr", "vrai"}
_NO = {"0", "false", "no", "n", "negative", "neg", "absent", "nein", "non", "nee", "não", "нет"}
_NOTHING = ("-", "\u2013", "\u2014", "none", "nil")  # Missing values, unless they are the "no".
_NEGATED = re.compile(r"(no|non|not|never|did not|didn't)[ _-]|<")


def infer_label(table: Table, name: str, positive: str, task: str, na_label: str) -> Target:
    require_columns(table, [name], "Name the column to predict with --label.")
    values, unit = _present(_frequencies(table, name)), ""
    if task == "regression" or (task == "auto" and len(values) > MAX_WHOLE_NUMBER_CLASSES):
        unit = units.unit_of(pa.chunked_array([values], pa.string()))
        table = table.without_unit(name, unit)
        values = _present(_frequencies(table, name)) if unit else values
    if len(values) > 1 and _numeric(values) and na_label != "class":
        table.refuse_ambiguous_dashes(name)
        table = dataclasses.replace(table, cells=pa.table({name: table.number_cells(name)}))
    counts = _counts(table, name, task, na_label)
    if len(counts) < 2:
        raise UserError(
            f"The label must have two values or more, and {name} has {len(counts)} in the training "
            f"rows{''.join(f': {value!r}' for value in counts)}. Choose another --label."
        )
    if task == "auto":
        task, why = _task(table, name, counts)
        console.say(f"The task is {task}, since {name} has {why}. --task overrides this.")
    if task == "binary":
        label, spellings = _binary(name, counts, positive), _commonest_spellings(table, name)
        classes = [spellings[label.negative], spellings[label.positive]]
        return dataclasses.replace(label, spellings=classes)
    if positive:
        raise UserError(f"--positive_label is for two classes, and this task is {task}. Drop it.")
    if task == "multiclass":
        return _classes(table, name, counts)
    return dataclasses.replace(_quantity(table, name), unit=unit)


def _frequencies(table: Table, name: str) -> dict[str, int]:
    return dict(by_frequency(spelled_alike(table.cells[name])))


def _present(counts: dict[str, int]) -> list[str]:
    values = pa.chunked_array([list(counts)], pa.string())
    return values.filter(~numbers.is_missing(values)).to_pylist()


def _counts(table: Table, name: str, task: str, na_label: str) -> dict[str, int]:
    """Counts the rows with each label, apart from the values that stand for a missing label."""
    counted = _frequencies(table, name)
    values = _present(counted)
    unclear = [v for v in counted if v in numbers.MISSING_OR_CLASS or v in numbers.DASHES]
    if na_label != "auto":
        values += unclear if na_label == "class" else []
    elif len(values) == 1 and (nothing := [value for value in unclear if value in _NOTHING]):
        values += nothing[:1]
    elif len(values) == 1 or (task in ("auto", "multiclass") and _may_have_more_classes(values)):
        values += [value for value in unclear if value in ("none", "nil")]  # None, mild, severe.
        if unclear := [value for value in unclear if value not in values]:
            row = spelled_alike(table.cells[name]).index(unclear[0]).as_py()
            raise UserError(
                f"{table.describe_cell(name, row)}, which can be a class or a missing label.\n"
                "Pass --na_label=class to predict it, or --na_label=missing to skip such rows."
            )
    return {value: counted[value] for value in values}


def _may_have_more_classes(values: list[str]) -> bool:
    """Beside numbers, or beside yes and no, a word such as NA is a missing label."""
    is_yes_or_no = set(values) <= (_YES | _NO) - {"+"}
    return not is_yes_or_no and not _numeric(values)


def _as_numbers(values: list[str]) -> np.ndarray:
    readings = (numbers.read(pa.chunked_array([values]), separator) for separator in ".,")
    return max(readings, key=lambda reading: np.isfinite(reading).sum())


def _numeric(values: list[str]) -> bool:
    return bool(np.isfinite(_as_numbers(values)).mean() >= 0.8)


def _task(table: Table, name: str, counts: dict[str, int]) -> tuple[str, str]:
    """The task, and the reason for it."""
    values = list(counts)
    if len(values) == 2:
        return "binary", "two values"
    if not _numeric(values) or numbers.are_codes(table.cells[name]):
        return "multiclass", f"{len(values):,} values that are not numbers"
    is_few = len(values) <= min(MAX_WHOLE_NUMBER_CLASSES, sum(counts.values()) / 3)
    if is_few and not (_as_numbers(values) % 1 > 0).any():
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
    if len(counts) > min(MAX_CLASSES, rows / 2):
        raise UserError(
            f"{name} has {len(counts):,} values in {rows:,} rows, such as {next(iter(counts))!r}. "
            f"The limit is {MAX_CLASSES:,} classes, with two rows each on average.\n"
            "Merge some, or choose another --label. If they are numbers, pass --task=regression."
        )
    if rare := [value for value, count in counts.items() if count < 3]:
        console.warn(
            f"{name} has classes with only a row or two: {', '.join(map(repr, rare[:6]))}. "
            "If they are misspelled, correct them."
        )
    values = sorted(counts)
    values = [values[i] for i in np.argsort(_as_numbers(values), kind="stable")]
    commonest = _commonest_spellings(table, name)
    return Classes(name, [commonest[v] for v in values], [counts[v] / rows for v in values])


def _commonest_spellings(table: Table, name: str) -> dict[str, str]:
    spellings = [value for value, _ in reversed(by_frequency(table.cells[name]))]
    alike = spelled_alike(pa.chunked_array([spellings])).to_pylist()
    return dict(zip(alike, spellings, strict=True))


def _quantity(table: Table, name: str) -> Quantity:
    separator = table.separator_of(name)
    values = numbers.read(table.cells[name], separator or ".")
    wrong, values = numbers.unreadable(table.cells[name], values), values[~np.isnan(values)]
    if len(wrong) > len(values) / 4:
        raise UserError(
            f"{table.describe_cell(name, wrong[0])}, but a regression predicts numbers.\n"
            "Correct such cells, or pass --task=multiclass."
        )
    mean, spread = float(values.mean()), float(values.std())
    if not spread:
        raise UserError(f"{name} is {mean:g} in every training row. Choose another --label.")
    skewed = bool(values.min() >= 0 and np.mean(((values - mean) / spread) ** 3) > 1)
    return Quantity(name, mean, spread, float(values.min()), float(values.max()), skewed, separator)


def _positive(name: str, common: str, rare: str) -> str:
    """The greater of two numbers; or the value that says yes; or else the rarer."""
    values = numbers.parse(pa.chunked_array([[common, rare]]), ".")
    if np.isfinite(values).all():
        return common if values[0] > values[1] else rare
    return common if _polarity(common, rare, name) > _polarity(rare, common, name) else rare


def _polarity(value: str, other: str, name: str) -> int:
    """1 for a yes, -1 for a no, and 0 for a value that is neither."""
    negations = [prefix + other for prefix in ("un", "in", "non", "not", "dis")]
    if value in (*_NO, *_NOTHING, *negations) or _NEGATED.match(value):
        return -1
    return int(value in _YES or value.startswith(">") or name in _names_for(value))


def _names_for(value: str) -> list[str]:
    """A column called `approved` or `is_approved` asks whether it is `approved`."""
    return [prefix + column_name(value) for prefix in ("", "is_", "has_", "was_")]
