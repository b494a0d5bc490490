"""How much each input says of the label by itself: too much, or enough to be worth explaining."""

from collections.abc import Mapping

import numpy as np

from common.base import console
from common.data.tables.reading import Table
from common.data.tables.schema import Schema, category_ids
from common.data.tables.targets import Quantity

SAMPLE_ROWS = 10_000
GIVES_AWAY = 0.96  # Of the label's variance.
MOST_EXPLAINED = 64  # Columns. Each costs passes through the model, which grows with them too.
TYPICAL = (0.1, 0.3, 0.5, 0.7, 0.9)


def screen(
    table: Table, schema: Schema, numeric: Mapping[str, np.ndarray]
) -> dict[str, list[float]]:
    """Warns of columns that give the label away, and returns `Schema.typical`."""
    label, random = schema.label, np.random.default_rng(0)
    is_amount = isinstance(label, Quantity)
    labels = label.encode(table, warn=lambda _: None)
    rows = random.permutation(np.flatnonzero(~np.isnan(labels)))[:SAMPLE_ROWS]
    labels = _ranks(labels[rows]) if is_amount else labels[rows].astype(int)

    strengths, typical = {}, {}
    for name, values in numeric.items():
        places = np.argsort(np.argsort(values[rows], kind="stable"))
        runs = places // 2, places * 8 // len(rows)  # Pairs see any rule, and eighths a faint one.
        strengths[name] = [_explained(groups, labels, is_amount) for groups in runs]
        typical[name] = np.nanquantile(values, TYPICAL, method="nearest").tolist()
    for name, known in schema.categorical.items():
        ids = category_ids(table.cells[name].take(rows), known)
        strengths[name] = [_explained(ids, labels, is_amount)]
        typical[name] = np.quantile(ids, TYPICAL, method="nearest").tolist()

    columns = schema.columns
    bar = GIVES_AWAY - 4 / len(rows)  # A pair or two straddle the places where the label changes.
    leaks = [c for c in columns if any(max(strengths[name]) > bar for name in columns[c])]
    if leaks:
        console.warn(
            f"{' and '.join(leaks[:10])} may leak: alone, {'each' if leaks[1:] else 'it'} gives "
            f"away the label, {label.name}.\nLeave out what is not known until the label is, with "
            f"--exclude_columns={','.join(leaks[:10])}."
        )
    ranked = sorted(columns, key=lambda c: -max(strengths[name][-1] for name in columns[c]))
    return {name: typical[name] for column in ranked[:MOST_EXPLAINED] for name in columns[column]}


def _ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2


def _explained(groups: np.ndarray, labels: np.ndarray, is_amount: bool) -> float:
    """Adjusted R² of the labels' means in `groups`. Classes count as one-hot vectors."""

    def variance_within(groups: np.ndarray) -> float:
        sizes = np.bincount(groups)
        if is_amount:
            between = (np.bincount(groups, labels) ** 2 / np.maximum(sizes, 1)).sum()
            squares = labels @ labels - between
        else:
            classes = labels.max() + 1
            cells, counts = np.unique(groups * classes + labels, return_counts=True)
            squares = len(labels) - (counts**2 / sizes[cells // classes]).sum()
        freedom = len(labels) - np.count_nonzero(sizes)
        return squares / freedom if freedom >= 5 else np.inf

    whole = variance_within(np.zeros_like(groups))
    return 1 - variance_within(groups) / whole if 0 < whole < np.inf else 0.0
