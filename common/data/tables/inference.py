"""Working out a table's schema from its training split."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.errors import UserError
from common.base.flags import flag
from common.data.tables import adult, numbers
from common.data.tables.loading import TableSettings
from common.data.tables.reading import CHUNK_ROWS, Table, column_name, require_columns
from common.data.tables.schema import Label, Numeric, Schema, spelled_alike

MAX_KNOTS, QUANTILES = 256, 64
MAX_CATEGORIES = 10_000  # In one column. Rarer ones are treated as unseen.
_YES = ("1", "true", "t", "yes", "y", "positive", "good", ">50k")
_NOT_INPUTS = "race,gender,sex,fnlwgt"


@dataclass(frozen=True)
class ColumnSettings(TableSettings):
    """The table's columns."""

    label: str = flag(adult.LABEL, "The column to predict. It must have two values.", fixed=True)
    positive_label: str = flag("", "Its value whose probability is given.", fixed=True)
    exclude_columns: str = flag(_NOT_INPUTS, "Columns that are not inputs.", fixed=True)
    numeric_columns: str = flag("", "Overrules what is inferred, as in age,height.", fixed=True)
    categorical_columns: str = flag("", "Overrules what is inferred.", fixed=True)


def names_in(listed: str) -> list[str]:
    return [column_name(name) for name in listed.split(",") if name.strip()]


def infer_schema(table: Table, settings: ColumnSettings) -> Schema:
    label = _label(table, settings)
    numeric, categorical = map(names_in, (settings.numeric_columns, settings.categorical_columns))
    excluded = names_in(settings.exclude_columns)
    named = [*numeric, *categorical, *(n for n in excluded if n not in names_in(_NOT_INPUTS))]
    require_columns(table, named, "Correct the flag that names it.")

    schema = Schema(label, {}, {}, {})
    for name in sorted(set(table.names) - {label.name}):  # So that their order does not matter.
        cells = table.cells[name].filter(~numbers.is_missing(table.cells[name]))
        overruled = name in numeric + categorical
        if name in excluded and not overruled:
            schema.ignored[name] = "in --exclude_columns"
        elif not len(cells) or pc.count_distinct(pc.utf8_lower(table.cells[name])).as_py() < 2:
            schema.ignored[name] = "the same in every row"
        elif name in numeric or (name not in categorical and _looks_numeric(cells)):
            values = table.numbers(name)
            if not overruled and _counts_rows(name, values):
                schema.ignored[name] = "looks like an ID"
            else:
                schema.numeric[name] = _numeric(values[~np.isnan(values)].astype(np.float32))
        elif not overruled and pc.count_distinct(cells).as_py() > max(len(cells) / 2, 10):
            schema.ignored[name] = "looks like an ID or free text"
        else:
            schema.categorical[name] = _categories(cells)
    if not schema.numeric and not schema.categorical:
        raise UserError(
            f"No column is left to learn from:\n{schema.describe()}\n"
            "Name some with --numeric_columns or --categorical_columns."
        )
    return schema


def _by_frequency(cells: pa.ChunkedArray) -> list[tuple[str, int]]:
    counts = [(row["values"], row["counts"]) for row in pc.value_counts(cells).to_pylist()]
    return sorted(counts, key=lambda pair: (-pair[1], pair[0]))


def _label(table: Table, settings: ColumnSettings) -> Label:
    name = column_name(settings.label)
    require_columns(table, [name], "Name the column to predict with --label.")
    cells = spelled_alike(table.cells[name])
    values = [value for value, _ in _by_frequency(cells.filter(~numbers.is_missing(cells)))]
    if len(values) != 2:
        raise UserError(
            f"The label must have two values, and {name} has {len(values):,} in the training rows: "
            f"{', '.join(map(repr, values[:6]))}.\nMerge them into two, or choose another --label."
        )
    positive = next((value for value in values if value in _YES), values[1])  # Else the rarer.
    if settings.positive_label:
        positive = spelled_alike(pa.chunked_array([[settings.positive_label]]))[0].as_py()
        if positive not in values:
            raise UserError(f"--positive_label must be {values[0]!r} or {values[1]!r}.")
    return Label(name, values[1 - values.index(positive)], positive)


def _looks_numeric(cells: pa.ChunkedArray) -> bool:
    """A few other cells among numbers are mistakes, which `Table.numbers` will point out."""
    sample = cells.slice(0, CHUNK_ROWS)
    if pc.any(pc.match_substring_regex(sample, r"^0\d{3,}$")).as_py():  # Such as postcodes.
        return False
    return max(np.isfinite(numbers.parse(sample, mark)).mean() for mark in ".,") >= 0.9


def _counts_rows(name: str, values: np.ndarray) -> bool:
    if (values % 1 != 0).any() or len(np.unique(values)) < 0.95 * len(values):
        return False
    return bool(re.search(r"id$|^id_|^(index|key|no)$", name)) or np.ptp(values) < 2 * len(values)


def _numeric(values: np.ndarray) -> Numeric:
    knots = np.unique(values)
    if len(knots) > MAX_KNOTS:
        quantiles = np.quantile(values, np.linspace(0, 1, QUANTILES + 1), method="nearest")
        knots = np.unique(quantiles)
    gaps = zip(knots[:-1].astype(float), np.diff(knots.astype(float)), strict=True)
    means = [float(np.clip((values - low) / width, 0, 1).mean()) for low, width in gaps]
    deciles = np.unique(np.quantile(values, np.arange(1, 10) / 10, method="nearest"))
    return Numeric(knots.tolist(), means, deciles.tolist())


def _categories(cells: pa.ChunkedArray) -> list[str]:
    """Leaving out those seen once trains the id that unseen ones will get."""
    common = _by_frequency(pc.utf8_lower(cells))[:MAX_CATEGORIES]
    return [value for value, count in common if count > 1]
