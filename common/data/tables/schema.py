"""What each column of a table is, as learned from the training split, and its encoding."""

import dataclasses
import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.reading import Table, require_columns


@dataclasses.dataclass(frozen=True)
class Numeric:
    knots: list[float]  # Rising: every value that occurs or, if there are many, quantiles.
    means: list[float]  # For each gap between knots, how far across it a value gets on average.
    deciles: list[float]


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
        for i, name in enumerate(self.numeric):
            values[:, i] = table.numbers(name)
        for i, (name, known) in enumerate(self.categorical.items()):
            found = pc.index_in(pc.utf8_lower(table.cells[name]), pa.array(known, pa.string()))
            ids[:, i] = np.asarray(found.fill_null(-1)) + 1
        return Features(values, ids)

    def describe(self) -> str:
        label = self.label
        lines = {label.name: f"the label: {label.positive!r} against {label.negative!r}"}
        for name, column in self.numeric.items():
            lines[name] = f"numeric, {column.knots[0]:g} to {column.knots[-1]:g}"
        lines |= {name: f"categorical, {len(v):,} values" for name, v in self.categorical.items()}
        lines |= {name: f"ignored: {why}" for name, why in self.ignored.items()}
        width = max(map(len, lines))
        return "\n".join(f"  {name:{width}}  {line}" for name, line in lines.items())


def spelled_alike(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """`>50K.` is `>50k`, and `1.0` is `1`."""
    return pc.replace_substring_regex(pc.utf8_lower(labels), r"(.)(\.|[.,]0{1,2})$", r"\1")
