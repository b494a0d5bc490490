"""Rows that must not be both trained on and scored: duplicates, and rows with the same ID.

A model can memorise a row. If a copy of that row is then scored, or another row of the same
customer, the score is better than the model will be on new data.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Container, Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base import console
from common.data.catalogue import adult
from common.data.splits import keys_of
from common.data.tables import dates, inference, numbers, screening, units
from common.data.tables.categories import respelled
from common.data.tables.labels import MAX_WHOLE_NUMBER_CLASSES
from common.data.tables.names import column_name, names_in
from common.data.tables.reading import Table, require_columns
from common.data.tables.settings import ColumnSettings, TableSettings

MISSING = 0  # The hash of a missing cell.
SAMPLE_ROWS = 2000
MANY = 20  # Values in a column, or rows with one value.
FIXES_LABEL = 0.75  # The share of the label's variance that a repeated ID must explain.
LIKELY_ID_FIXES_LABEL = 0.5  # The same, for a column that looks like an ID in other ways too.

_PERSON = "account|client|customer|employee|member|participant|patient|person|student|subject|user"
_PERSON_NAME = re.compile(rf"({_PERSON})(_?(no|nr|num|number|code|key|ref|name))?")


@dataclasses.dataclass(frozen=True)
class Column:
    """A column in a form that does not depend on case, spacing, or how the file was saved."""

    hashes: np.ndarray  # uint64. Equal values have equal hashes.
    values: np.ndarray | None  # If the column is numeric.
    style: str  # The order of its dates, or the decimal separator of its numbers. Empty for text.
    is_ignored: bool  # Whether it holds serial numbers or free text.
    is_text: bool = False

    @staticmethod
    def of(table: Table, name: str, style: str | None = None) -> "Column":
        """`style` is the column's style in training. It applies unless this file shows another."""
        cells = table.cells[name]
        distinct = pa.chunked_array([pc.unique(cells)])
        rows, missing = np.asarray(pc.index_in(cells, distinct)), numbers.is_missing(distinct)
        if len(present := distinct.filter(~missing)) and style != "":
            unit = units.unit_of(present) if len(present) > MANY else ""
            distinct = units.without(distinct, unit)
        if style is None:
            sample = rows[~missing[rows]]
            sample = sample[:: len(sample) // SAMPLE_ROWS + 1]
            style = _style(distinct.take(sample), table.delimiter)
        if style in dates.ORDERS:
            orders = dates.possible_orders(distinct)
            style = table.date_order or (style if style in orders else orders[0])
            values = dates.instants(distinct, style)
        elif style:
            style = table.decimal_separator or numbers.separator_shown_by(distinct) or style
            values = numbers.read(numbers.with_booleans_as_numbers(distinct), style)
            values = np.where(numbers.is_dash(distinct) & (table.dash == "zero"), 0, values)
        else:
            values = np.full(len(distinct), np.nan)
        # Files differ in how many digits they keep, so fractions are compared as float32.
        rounded = np.where(values % 1 == 0, values, values.astype(np.float32)) + 0.0
        hashes = _mixed(rounded.view(np.uint64) + np.uint64(1))
        words = np.flatnonzero(np.isnan(values) | (np.abs(values) >= 2**53))
        hashes[words] = keys_of(_normalised(distinct.take(words)))
        hashes[missing & np.isnan(values)] = MISSING
        is_index = inference.is_index(table, name) and style not in dates.ORDERS
        if style in numbers.OTHER_SEPARATOR:
            values = values[rows]
            is_distinct = len(distinct) >= 0.95 * len(rows)
            is_serial = is_distinct and inference.is_serial_number(name, values)
            return Column(hashes[rows], values, style, is_index or is_serial)
        filled = ~missing[rows]
        is_varied = not style and len(present) > max(filled.sum() / 2, 10)
        is_text = not style and len(present) > 10 and inference.is_text(cells.filter(filled))
        return Column(hashes[rows], None, style, is_index or is_varied, is_text)

    @property
    def has_fractions(self) -> bool:
        return self.values is not None and bool((self.values % 1 > 0).any())


def _style(cells: pa.ChunkedArray, delimiter: str) -> str:
    """A first guess at `Column.style`, from the cells that are not missing."""
    if len(cells) and dates.are_dates(cells):
        return "mdy"
    if len(cells) and numbers.are_most(cells.slice(0, SAMPLE_ROWS)):
        return "," if delimiter == ";" else "."
    return ""


def _normalised(cells: pa.ChunkedArray) -> list[str]:
    texts = (unicodedata.normalize("NFKC", text).casefold() for text in cells.to_pylist())
    return respelled(pa.array((" ".join(text.split()) for text in texts), pa.string())).to_pylist()


def _mixed(hashes: np.ndarray) -> np.ndarray:
    """The output function of the SplitMix64 generator."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes ^ (hashes >> np.uint64(31))


def row_keys(columns: Iterable[Column]) -> np.ndarray:
    first, *others = (column.hashes for column in columns)
    for hashes in others:
        first = _mixed(first + np.uint64(1)) ^ hashes
    return first


def sizes(keys: np.ndarray) -> np.ndarray:
    """For each row, the number of rows that have its key."""
    indices = np.asarray(pc.dictionary_encode(keys).indices)
    return np.bincount(indices)[indices]


def _distinct(keys: np.ndarray) -> int:
    return len(pc.unique(keys))


def _first_rows(keys: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """For each row, the first row that has its key. Rows that are `alone` match no other."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.where(alone, np.arange(len(keys)), first[inverse])


def _merged(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Joins two groupings, in each of which a row is given by the first row of its group."""
    groups = np.arange(len(one))
    while True:
        before = groups.copy()
        for firsts in (one, other):
            np.minimum.at(groups, groups[firsts], groups.copy())
            np.minimum.at(groups, groups.copy(), groups[firsts])
            groups = groups[groups]
        if np.array_equal(groups, before):
            return groups


def label_of(settings: TableSettings, names: Container[str]) -> str:
    if isinstance(settings, ColumnSettings):
        return column_name(settings.label, names)
    return adult.LABEL


def compared_columns(
    columns: Mapping[str, Column], ids: Iterable[str], settings: TableSettings
) -> list[str]:
    """The columns in which duplicates agree: all but the label, IDs, and excluded columns."""
    skipped = {label_of(settings, columns), *names_in(settings.split_by_group, columns), *ids}
    named: list[str] = []
    if isinstance(settings, ColumnSettings):
        named = names_in(f"{settings.numeric_columns},{settings.categorical_columns}", columns)
        if settings.exclude_columns != "auto":  # What Adult excludes still tells people apart.
            skipped |= set(names_in(settings.exclude_columns, columns)) - set(named)
    names = [name for name in sorted(columns.keys() - skipped) if np.ptp(columns[name].hashes)]
    compared = [name for name in names if name in named or not columns[name].is_ignored]
    # A copy of a row may have another note. So text counts only if the rest cannot tell rows apart.
    if not inference.reads_text(settings):
        return compared
    if compared and chance_matches([columns[name] for name in compared]).mean() < 0.05:
        return compared
    texts = inference.named_texts(settings, columns)
    return [name for name in names if name in compared or name in texts or columns[name].is_text]


def chance_matches(columns: list[Column]) -> np.ndarray:
    """For each row, how many others would equal it if the columns were shuffled separately."""
    others = max(len(columns[0].hashes) - 1, 1)
    expected = np.full(len(columns[0].hashes), float(others))
    for column in columns:
        expected *= (sizes(column.hashes) - 1) / others
    return expected


def natural_repeats(columns: list[Column]) -> np.ndarray:
    """The rows that repeat because few different rows are possible, not because they were copied.

    Passengers described only by class and sex are such rows. New data will repeat them too, so it
    is right to train on some and score others.
    """
    keys = row_keys(columns)
    natural = sizes(keys) >= max(MANY, len(keys) / 10)
    if any(each.has_fractions and _distinct(each.hashes) > MANY for each in columns):
        return natural  # Independent measurements are seldom equal.
    return natural | (chance_matches(columns) >= 4) | (len(keys) >= MANY * _distinct(keys))


def _duplicates(columns: list[Column], rows: int) -> np.ndarray:
    return _first_rows(row_keys(columns), natural_repeats(columns)) if columns else np.arange(rows)


def without_placeholders(ids: np.ndarray) -> np.ndarray:
    """A value in over a fifth of the rows, such as 0 or `guest`, stands for a missing ID."""
    return np.where(sizes(ids) > len(ids) / 5, MISSING, ids)


def _is_repeated_id(name: str, column: Column, label: Column, rows: np.ndarray) -> bool:
    """Whether, among `rows`, the column has many values that each nearly fix the label."""
    if _distinct(column.hashes) < MANY / 2:
        return False
    keys, labelled = without_placeholders(column.hashes), rows[label.hashes[rows] != MISSING]
    rows = labelled[keys[labelled] != MISSING]
    distinct, named = _distinct(keys[rows]), _is_named_as_id(name)
    few_each = len(rows) <= distinct * np.clip(distinct / 4, 12, 50)
    if distinct < (MANY / 2 if named and few_each else MANY) or not (named or few_each):
        return False

    repeated = rows[sizes(keys[rows]) > 1]
    _, first, ids = np.unique(keys[repeated], return_index=True, return_inverse=True)
    _, labels, counts = np.unique(label.hashes[repeated], return_inverse=True, return_counts=True)
    # This counts the repeats whose labels would differ by chance. Fewer than 8 prove nothing.
    if not len(ids) or (len(ids) - len(first)) * (1 - ((counts / len(ids)) ** 2).sum()) < 8:
        return False
    regression = label.values is not None and len(counts) > MAX_WHOLE_NUMBER_CLASSES
    if label.values is not None and regression:
        labels = screening.ranks(label.values[repeated])
    is_likely = few_each and (named or (column.values is None and not regression))
    enough = LIKELY_ID_FIXES_LABEL if is_likely else FIXES_LABEL
    if screening.variance_explained(ids, labels, regression) < enough:
        return False
    if named or column.values is None:
        return True

    # A number is an ID only if most rows repeat one, and neighbouring values have unrelated labels.
    # That is not so for a quantity such as age.
    ordered = labels[first[np.argsort(column.values[repeated][first])]]
    neighbours = np.stack([ordered[:-1], ordered[1:]], axis=1).ravel()
    smooth = screening.variance_explained(np.arange(len(neighbours)) // 2, neighbours, regression)
    is_erratic = smooth < 0.35 and np.count_nonzero(np.diff(ordered)) >= 5
    return bool(is_erratic) and len(ids) > len(labelled) / 2


def _is_named_as_id(name: str) -> bool:
    return bool(inference.ID_NAME.search(name) or _PERSON_NAME.fullmatch(name))


def _repeated_ids(
    columns: Mapping[str, Column], settings: TableSettings, copies: np.ndarray, groups: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The columns that are repeated IDs, and `groups` joined by them."""
    label = label_of(settings, columns)
    if label not in columns or not isinstance(settings, ColumnSettings):
        return [], groups
    categorical = names_in(settings.categorical_columns, columns)
    skipped = names_in(f"{settings.split_by_group},{settings.split_by_time}", columns)
    names = sorted(columns.keys() - {label, *skipped})
    names = [name for name in names if columns[name].style not in dates.ORDERS]
    names = [name for name in names if not columns[name].has_fractions]
    # A number may only describe the customer, as a credit score does. So numbers with ordinary
    # names come last, and are tested on one row of each group that has been found by then.
    plain = [n for n in names if columns[n].values is not None and not _is_named_as_id(n)]
    plain.sort(key=lambda name: (name not in categorical, -_distinct(columns[name].hashes)))
    found, rows, known = [], np.unique(copies), groups
    for name in [*(name for name in names if name not in plain), *plain]:
        tested = rows[known[rows] == rows] if name in plain else rows
        if _is_repeated_id(name, columns[name], columns[label], tested):
            keys = without_placeholders(columns[name].hashes)
            same_id = _first_rows(keys, keys == MISSING)
            known = _merged(known, same_id)
            if name not in categorical:
                groups = _merged(groups, same_id)
                found.append(name)
    return found, groups


def grouped(table: Table, columns: Mapping[str, Column], settings: TableSettings) -> Table:
    """The table with its `groups` and `id_columns`."""
    groups = rows = np.arange(len(table))
    for name in names_in(settings.split_by_group, columns):
        require_columns(table, [name], "Correct --split_by_group.")
        keys, may_be_a_group = columns[name].hashes, numbers.may_be_a_class(table.cells[name])
        groups = _first_rows(np.where(may_be_a_group, 1, keys), (keys == MISSING) & ~may_be_a_group)
    inputs = [columns[name] for name in compared_columns(columns, (), settings)]
    copies = _duplicates(inputs, len(table))
    # Exact copies would make every column seem to fix the label, so they count as one row.
    label = columns.get(label_of(settings, columns))
    exact = np.where(label.hashes == label.hashes[copies], copies, rows) if label else copies
    ids, groups = _repeated_ids(columns, settings, exact, groups)
    table = dataclasses.replace(table, id_columns=tuple(ids))
    if texts := [name for name in ids if columns[name].is_text]:
        console.say(f"Rows with the same {' or '.join(texts)} stay in one split and one fold.")
    if listed := ",".join(name for name in ids if name not in texts):
        console.say(
            f"Found a repeated ID that nearly fixes the label: {listed}. Rows with the same ID "
            "stay in one split and one fold.\n"
            f"If new data will have these same IDs, pass --categorical_columns={listed}."
        )
        inputs = [columns[name] for name in compared_columns(columns, ids, settings)]
        copies = _duplicates(inputs, len(table))
    if count := int((copies != rows).sum()):
        console.say(
            f"Found {console.count(count, 'row')} with the same inputs as an earlier row. "
            "Such rows stay in one split and one fold."
        )
    merged = _merged(groups, copies)
    if (groups == rows).all() or sizes(merged).max() <= max(len(table) / 5, sizes(groups).max()):
        return dataclasses.replace(table, groups=merged)

    # Equal rows chain many groups together, so the groups could not be split.
    table = dataclasses.replace(table, groups=groups)
    crossing = (groups != groups[copies]) & (chance_matches(inputs) < 0.01)
    if crossing.any():
        console.warn(
            f"leaving out {console.count(crossing.sum(), 'row')} with a duplicate in another "
            f"group. The first is {table.where(crossing.argmax())}."
        )
    return table.take(np.flatnonzero(~crossing))
