"""What each column of a table is, as learned from the training split, and its encoding."""

import dataclasses
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import console
from common.data.tables import dates, numbers
from common.data.tables.dates import Dates
from common.data.tables.reading import Table, numbers_as_trained, require_columns
from common.data.tables.targets import TARGETS, Target

MAX_DESCRIBED = 60  # Columns.
MAX_WARNINGS = 5  # Per table.


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A numeric input. The defaults are those of a stored schema that lacks the field."""

    knots: list[float]  # Ascending: every value that occurs or, if there are many, quantiles.
    means: list[float]  # For each gap between knots, the mean share of it that a value has passed.
    deciles: list[float]
    decimal_mark: str | None = None  # The separator in training, if any. None: infer it per file.
    # For each gap, how much a smooth transform of the number, with variance 1, rises across it.
    rises: list[float] = dataclasses.field(default_factory=list)
    dash_is_missing: bool = True  # If not, --dash must say what a dash means.

    def read(self, table: Table, name: str, warn: Callable[[str], None]) -> np.ndarray:
        if not self.dash_is_missing:
            table.refuse_ambiguous_dashes(name)
        if self.decimal_mark is None:
            return table.numbers(name)
        span = self.knots[0], self.knots[-1]
        return numbers_as_trained(table, name, self.decimal_mark, span, warn)


class Features(NamedTuple):
    numbers: np.ndarray  # float32 [rows, numeric columns]. NaN is missing.
    categories: np.ndarray  # int32 [rows, categorical columns]. 0 is missing, rare or unseen.

    def take(self, rows: np.ndarray | slice) -> "Features":
        return Features(self.numbers[rows], self.categories[rows])


@dataclasses.dataclass(frozen=True)
class Schema:
    label: Target
    numeric: dict[str, Numeric]  # The parts of dates are among them.
    categorical: dict[str, list[str]]  # In lower case. The first has id 1.
    ignored: dict[str, str]  # The reason for each column.
    dates: dict[str, Dates] = dataclasses.field(default_factory=dict)
    # A few typical encoded values of each input that explanations consider.
    typical: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    rows: int = 0  # The number of training rows. 0 if it is unknown.

    def dump(self) -> bytes:
        return json.dumps({"task": self.label.task, **dataclasses.asdict(self)}).encode()

    @staticmethod
    def load(stored: bytes) -> "Schema":
        fields = json.loads(stored)
        return Schema(
            TARGETS[fields.get("task", "binary")](**fields["label"]),
            {name: Numeric(**column) for name, column in fields["numeric"].items()},
            fields["categorical"],
            fields["ignored"],
            {name: Dates(**column) for name, column in fields.get("dates", {}).items()},
            fields.get("typical", {}),
            fields.get("rows", 0),
        )

    @property
    def columns(self) -> dict[str, list[str]]:
        """Each column that the model reads, and the inputs that it gives."""
        dated = {name: list(column.features.values()) for name, column in self.dates.items()}
        parts = {part for each in dated.values() for part in each}
        plain = (name for name in (*self.numeric, *self.categorical) if name not in parts)
        return {name: [name] for name in plain} | dated

    def encode(self, table: Table) -> Features:
        """Finds the columns by name, so their order and any extra ones make no difference."""
        require_columns(table, list(self.columns))
        values = np.empty((len(table), len(self.numeric)), np.float32)
        ids = np.empty((len(table), len(self.categorical)), np.int32)
        warnings: list[str] = []
        parts: dict[str, np.ndarray] = {}
        for name, dated in self.dates.items():
            read = dict(zip(dates.PARTS, dated.read(table, name, warnings.append).T, strict=True))
            parts |= {feature: read[part] for part, feature in dated.features.items()}
        for i, (name, column) in enumerate(self.numeric.items()):
            is_part = name in parts
            values[:, i] = parts[name] if is_part else column.read(table, name, warnings.append)
        for i, (name, known) in enumerate(self.categorical.items()):
            ids[:, i] = category_ids(table.cells[name], known)
        for warning in warnings[:MAX_WARNINGS]:
            console.warn(warning)
        if len(warnings) > MAX_WARNINGS:
            console.warn(f"{len(warnings) - MAX_WARNINGS:,} more columns have such cells.")
        return Features(values, ids)

    def unknown_in_words(self, table: Table) -> str:
        """The columns and categories of `table` that this schema lacks, one column per line."""
        require_columns(table, list(self.categorical))
        names = {self.label.name, *self.columns, *self.ignored}
        lines = [f"  {name}: the whole column" for name in table.names if name not in names]
        for name, known in self.categorical.items():
            cells = table.cells[name]
            cells = cells.filter((category_ids(cells, known) == 0) & ~numbers.is_missing(cells))
            if new := [value for value, _ in by_frequency(pc.utf8_lower(cells))]:
                more = f" and {len(new) - 10:,} more" if len(new) > 10 else ""
                lines.append(f"  {name}: {', '.join(map(repr, new[:10]))}{more}")
        return _shortened(lines)

    def describe(self) -> str:
        label, inputs = self.label.describe(), {}
        for name, features in self.columns.items():
            if name in self.dates:
                inputs[name] = f"dates, as {', '.join(features)}"
            elif name in self.numeric:
                knots = self.numeric[name].knots
                inputs[name] = f"numeric, {knots[0]:g} to {knots[-1]:g}"
            else:
                inputs[name] = f"categorical, {len(self.categorical[name]):,} values"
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


def category_ids(cells: pa.ChunkedArray, known: list[str]) -> np.ndarray:
    """Ids from 1, and 0 for an unknown value. Unicode forms of one text are one category."""
    cells, vocabulary = pc.utf8_lower(cells), pa.array(known, pa.string())
    found = pc.index_in(cells, vocabulary)
    if found.null_count:
        plain = (pc.utf8_normalize(words, "NFKD") for words in (cells, vocabulary))
        found = pc.coalesce(found, pc.index_in(*plain))
    return np.asarray(found.fill_null(-1)) + 1
