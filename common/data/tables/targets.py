"""The three kinds of label: binary, multiclass and regression.

A model's answer for a row is the probability of the positive class, the probability of each
class, or a number. `guess` is the answer of a model that sees no input.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import console
from common.base.errors import UserError
from common.data.tables import numbers
from common.data.tables.categories import category_ids
from common.data.tables.reading import Table, numbers_as_trained, require_columns

Warn = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Label:
    task: ClassVar[str] = "binary"
    name: str
    negative: str
    positive: str
    guess: float | None = None  # The share of positive rows. None if it is unknown.
    spellings: list[str] = dataclasses.field(default_factory=list)  # As the table has them.

    @property
    def classes(self) -> list[str]:
        return self.spellings or [self.negative, self.positive]

    def encode(self, table: Table, warn: Warn = console.warn) -> np.ndarray:
        """0 or 1 for each row, and NaN where the label is missing."""
        cells, codes = _class_indices(table, self.name, [self.negative, self.positive])
        if len(wrong := np.flatnonzero(np.isnan(codes) & ~numbers.is_missing(cells))):
            raise UserError(
                f"{table.where(wrong[0])}: {self.name} is {cells[wrong[0]].as_py()!r}. "
                f"Make it {self.negative!r} or {self.positive!r}."
            )
        return codes

    def describe(self) -> str:
        positive, negative = repr(self.positive), repr(self.negative)
        return f"the label: {positive} against {negative}, so the positive label is {positive}"

    def columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        """What --mode=predict adds to the rows."""
        return {"probability": answers}


@dataclasses.dataclass(frozen=True)
class Classes:
    task: ClassVar[str] = "multiclass"
    name: str
    values: list[str]  # Each in its commonest spelling.
    guess: list[float]  # Their shares of the rows.

    def encode(self, table: Table, warn: Warn = console.warn) -> np.ndarray:
        """Each row's class from 0; -1 for one that training never saw; and NaN for none."""
        known = spelled_alike(pa.chunked_array([self.values])).to_pylist()
        cells, codes = _class_indices(table, self.name, known)
        if len(new := numbers.unreadable(cells, codes)):
            codes[new] = -1
            warn(
                f"{table.describe_cell(self.name, new[0])}, a class that training never saw. "
                f"The score counts {console.count(len(new), 'such row')} as wrong."
            )
        return codes

    def describe(self) -> str:
        listed = ", ".join(map(repr, self.values[:10])) + (", ..." if self.values[10:] else "")
        return f"the label: one of {len(self.values):,} classes, {listed}"

    def columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        best = np.array(self.values, object)[answers.argmax(axis=1)]
        each = {f"probability_{value}": answers[:, i] for i, value in enumerate(self.values)}
        return {"prediction": best, "probability": answers.max(axis=1), **each}


@dataclasses.dataclass(frozen=True)
class Quantity:
    task: ClassVar[str] = "regression"
    name: str
    guess: float  # The mean.
    spread: float  # The standard deviation.
    low: float
    high: float
    skewed: bool  # Never negative, and with a long tail.
    decimal_mark: str
    unit: str = ""

    @property
    def floor(self) -> float:
        """The lowest prediction. A label that was never negative is not predicted to be."""
        return 0.0 if self.low >= 0 else -np.inf

    @property
    def log_spread(self) -> float:
        """Roughly the standard deviation of a skewed label's logarithm."""
        return min(self.spread / self.guess, 1.0)

    def encode(self, table: Table, warn: Warn = console.warn) -> np.ndarray:
        require_columns(table, [self.name])
        table = table.without_unit(self.name, self.unit)
        table.refuse_ambiguous_dashes(self.name)
        span = self.low, self.high
        values = numbers_as_trained(table, self.name, self.decimal_mark, span, warn)
        return values.astype(np.float32)

    def describe(self) -> str:
        shape = ", skewed" if self.skewed else ""
        return f"the label: a number from {self.low:g} to {self.high:g}{shape}"

    def columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        return {"prediction": answers}


Target = Label | Classes | Quantity
TARGETS: dict[str, type[Target]] = {kind.task: kind for kind in (Label, Classes, Quantity)}


def _class_indices(table: Table, name: str, known: list[str]) -> tuple[pa.ChunkedArray, np.ndarray]:
    """The normalised labels, and the index of each in `known`, or NaN."""
    require_columns(table, [name])
    cells = table.cells[name]
    if "0" in known and not set(known) & set(numbers.DASHES):
        table.refuse_ambiguous_dashes(name)
        cells = table.number_cells(name)
    cells = spelled_alike(cells)
    ids = category_ids(cells, known)
    return cells, np.where(ids > 0, ids - 1, np.nan).astype(np.float32)


def spelled_alike(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """`>50K.` is `>50k`, and `1.0` is `1`."""
    distinct = pc.unique(labels)
    alike = pc.replace_substring_regex(pc.utf8_lower(distinct), r"(.)(\.|[.,]0{1,2})$", r"\1")
    return pa.chunked_array([alike]).take(pc.index_in(labels, distinct))
