"""Finds the rows of a later file that a run was trained on, so that they are not scored.

Each row has several keys: one for each repeated ID, one for the whole row, and one for its inputs
and label. The `basis` says which columns make each key. It is stored with the run, so the keys
still match after the file has grown, been reordered, or been saved in another format.
"""

import json
from collections.abc import Mapping

import numpy as np

from common.base import console
from common.data.tables import groups
from common.data.tables.groups import MISSING, Column
from common.data.tables.names import names_in
from common.data.tables.reading import Table
from common.data.tables.settings import TableSettings

NEGLIGIBLE = 0.02  # If new rows equal trained ones less often by chance, every match is a copy.


def basis_of(columns: Mapping[str, Column], ids: tuple[str, ...], settings: TableSettings) -> str:
    inputs = groups.compared_columns(columns, ids, settings)
    label = {groups.label_of(settings, columns)} & columns.keys()
    chance = 1.0
    if inputs:
        compared = [columns[name] for name in inputs]
        # The estimate takes the columns to be independent. It is doubled because they seldom are.
        expected = 2 * groups.chance_matches(compared)
        chance = np.where(groups.natural_repeats(compared), 1, 1 - np.exp(-expected)).mean()
    basis = {
        "ids": ids,
        "group": names_in(settings.split_by_group, columns),
        "contents": sorted({*inputs, *label}),
        "styles": {name: column.style for name, column in sorted(columns.items())},
        "chance": round(float(chance), 4),
    }
    return json.dumps(basis)


def keys(table: Table, basis: str) -> np.ndarray:
    styles = json.loads(basis)["styles"]
    columns = {name: Column.of(table, name, styles[name]) for name in table.names if name in styles}
    return keys_of_columns(columns, len(table), basis)


def keys_of_columns(columns: Mapping[str, Column], rows: int, basis: str) -> np.ndarray:
    """The keys of each row, as [rows, keys]. A key is `MISSING` if the file lacks its columns."""
    stored = json.loads(basis)
    styles, ids = stored["styles"], [*stored["ids"], *stored["group"]]
    found = np.full((rows, len(ids) + 2), MISSING, np.uint64)
    for i, names in enumerate([*([name] for name in ids), list(styles), stored["contents"]]):
        if names and columns.keys() >= set(names):
            found[:, i] = groups.row_keys(columns[name] for name in names)
    return found


def matches(keys: np.ndarray, seen: np.ndarray, basis: str) -> np.ndarray:
    """A mask of the rows that were trained on, given the keys of both."""
    stored, found = json.loads(basis), np.zeros(len(keys), bool)
    ids = [*stored["ids"], *stored["group"]]
    for i, (new, old) in enumerate(zip(keys.T, seen.T, strict=True)):
        old = groups.without_placeholders(old) if i < len(stored["ids"]) else old
        if (is_id := i < len(ids)) and not new.any():
            console.warn(f"the rows to score have no {ids[i]}, so they are taken to have new ones.")
        if (rest := ~found).any():
            found[rest] = _copies(new[rest], old[old != MISSING], 0 if is_id else stored["chance"])
    return found


def _copies(new: np.ndarray, old: np.ndarray, chance: float) -> np.ndarray:
    """The rows that match a trained row, unless chance explains the matches.

    Where few different rows are possible, new rows equal trained ones too. Dropping those would
    leave only unusual rows to score.
    """
    is_old = np.isin(new, old)
    if not is_old.any() or (chance := min(chance, (groups.sizes(old) > 1).mean())) < NEGLIGIBLE:
        return is_old
    # Each trained row accounts for one row of the file at most.
    order, ordered_old = np.argsort(new, kind="stable"), np.sort(old)
    occurrence = np.argsort(order) - np.searchsorted(new[order], new)
    times_trained = np.searchsorted(ordered_old, new, "right") - np.searchsorted(ordered_old, new)
    copies = occurrence < times_trained
    has_every_trained_row = copies.sum() >= 0.99 * len(old)
    beyond_chance = is_old.mean() > chance + 3 * np.sqrt(chance * (1 - chance) / len(new))
    return copies & (has_every_trained_row or beyond_chance)
