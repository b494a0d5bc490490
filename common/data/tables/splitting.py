"""Dividing a table's rows into splits and folds: at random, by time or by group."""

import numpy as np
import pyarrow.compute as pc

from common.base import console
from common.base.errors import UserError
from common.data.tables import dates, numbers
from common.data.tables.reading import Table, column_name, require_columns


def split(table: Table, with_test: bool, by_time: str = "", by_group: str = "") -> list[Table]:
    """The training and validation splits, and the test split if wanted. Those two get a tenth."""
    count = 1 + with_test
    if by_time:  # The latest rows come first here, and are the test split.
        held = _tenths(_ages(table, column_name(by_time)), count, "split_by_time")[::-1]
    elif by_group:
        held = _tenths(_groups(table, column_name(by_group)), count, "split_by_group")
    else:
        held = _tenths(np.argsort(np.random.default_rng(0).permutation(len(table))), count, "data")
    return [table.take(np.flatnonzero(rows)) for rows in (~np.any(held, axis=0), *held)]


def _tenths(keys: np.ndarray, count: int, flag: str) -> list[np.ndarray]:
    """Masks of the rows with the lowest keys, then the next lowest. Equal keys stay together."""
    distinct, ranks, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(distinct) <= count:
        raise UserError(
            f"The column of --{flag} has {console.count(len(distinct), 'value')}, too few for "
            f"{count + 1} splits. Name another."
        )
    masks, start = [], 0
    for still_to_fill in range(count, 0, -1):
        taken = sizes[start : len(sizes) - still_to_fill].cumsum()
        end = start + 1 + int(np.abs(taken - len(keys) // 10).argmin())
        masks.append((start <= ranks) & (ranks < end))
        start = end
    return masks


def _ages(table: Table, name: str) -> np.ndarray:
    """The later a row, the less. One with no time is taken for the oldest, so it is trained on."""
    require_columns(table, [name], "Correct --split_by_time.")
    cells = table.cells[name]
    present = cells.filter(~numbers.is_missing(cells))
    if len(present) and dates.are_dates(present):
        column = dates.Dates(dates.order_of(table, name), {})
        times = column.read(table, name, warn=lambda _: None)[:, 0]
    else:
        times = numbers.read(cells, table.mark_of(name) or ".")
    if len(timeless := np.flatnonzero(np.isnan(times))) > len(times) / 2:
        raise UserError(
            f"{table.cell_in_words(name, timeless[0])}. "
            "Give --split_by_time a column of dates or numbers."
        )
    if len(timeless):
        console.warn(f"training on {console.count(len(timeless), 'row')} with no time in {name}.")
    return np.nan_to_num(-times, nan=np.inf)


def _groups(table: Table, name: str) -> np.ndarray:
    """A number for each row's group, in a shuffled order. A row with none is its own group."""
    require_columns(table, [name], "Correct --split_by_group.")
    cells = table.cells[name]
    groups = np.asarray(pc.rank(pc.utf8_lower(cells), tiebreaker="dense")).astype(int) - 1
    groups = np.where(numbers.is_missing(cells), len(table) + np.arange(len(table)), groups)
    return np.random.default_rng(0).permutation(2 * len(table))[groups]


def folds_of(table: Table, labels: np.ndarray, count: int, by_group: str = "") -> np.ndarray:
    """Each row's fold. Rows are dealt out in order of label, or whole groups in order of size."""
    if by_group:
        groups = _groups(table, column_name(by_group))
        _, units, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        order = np.argsort(-sizes, kind="stable")
    else:
        units = np.arange(len(table))
        order = np.lexsort((np.random.default_rng(0).random(len(table)), labels))
    return (np.argsort(order) % count)[units]
