"""What each column of a table is, as learned from the training split, and its encoding."""

import dataclasses
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import console
from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.reading import Table, require_columns

MAX_DESCRIBED = 60  # Columns.
MAX_WARNINGS = 5  # About the cells of one table.
_USUAL_MARKS = {",": ".", ";": ","}  # By delimiter.


@dataclasses.dataclass(frozen=True)
class Numeric:
    knots: list[float]  # Rising: every value that occurs or, if there are many, quantiles.
    means: list[float]  # For each gap between knots, how far across it a value gets on average.
    deciles: list[float]
    decimal_mark: str | None = None  # That training saw, if any. None in a run that saved none.

    def read(self, table: Table, name: str, warn: Callable[[str], None]) -> np.ndarray:
        if self.decimal_mark is None:
            return table.numbers(name)
        span = self.knots[0], self.knots[-1]
        return numbers_as_trained(table, name, self.decimal_mark, span, warn)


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
        if len(wrong) > max(10, 9 * np.isfinite(values).sum()):
            raise table.not_a_number(name, wrong[0])
        others = f", as do {len(wrong) - 1:,} more" if len(wrong) > 1 else ""
        warn(f"{table.cell_in_words(name, wrong[0])}, not a number. It counts as missing{others}.")
    return values


def _near(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Two readings differ by a factor of 1,000, so a factor of 10 leaves no doubt."""
    least = max(low, -high, 0)
    return (least / 10 <= np.abs(values)) & (np.abs(values) <= 10 * max(-low, high))


class Features(NamedTuple):
    numbers: np.ndarray  # float32 [rows, numeric columns]. NaN is missing.
    categories: np.ndarray  # int32 [rows, categorical columns]. 0 is missing, rare or unseen.

    def take(self, rows: np.ndarray | slice) -> "Features":
        return Features(self.numbers[rows], self.categories[rows])


@dataclasses.dataclass(frozen=True)
class Label:
    name: str
    negative: str
    positive: str

    def encode(self, table: Table) -> np.ndarray:
        """0 or 1 for each row, and NaN where the label is missing."""
        require_columns(table, [self.name])
        cells = spelled_alike(table.cells[self.name])
        codes = np.asarray(pc.index_in(cells, pa.array([self.negative, self.positive])), np.float32)
        if len(wrong := np.flatnonzero(np.isnan(codes) & ~numbers.is_missing(cells))):
            raise UserError(
                f"{table.where(wrong[0])}: {self.name} is {cells[wrong[0]].as_py()!r}. "
                f"Make it {self.negative!r} or {self.positive!r}."
            )
        return codes


@dataclasses.dataclass(frozen=True)
class Schema:
    label: Label
    numeric: dict[str, Numeric]
    categorical: dict[str, list[str]]  # In lower case. The first has id 1.
    ignored: dict[str, str]  # Why.

    def dump(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @staticmethod
    def load(stored: bytes) -> "Schema":
        fields = json.loads(stored)
        numeric = {name: Numeric(**column) for name, column in fields["numeric"].items()}
        return Schema(Label(**fields["label"]), numeric, fields["categorical"], fields["ignored"])

    def encode(self, table: Table) -> Features:
        """Finds the columns by name, so their order and any extra ones make no difference."""
        require_columns(table, [*self.numeric, *self.categorical])
        values = np.empty((len(table), len(self.numeric)), np.float32)
        ids = np.empty((len(table), len(self.categorical)), np.int32)
        warnings: list[str] = []
        for i, (name, column) in enumerate(self.numeric.items()):
            values[:, i] = column.read(table, name, warnings.append)
        for i, (name, known) in enumerate(self.categorical.items()):
            ids[:, i] = _ids(table.cells[name], known)
        for warning in warnings[:MAX_WARNINGS]:
            console.warn(warning)
        if len(warnings) > MAX_WARNINGS:
            console.warn(f"the like holds for {len(warnings) - MAX_WARNINGS:,} more columns.")
        return Features(values, ids)

    def unknown_in_words(self, table: Table) -> str:
        """The columns and categories of `table` that this schema lacks, a column a line."""
        require_columns(table, list(self.categorical))
        names = {self.label.name, *self.numeric, *self.categorical, *self.ignored}
        lines = [f"  {name}: the whole column" for name in table.names if name not in names]
        for name, known in self.categorical.items():
            cells = table.cells[name]
            cells = cells.filter((_ids(cells, known) == 0) & ~numbers.is_missing(cells))
            if new := [value for value, _ in by_frequency(pc.utf8_lower(cells))]:
                more = f" and {len(new) - 10:,} more" if len(new) > 10 else ""
                lines.append(f"  {name}: {', '.join(map(repr, new[:10]))}{more}")
        return _shortened(lines)

    def describe(self) -> str:
        positive, negative = repr(self.label.positive), repr(self.label.negative)
        label = f"the label: {positive} against {negative}, so the positive label is {positive}"
        inputs = {
            name: f"numeric, {column.knots[0]:g} to {column.knots[-1]:g}"
            for name, column in self.numeric.items()
        }
        inputs |= {name: f"categorical, {len(v):,} values" for name, v in self.categorical.items()}
        ignored = {name: f"ignored: {why}" for name, why in self.ignored.items()}
        groups = [group for group in ({self.label.name: label}, inputs, ignored) if group]
        width = max(len(name) for group in groups for name in group)
        lines = ([f"  {name:{width}}  {line}" for name, line in g.items()] for g in groups)
        return "\n".join(map(_shortened, lines))


def _shortened(lines: list[str]) -> str:
    more = len(lines) - MAX_DESCRIBED
    rest = [f"  and {console.count(more, 'more column')}"] if more > 0 else []
    return "\n".join(lines[:MAX_DESCRIBED] + rest)


def by_frequency(cells: pa.ChunkedArray) -> list[tuple[str, int]]:
    counts = [(row["values"], row["counts"]) for row in pc.value_counts(cells).to_pylist()]
    return sorted(counts, key=lambda pair: (-pair[1], pair[0]))


def _ids(cells: pa.ChunkedArray, known: list[str]) -> np.ndarray:
    """From 1, and 0 for any other value. An accent or a space may be typed in another way."""
    cells, vocabulary = pc.utf8_lower(cells), pa.array(known, pa.string())
    found = pc.index_in(cells, vocabulary)
    if found.null_count:
        plain = (pc.utf8_normalize(words, "NFKD") for words in (cells, vocabulary))
        found = pc.coalesce(found, pc.index_in(*plain))
    return np.asarray(found.fill_null(-1)) + 1


def spelled_alike(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """`>50K.` is `>50k`, and `1.0` is `1`."""
    return pc.replace_substring_regex(pc.utf8_lower(labels), r"(.)(\.|[.,]0{1,2})$", r"\1")
