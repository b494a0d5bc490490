"""Infers a table's schema from its training split."""

import collections
import re
import unicodedata
from collections.abc import Container
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.errors import UserError
from common.data.catalogue import adult
from common.data.tables import dates, labels, numbers, screening, units, words
from common.data.tables.categories import by_frequency
from common.data.tables.dates import Dates
from common.data.tables.names import column_name, names_in
from common.data.tables.reading import CHUNK_ROWS, Table, numbers_as_trained, require_columns
from common.data.tables.schema import Numeric, Schema
from common.data.tables.settings import ColumnSettings, PredictionSettings, TaskSettings
from common.data.tables.targets import Classes

MAX_KNOTS, QUANTILES = 256, 64
ROWS_PER_KNOT = 120
MAX_CATEGORIES = 10_000  # In one column. Rarer ones are treated as unseen.
MAX_ALL_KNOTS = 40_000  # Each is a network input, so a very wide table gets fewer per column.

# Names are in lower case, so only a list of nouns can tell `customerid` from `unpaid`.
_THINGS = "account|booking|case|client|cust|customer|device|emp|employee|event|item|listing|loan"
_THINGS += "|member|object|order|passenger|patient|person|policy|product|record|respondent|row"
_THINGS += "|sample|session|store|student|subject|ticket|transaction|unique|user|u|uu|gu"
ID_NAME = re.compile(rf"(^|_)({_THINGS})?id$|^id_|^(index|key|no)$")


def infer_schema(table: Table, settings: ColumnSettings) -> Schema:
    """If the settings have no --task, the task is binary and dates are not split into parts."""
    task = settings.task if isinstance(settings, TaskSettings) else None
    name, positive = column_name(settings.label, table.names), settings.positive_label
    label = labels.infer_label(table, name, positive, task or "binary", settings.na_label)
    numeric = names_in(settings.numeric_columns, table.names)
    categorical = names_in(settings.categorical_columns, table.names)
    texts, excluded = named_texts(settings, table.names), _excluded(table, settings.exclude_columns)
    named = [*numeric, *categorical, *texts, *(n for n in excluded if n not in adult.NOT_INPUTS)]
    require_columns(table, named, "Correct the flag that names it.")
    for name in names_in(settings.split_by_group, table.names):
        excluded[name] = "it is --split_by_group"

    schema = Schema(label, {}, {}, {}, rows=len(table))
    overridden = {*numeric, *categorical, *texts}
    found: dict[str, np.ndarray] = {}  # Each numeric input's values.
    written: dict[str, tuple[str, str]] = {}  # The decimal separator and the unit of each.
    as_text: list[str] = []
    for name in sorted(set(table.names) - {label.name}):  # So that their order does not matter.
        cells = table.cells[name].filter(~numbers.is_missing(table.cells[name]))
        is_free = name not in overridden
        if is_free and name in excluded:
            schema.ignored[name] = excluded[name]
        elif not len(cells) or len(pc.unique(pc.utf8_lower(pc.unique(table.cells[name])))) < 2:
            schema.ignored[name] = "the same in every row"
        elif task and is_free and (dated := _dates(table, name, cells)):
            schema.dates[name], parts = dated
            found |= parts
        elif name in texts or (is_free and reads_text(settings) and is_text(cells)):
            as_text.append(name)
        elif is_free and name in table.id_columns:
            schema.ignored[name] = "a repeated ID that nearly fixes the label"
        elif is_free and is_index(table, name):
            schema.ignored[name] = "the index of the rows"
        elif (unit := _unit_if_numeric(cells, name in numeric, name in categorical)) is not None:
            values, separator = _values(table.without_unit(name, unit), name)
            if is_free and not unit and is_serial_number(name, values):
                schema.ignored[name] = "looks like an ID"
            else:
                found[name], written[name] = values.astype(np.float32), (separator, unit)
        elif is_free and _mostly_distinct(cells):
            schema.ignored[name] = _why_unusable(cells)
        else:
            schema.categorical[name] = _categories(table.cells[name])
    found |= _add_texts(schema, table, as_text)
    most = min(MAX_KNOTS, MAX_ALL_KNOTS // max(len(found), 1))
    if task:
        most = min(most, max(len(table) // ROWS_PER_KNOT, 24))
    for name, values in found.items():
        present = values[~np.isnan(values)]
        knots = _knots(present, most, min(QUANTILES, most - 1))
        has_dashes = name in written and bool(numbers.is_dash(table.cells[name]).any())
        separator, unit = written.get(name, ("", ""))
        column = _numeric(present, separator, knots)
        schema.numeric[name] = replace(column, dash_is_missing=has_dashes, unit=unit)
    if not schema.numeric and not schema.categorical:
        raise UserError(
            f"No column is left to learn from:\n{schema.describe()}\n"
            "Name some with --numeric_columns, --categorical_columns or --text_columns."
        )
    if task:
        schema.typical.update(screening.screen(table, schema, found))
    return schema


def reads_text(settings: object) -> bool:
    return isinstance(settings, PredictionSettings) and bool(settings.text_columns)


def named_texts(settings: object, present: Container[str]) -> list[str]:
    listed = settings.text_columns if isinstance(settings, PredictionSettings) else ""
    return [] if listed == "auto" else names_in(listed, present)


def is_text(cells: pa.ChunkedArray) -> bool:
    return len(cells) > 0 and words.is_text(cells) and not units.unit_of(cells)


def _add_texts(schema: Schema, table: Table, names: list[str]) -> dict[str, np.ndarray]:
    """Adds these columns to the schema as text. Returns the number of words in each, as inputs."""
    outputs = len(schema.label.values) if isinstance(schema.label, Classes) else 1
    lengths = {}
    for name in names:
        most = words.MAX_TERM_WEIGHTS // (outputs * len(names))
        text = words.infer(table.cells[name], f"{name} (words)", most)
        if text.terms:
            schema.text[name], lengths[text.length_feature] = text, words.lengths(table.cells[name])
        else:
            schema.ignored[name] = "text in which no word is repeated"
    return lengths


def is_index(table: Table, name: str) -> bool:
    """Whether pandas has saved a column only to tell the rows apart."""
    if name not in table.index_columns:
        return False
    if pc.count_distinct(table.cells[name]).as_py() >= 0.95 * len(table):
        return True
    # Concatenated DataFrames repeat their row numbers, in an index that has no name.
    is_unnamed = name.startswith(("index_level_", "column_", "unnamed_"))
    return is_unnamed and pc.all(pc.ascii_is_decimal(table.cells[name])).as_py()


def _unit_if_numeric(cells: pa.ChunkedArray, is_numeric: bool, is_categorical: bool) -> str | None:
    """The unit of a numeric column, which may be empty. None for any other column."""
    if is_categorical and not is_numeric:
        return None
    if _looks_numeric(cells):
        return ""
    return units.unit_of(cells) or ("" if is_numeric else None)


def _why_unusable(cells: pa.ChunkedArray) -> str:
    sample = cells.slice(0, CHUNK_ROWS)
    commonest = units.units_in(sample)[:4]
    if len(commonest) > 1 and sum(count for _, count in commonest) > len(sample) / 2:
        listed = ", ".join(unit for unit, _ in commonest)
        return f"numbers in several units ({listed}); convert them to one"
    return "looks like an ID or free text"


def _dates(
    table: Table, name: str, cells: pa.ChunkedArray
) -> tuple[Dates, dict[str, np.ndarray]] | None:
    """For a column of dates: how to read it, and the values of those parts that vary."""
    if not dates.are_dates(cells):
        return None
    column = dates.infer(table, name)
    values = column.read(table, name, warn=lambda _: None)
    parts = dict(zip(dates.PARTS, values.astype(np.float32).T, strict=True))
    if np.nanmax(np.abs(parts["trend"])) < 2:  # Times with no date.
        parts = {"hour": parts["hour"]}
    varying = (part for part, each in parts.items() if np.nanmin(each) < np.nanmax(each))
    features = {part: f"{name}_{part}" for part in varying if f"{name}_{part}" not in table.names}
    found = {feature: parts[part] for part, feature in features.items()}
    return (replace(column, features=features), found) if features else None


def _excluded(table: Table, listed: str) -> dict[str, str]:
    """The columns to leave out, and why."""
    if listed != "auto":
        return dict.fromkeys(names_in(listed, table.names), "in --exclude_columns")
    names = adult.NOT_INPUTS if adult.has_its_columns(table.names) else ()
    return dict.fromkeys(names, "in --exclude_columns by default, for Adult")


def _mostly_distinct(cells: pa.ChunkedArray) -> bool:
    return pc.count_distinct(cells).as_py() > max(len(cells) / 2, 10)


def _looks_numeric(cells: pa.ChunkedArray) -> bool:
    """Whether nine cells in ten are numbers, or most cells differ and only a few are words."""
    sample = cells.slice(0, CHUNK_ROWS)
    if not pc.any(pc.match_substring_regex(pc.unique(sample), r"\pN")).as_py():
        return False
    if numbers.are_codes(sample):
        return False
    if numbers.are_most(sample) or numbers.are_durations(sample):
        return True
    if not _mostly_distinct(cells):
        return False
    others = (sample.filter(np.isnan(numbers.read(sample, separator))) for separator in ".,")
    return any(pc.count_distinct(each).as_py() <= 3 for each in others)


def _values(table: Table, name: str) -> tuple[np.ndarray, str]:
    """A numeric column's values and decimal separator. `Schema.encode` gives the warnings."""
    separator = table.separator_of(name)
    values = numbers_as_trained(table, name, separator, warn=lambda _: None)
    if not (values == 0).any():  # A column that writes its zeros does not use dashes for them.
        table.refuse_ambiguous_dashes(name)
    if np.isnan(values).all():
        raise table.not_a_number(name, numbers.unreadable(table.cells[name], values)[0])
    return values, separator


def is_serial_number(name: str, values: np.ndarray) -> bool:
    """Whether these are distinct whole numbers that are consecutive, or are named as an ID."""
    if (values % 1 != 0).any() or len(np.unique(values)) < 0.95 * len(values):
        return False
    long_serials = name.endswith("id") and values.min() >= max(1e6, 10 * np.ptp(values))
    return bool(ID_NAME.search(name) or long_serials or np.ptp(values) < 2 * len(values))


def _knots(values: np.ndarray, most: int, quantiles: int) -> np.ndarray:
    if len(distinct := np.unique(values)) <= most:
        return distinct
    return np.unique(np.quantile(values, np.linspace(0, 1, quantiles + 1), method="nearest"))


def _numeric(values: np.ndarray, separator: str, knots: np.ndarray) -> Numeric:
    # A value has crossed all the gaps before its own, and a part of that one.
    knots = knots.astype(float)
    gaps = np.searchsorted(knots, values, side="right") - 1
    parts = (values - knots[gaps]) / np.append(np.diff(knots), np.inf)[gaps]
    beyond = len(values) - np.bincount(gaps, minlength=len(knots)).cumsum()
    means = (beyond + np.bincount(gaps, parts, len(knots)))[:-1] / len(values)
    deciles = np.unique(np.quantile(values, np.arange(1, 10) / 10, method="nearest"))
    rises = _rises(values, knots)
    return Numeric(knots.tolist(), means.tolist(), deciles.tolist(), separator, rises.tolist())


def _rises(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Computes `Numeric.rises`.

    The transform is the standardized number, with outliers compressed, plus the normal quantile of
    its rank.
    """
    ordered = np.sort(values).astype(float)
    ranks = np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, side="right")
    shares = np.clip(ranks / (2 * len(ordered)), 0.002, 0.998)
    standard = (knots - np.median(ordered)) / (ordered.std() or 1)
    heights = standard / np.hypot(1, standard / 4) + list(map(NormalDist().inv_cdf, shares))
    return np.diff(heights) / (np.interp(ordered, knots, heights).std() or 1)


def _categories(cells: pa.ChunkedArray) -> list[str]:
    """The values in lower case. Those seen once are left out, so they train the unknown id."""
    missing = numbers.is_missing(cells)
    if pc.count_distinct(pc.utf8_lower(cells.filter(missing))).as_py() > 1:
        missing = missing & ~numbers.may_be_a_class(cells)  # NA or None may differ from a blank.
    cells = cells.filter(~missing)
    spellings: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for value, count in by_frequency(pc.utf8_lower(cells)):
        counts[spellings.setdefault(unicodedata.normalize("NFKD", value), value)] += count
    common = sorted(counts, key=lambda value: (-counts[value], value))[:MAX_CATEGORIES]
    return [value for value in common if counts[value] > 1]
