"""Dividing a table's rows into splits and folds: at random, by time or by group."""

import numpy as np
import pyarrow.compute as pc

from common.base import console
from common.base.errors import UserError
from common.data.tables import dates, numbers
from common.data.tables.names import column_name
from common.data.tables.reading import Table, require_columns

ENOUGH_GROUPS = 25  # A score on fewer independent groups of rows is mostly noise.


def split(table: Table, with_test: bool, by_time: str = "", by_group: str = "") -> list[Table]:
    """The training split, and a tenth of the rows each for validation and, if wanted, testing."""
    sizes = [len(table) // 10] * (1 + with_test)
    if by_time:  # The latest rows have the lowest keys, and are the test split.
        held = _held_out(_ages(table, by_time), sizes, "--split_by_time")[::-1]
    elif by_group:
        keys = _shuffled_groups(table, by_group)
        held = _held_out(_shared_in_groups(table, keys), sizes, "--split_by_group")
    else:
        keys = np.argsort(np.random.default_rng(0).permutation(len(table)))
        sizes[1:] = [_test_size(table)] * with_test
        held = _held_out(_shared_in_groups(table, keys), sizes, "--data")
    masks = [~np.any(held, axis=0), *held]
    if by_time and table.groups is not None:
        masks = _without_earlier_groups(table, masks)
    return [table.take(np.flatnonzero(mask)) for mask in masks]


def folds_of(table: Table, labels: np.ndarray, count: int, by_group: str = "") -> np.ndarray:
    """Each row's fold. Whole groups are dealt out in order of size, and then of label."""
    keys = _shuffled_groups(table, by_group) if by_group else np.arange(len(table))
    first, groups, sizes = _unique(_shared_in_groups(table, keys))
    ties = () if by_group else (np.random.default_rng(0).random(len(first)), labels[first])
    return (np.argsort(np.lexsort((*ties, -sizes))) % count)[groups]


def _unique(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first row of each group, the group of each row, and the size of each group."""
    return np.unique(keys, return_index=True, return_inverse=True, return_counts=True)[1:]


def _shared_in_groups(table: Table, keys: np.ndarray) -> np.ndarray:
    """Gives each row the key of the first row in its group. Very large groups sort last."""
    if table.groups is None:
        return keys
    first, groups, sizes = _unique(table.groups)
    return (keys[first] + (sizes > len(table) / 5) * (keys.max() + 1))[groups]


def _test_size(table: Table) -> int:
    """A tenth of the rows, or up to a quarter if grouping leaves few independent ones."""
    tenth = len(table) // 10
    per_group = 1 if table.groups is None else len(table) // len(np.unique(table.groups))
    return max(tenth, min(min(ENOUGH_GROUPS, tenth) * per_group, len(table) // 4))


def _held_out(keys: np.ndarray, wanted: list[int], flag: str) -> list[np.ndarray]:
    """Masks of about the wanted numbers of rows, lowest keys first. Equal keys stay together."""
    distinct, ranks, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(distinct) <= len(wanted):
        raise UserError(
            f"{flag} gives {console.count(len(distinct), 'separate group')} of rows, too few for "
            f"{len(wanted) + 1} splits. Name a column or file with more different values."
        )
    masks, start = [], 0
    for i, rows in enumerate(wanted):
        taken = sizes[start : len(sizes) - len(wanted) + i].cumsum()
        end = start + 1 + int(np.abs(taken - rows).argmin())
        masks.append((start <= ranks) & (ranks < end))
        start = end
    return masks


def _without_earlier_groups(table: Table, masks: list[np.ndarray]) -> list[np.ndarray]:
    """Drops the later rows of a group that spans splits. Moving them would train on the future."""
    groups, places = np.asarray(table.groups), np.argmax(masks, axis=0)
    kept = [mask & ~np.isin(groups, groups[places < i]) for i, mask in enumerate(masks)]
    ids = ",".join(table.id_columns)
    cause = f"have the same {ids or 'inputs'} as a row in an earlier split"
    if not all(mask.any() for mask in kept):
        flag = f"--categorical_columns={ids}" if ids else "--nogroup_duplicates"
        raise UserError(
            f"With --split_by_time, no rows are left to score: the latest rows all {cause}.\n"
            f"If that will also be true of new data, pass {flag}. If not, drop --split_by_time."
        )
    if dropped := len(table) - int(np.sum(kept)):
        console.warn(f"not scoring {dropped:,} of the latest rows, which {cause}.")
    return kept


def _ages(table: Table, by_time: str) -> np.ndarray:
    """Lower for later rows. A row with no time counts as the oldest, so it is trained on."""
    name = column_name(by_time, table.names)
    require_columns(table, [name], "Correct --split_by_time.")
    cells = table.cells[name]
    present = cells.filter(~numbers.is_missing(cells))
    if len(present) and dates.are_dates(present):
        times = dates.infer(table, name).read(table, name, warn=lambda _: None)[:, 0]
    else:
        times = numbers.read(cells, table.separator_of(name) or ".")
    if len(timeless := np.flatnonzero(np.isnan(times))) > len(times) / 2:
        raise UserError(
            f"{table.describe_cell(name, timeless[0])}. "
            "Give --split_by_time a column of dates or numbers."
        )
    if len(timeless):
        console.warn(f"training on {console.count(len(timeless), 'row')} with no time in {name}.")
    return np.nan_to_num(-times, nan=np.inf)


def _shuffled_groups(table: Table, by_group: str) -> np.ndarray:
    """A random number for each value of a column. A row with no value gets a number of its own."""
    name = column_name(by_group, table.names)
    require_columns(table, [name], "Correct --split_by_group.")
    cells = table.cells[name]
    groups = np.asarray(pc.rank(pc.utf8_lower(cells), tiebreaker="dense")).astype(int) - 1
    groups = np.where(numbers.is_missing(cells), len(table) + np.arange(len(table)), groups)
    return np.random.default_rng(0).permutation(2 * len(table))[groups]
