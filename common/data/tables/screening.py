"""Measures how well each input predicts the label alone, to find leaks and rank the inputs."""

from collections.abc import Mapping

import numpy as np

from common.base import console
from common.data.tables.categories import category_ids
from common.data.tables.reading import Table
from common.data.tables.schema import Schema
from common.data.tables.targets import Quantity

SAMPLE_ROWS = 10_000
LEAK = 0.96  # The share of the label's variance.
MOST_EXPLAINED = 64  # Columns. Explaining one costs several passes through the model.
TYPICAL = (0.1, 0.3, 0.5, 0.7, 0.9)


def screen(
    table: Table, schema: Schema, numeric: Mapping[str, np.ndarray]
) -> dict[str, list[float]]:
    """Warns of columns that give the label away, and returns `Schema.typical`."""
    label, random = schema.label, np.random.default_rng(0)
    regression = isinstance(label, Quantity)
    labels = label.encode(table, warn=lambda _: None)
    rows = random.permutation(np.flatnonzero(~np.isnan(labels)))[:SAMPLE_ROWS]
    if table.groups is not None:  # Among copies of a row, every column predicts the label.
        _, first = np.unique(table.groups[rows], return_index=True)
        rows = rows[np.sort(first)] if len(first) >= 30 else rows
    labels = ranks(labels[rows]) if regression else labels[rows].astype(int)

    strengths, typical = {}, {}
    for name, values in numeric.items():
        places = np.argsort(np.argsort(values[rows], kind="stable"))
        runs = places // 2, places * 8 // len(rows)  # Pairs find any rule; eighths, a weak one.
        strengths[name] = [variance_explained(groups, labels, regression) for groups in runs]
        typical[name] = np.nanquantile(values, TYPICAL, method="nearest").tolist()
    for name, known in schema.categorical.items():
        ids = category_ids(table.cells[name].take(rows), known)
        strengths[name] = [variance_explained(ids, labels, regression)]
        typical[name] = np.quantile(ids, TYPICAL, method="nearest").tolist()
    strengths |= {name: [0.0] for name in schema.text}

    columns = schema.columns
    threshold = LEAK - 4 / len(rows)  # The label changes inside a pair or two.
    leaks = [c for c in columns if any(max(strengths[name]) > threshold for name in columns[c])]
    if leaks:
        console.warn(
            f"{' and '.join(leaks[:10])} may leak the label: {'each' if leaks[1:] else 'it'} "
            f"predicts {label.name} almost perfectly.\nIf a column is not known until the label "
            f"is, leave it out with --exclude_columns={','.join(leaks[:10])}."
        )
    ranked = sorted(columns, key=lambda c: -max(strengths[name][-1] for name in columns[c]))
    explained = [*schema.text, *(name for name in ranked if name not in schema.text)]
    inputs = [name for column in explained[:MOST_EXPLAINED] for name in columns[column]]
    return {name: typical[name] for name in inputs if name in typical}


def ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2


def variance_explained(groups: np.ndarray, labels: np.ndarray, regression: bool) -> float:
    """Adjusted R² of the labels' means in `groups`. Classes count as one-hot vectors."""

    def variance_within(groups: np.ndarray) -> float:
        sizes = np.bincount(groups)
        if regression:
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
