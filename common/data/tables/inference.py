"""Working out a table's schema from its training split."""

import collections
import re
import unicodedata
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.errors import UserError
from common.base.flags import flag
from common.data.catalogue import adult
from common.data.tables import dates, labels, numbers, screening
from common.data.tables.dates import Dates
from common.data.tables.loading import TableSettings
from common.data.tables.marks import numbers_as_trained
from common.data.tables.reading import CHUNK_ROWS, Table, column_name, require_columns
from common.data.tables.schema import Numeric, Schema, by_frequency

MAX_KNOTS, QUANTILES = 256, 64
ROWS_A_KNOT = 120
MAX_CATEGORIES = 10_000  # In one column. Rarer ones are treated as unseen.
MAX_ALL_KNOTS = 40_000  # Each is an input of the network, so a very wide table gets fewer a column.

# Names are in lower case, where only the word before it tells `customerid` from `unpaid`.
_THINGS = "account|booking|case|client|cust|customer|device|emp|employee|event|item|listing|loan"
_THINGS += "|member|object|order|passenger|patient|person|policy|product|record|respondent|row"
_THINGS += "|sample|session|store|student|subject|ticket|transaction|unique|user|u|uu|gu"
_ID_NAME = re.compile(rf"(^|_)({_THINGS})?id$|^id_|^(index|key|no)$")


@dataclass(frozen=True)
class ColumnSettings(TableSettings):
    """The table's columns."""

    label: str = flag(adult.LABEL, "The column to predict.", fixed=True)
    positive_label: str = flag("", "Its value whose probability is given.", fixed=True)
    exclude_columns: str = flag(
        "auto",
        "Columns that are not inputs. auto: race, gender and fnlwgt in Adult, and otherwise none.",
        fixed=True,
    )
    numeric_columns: str = flag("", "Overrules what is inferred, as in age,height.", fixed=True)
    categorical_columns: str = flag("", "Overrules what is inferred.", fixed=True)


@dataclass(frozen=True)
class TaskSettings(ColumnSettings):
    """The task."""

    task: str = flag(
        "auto",
        "What the label is. auto infers it.",
        choices=("auto", "binary", "multiclass", "regression"),
        fixed=True,
        formerly="auto",
    )
    explain: int = flag(
        0, "With --mode=predict, name this many columns that drove each row.",
        low=0, high=20, saved=False,
    )  # fmt: skip


def names_in(listed: str) -> list[str]:
    return [column_name(name) for name in listed.split(",") if name.strip()]


def infer_schema(table: Table, settings: ColumnSettings) -> Schema:
    """A recipe whose flags lack --task is one for two classes, and gets no parts of dates."""
    task = settings.task if isinstance(settings, TaskSettings) else None
    name, positive = column_name(settings.label), settings.positive_label
    label = labels.infer_label(table, name, positive, task or "binary")
    numeric, categorical = map(names_in, (settings.numeric_columns, settings.categorical_columns))
    excluded = _excluded(table, settings.exclude_columns)
    named = [*numeric, *categorical, *(name for name in excluded if name not in adult.NOT_INPUTS)]
    require_columns(table, named, "Correct the flag that names it.")
    excluded |= dict.fromkeys(names_in(settings.split_by_group), "it is --split_by_group")

    schema, overruled = Schema(label, {}, {}, {}, rows=len(table)), {*numeric, *categorical}
    found: dict[str, np.ndarray] = {}  # Each numeric input's values.
    marks: dict[str, str] = {}
    for name in sorted(set(table.names) - {label.name}):  # So that their order does not matter.
        cells = table.cells[name].filter(~numbers.is_missing(table.cells[name]))
        if name in excluded and name not in overruled:
            schema.ignored[name] = excluded[name]
        elif not len(cells) or pc.count_distinct(pc.utf8_lower(table.cells[name])).as_py() < 2:
            schema.ignored[name] = "the same in every row"
        elif task and name not in overruled and (dated := _dates(table, name, cells)):
            schema.dates[name], parts = dated
            found |= parts
        elif name in numeric or (name not in categorical and _looks_numeric(cells)):
            values, marks[name] = _values(table, name)
            if name not in overruled and _counts_rows(name, values):
                schema.ignored[name] = "looks like an ID"
            else:
                found[name] = values.astype(np.float32)
        elif name not in overruled and _mostly_distinct(cells):
            schema.ignored[name] = "looks like an ID or free text"
        else:
            schema.categorical[name] = _categories(cells)
    most = min(MAX_KNOTS, MAX_ALL_KNOTS // max(len(found), 1))
    if task:
        most = min(most, max(len(table) // ROWS_A_KNOT, 24))
    for name, values in found.items():
        present = values[~np.isnan(values)]
        knots = _knots(present, most, min(QUANTILES, most - 1))
        schema.numeric[name] = _numeric(present, marks.get(name, ""), knots)
    if not schema.numeric and not schema.categorical:
        raise UserError(
            f"No column is left to learn from:\n{schema.describe()}\n"
            "Name some with --numeric_columns or --categorical_columns."
        )
    if task:
        schema.typical.update(screening.screen(table, schema, found))
    return schema


def _dates(
    table: Table, name: str, cells: pa.ChunkedArray
) -> tuple[Dates, dict[str, np.ndarray]] | None:
    """If `cells` are dates: the parts that vary and that the table lacks, and their values."""
    if not dates.are_dates(cells):
        return None
    order = dates.order_of(table, name)
    values = Dates(order, {}).read(table, name, warn=lambda _: None)
    parts = dict(zip(dates.PARTS, values.astype(np.float32).T, strict=True))
    if np.nanmax(parts["trend"]) <= 1 and np.nanmin(parts["trend"]) >= 0:  # Times with no date.
        parts = {"hour": parts["hour"]}
    varying = (part for part, each in parts.items() if np.nanmin(each) < np.nanmax(each))
    features = {part: f"{name}_{part}" for part in varying if f"{name}_{part}" not in table.names}
    found = {feature: parts[part] for part, feature in features.items()}
    return (Dates(order, features), found) if features else None


def _excluded(table: Table, listed: str) -> dict[str, str]:
    """The columns to leave out, and why."""
    if listed != "auto":
        return dict.fromkeys(names_in(listed), "in --exclude_columns")
    names = adult.NOT_INPUTS if adult.has_its_columns(table.names) else ()
    return dict.fromkeys(names, "in --exclude_columns by default, for Adult")


def _mostly_distinct(cells: pa.ChunkedArray) -> bool:
    return pc.count_distinct(cells).as_py() > max(len(cells) / 2, 10)


def _looks_numeric(cells: pa.ChunkedArray) -> bool:
    """Nine cells in ten are numbers, or there are too many for categories, and a few words."""
    sample = cells.slice(0, CHUNK_ROWS)
    if numbers.are_codes(sample):
        return False
    if numbers.are_most(sample):
        return True
    if not _mostly_distinct(cells):
        return False
    words = (sample.filter(np.isnan(numbers.read(sample, mark))) for mark in ".,")
    return any(pc.count_distinct(each).as_py() <= 3 for each in words)


def _values(table: Table, name: str) -> tuple[np.ndarray, str]:
    """A numeric column's values and decimal mark. `Schema.encode` gives the warnings."""
    mark = table.mark_of(name)
    values = numbers_as_trained(table, name, mark, warn=lambda _: None)
    if np.isnan(values).all():
        raise table.not_a_number(name, numbers.strays(table.cells[name], values)[0])
    return values, mark


def _counts_rows(name: str, values: np.ndarray) -> bool:
    """Whole, distinct numbers that are named as an ID, or that lie as close as serial numbers."""
    if (values % 1 != 0).any() or len(np.unique(values)) < 0.95 * len(values):
        return False
    long_serials = name.endswith("id") and values.min() >= max(1e6, 10 * np.ptp(values))
    return bool(_ID_NAME.search(name) or long_serials or np.ptp(values) < 2 * len(values))


def _knots(values: np.ndarray, most: int, quantiles: int) -> np.ndarray:
    if len(distinct := np.unique(values)) <= most:
        return distinct
    return np.unique(np.quantile(values, np.linspace(0, 1, quantiles + 1), method="nearest"))


def _numeric(values: np.ndarray, mark: str, knots: np.ndarray) -> Numeric:
    # A value has crossed all the gaps before its own, and a part of that one.
    knots = knots.astype(float)
    gaps = np.searchsorted(knots, values, side="right") - 1
    parts = (values - knots[gaps]) / np.append(np.diff(knots), np.inf)[gaps]
    beyond = len(values) - np.bincount(gaps, minlength=len(knots)).cumsum()
    means = (beyond + np.bincount(gaps, parts, len(knots)))[:-1] / len(values)
    deciles = np.unique(np.quantile(values, np.arange(1, 10) / 10, method="nearest"))
    rises = _rises(values, knots)
    return Numeric(knots.tolist(), means.tolist(), deciles.tolist(), mark, rises.tolist())


def _rises(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Half the number itself, with outliers drawn in, and half its rank on a normal scale."""
    ordered = np.sort(values).astype(float)
    ranks = np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, side="right")
    shares = np.clip(ranks / (2 * len(ordered)), 0.002, 0.998)
    standard = (knots - np.median(ordered)) / (ordered.std() or 1)
    heights = standard / np.hypot(1, standard / 4) + list(map(NormalDist().inv_cdf, shares))
    return np.diff(heights) / (np.interp(ordered, knots, heights).std() or 1)


def _categories(cells: pa.ChunkedArray) -> list[str]:
    """Each in its commonest spelling. Leaving out those seen once trains the id of unseen ones."""
    spellings: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for value, count in by_frequency(pc.utf8_lower(cells)):
        counts[spellings.setdefault(unicodedata.normalize("NFKD", value), value)] += count
    common = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
    return [value for value in common if counts[value] > 1]
