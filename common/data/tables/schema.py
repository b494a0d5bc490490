"""What each column of a table is, as learned from the training split, and its encoding."""

import dataclasses
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from common.base import console
from common.data.tables import dates, numbers
from common.data.tables.categories import by_frequency, category_ids
from common.data.tables.dates import Dates
from common.data.tables.reading import Table, numbers_as_trained, require_columns
from common.data.tables.targets import TARGETS, Target
from common.data.tables.words import Text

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
    dash_is_missing: bool = True  # If False, --dash must say what a dash means.
    unit: str = ""  # It may be written beside each number, as in 40 kW.

    def read(self, table: Table, name: str, warn: Callable[[str], None]) -> np.ndarray:
        table = table.without_unit(name, self.unit)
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


class FeaturesWithText(NamedTuple):
    """The `Features` of a table that has columns of text."""

    numbers: np.ndarray
    categories: np.ndarray
    words: np.ndarray  # int32 [rows, the widths of all text columns]. 0 is padding.

    def take(self, rows: np.ndarray | slice) -> "FeaturesWithText":
        return FeaturesWithText(*(values[rows] for values in self))


AnyFeatures = Features | FeaturesWithText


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
    text: dict[str, Text] = dataclasses.field(default_factory=dict)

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
            {name: Text(**column) for name, column in fields.get("text", {}).items()},
        )

    @property
    def columns(self) -> dict[str, list[str]]:
        """Each column that the model reads, and the inputs that it gives."""
        derived = {name: list(column.features.values()) for name, column in self.dates.items()}
        derived |= {name: [column.length_feature, name] for name, column in self.text.items()}
        parts = {part for each in derived.values() for part in each}
        plain = (name for name in (*self.numeric, *self.categorical) if name not in parts)
        return {name: [name] for name in plain} | derived

    def view(self, features: AnyFeatures, name: str) -> np.ndarray:
        """The values of one input in `features`. Writing to the result changes `features`."""
        if name in self.numeric:
            return features.numbers[:, list(self.numeric).index(name)]
        if name in self.categorical:
            return features.categories[:, list(self.categorical).index(name)]
        start = sum(text.width for text in list(self.text.values())[: list(self.text).index(name)])
        return features[-1][:, start : start + self.text[name].width]

    def encode(self, table: Table) -> AnyFeatures:
        """Finds the columns by name, so their order and any extra ones make no difference."""
        require_columns(table, list(self.columns))
        values = np.empty((len(table), len(self.numeric)), np.float32)
        ids = np.empty((len(table), len(self.categorical)), np.int32)
        warnings: list[str] = []
        parts: dict[str, np.ndarray] = {}
        for name, dated in self.dates.items():
            read = dict(zip(dates.PARTS, dated.read(table, name, warnings.append).T, strict=True))
            parts |= {feature: read[part] for part, feature in dated.features.items()}
        words = {}
        for name, text in self.text.items():
            words[name], parts[text.length_feature] = text.encode(table.cells[name])
        for i, (name, column) in enumerate(self.numeric.items()):
            is_part = name in parts
            values[:, i] = parts[name] if is_part else column.read(table, name, warnings.append)
        for i, (name, known) in enumerate(self.categorical.items()):
            ids[:, i] = category_ids(table.cells[name], known)
        for warning in warnings[:MAX_WARNINGS]:
            console.warn(warning)
        if len(warnings) > MAX_WARNINGS:
            console.warn(f"{len(warnings) - MAX_WARNINGS:,} more columns have such cells.")
        if words:
            return FeaturesWithText(values, ids, np.hstack(list(words.values())))
        return Features(values, ids)

    def warn_about_unknown(self, table: Table) -> None:
        if unknown := self.unknown_in_words(table):
            console.warn(f"these are new to the --init_from run and count as unknown:\n{unknown}")

    def unknown_in_words(self, table: Table) -> str:
        """Names the columns and categories of `table` that this schema lacks."""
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
            elif name in self.text:
                inputs[name] = f"text, {len(self.text[name].terms):,} words and word pairs"
            elif name in self.numeric:
                knots, unit = self.numeric[name].knots, self.numeric[name].unit
                inputs[name] = f"numeric, {knots[0]:g} to {knots[-1]:g} {unit}".rstrip()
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
