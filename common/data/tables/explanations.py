"""Shows which columns a model of a table relies on, overall and for each row.

Both methods change a column and run the model again. They show what the model uses, not what
causes the label.
"""

from collections.abc import Callable, Iterator

import numpy as np

from common.base.errors import UserError
from common.data.tables import scorecard
from common.data.tables.folds import TableRows
from common.data.tables.reading import Table
from common.data.tables.schema import Features, Schema
from common.data.tables.screening import MOST_EXPLAINED, TYPICAL

SHUFFLED_ROWS = 2000  # A smaller validation set is repeated, to reduce the noise.


def _columns(schema: Schema) -> dict[str, list[str]]:
    columns = schema.columns.items()
    explained = [(name, inputs) for name, inputs in columns if inputs[0] in schema.typical]
    return dict(explained or list(columns)[:MOST_EXPLAINED])


def _views(features: Features, schema: Schema, inputs: list[str]) -> Iterator[np.ndarray]:
    """Yields a writable view of each of these inputs in `features`."""
    for name in inputs:
        if name in schema.numeric:
            yield features.numbers[:, list(schema.numeric).index(name)]
        else:
            yield features.categories[:, list(schema.categorical).index(name)]


def importance(
    schema: Schema, validation: TableRows, answer: Callable[[TableRows], np.ndarray]
) -> dict[str, float]:
    """Permutation importance: how much shuffling each column raises the error, largest first."""
    count = min(SHUFFLED_ROWS, 10 * len(validation.labels))
    random, metric = np.random.default_rng(0), scorecard.main_metric(schema.label)
    chosen = np.resize(random.permutation(len(validation.labels)), count)

    def error_with(inputs: list[str]) -> float:
        rows, order = validation.take(chosen), random.permutation(count)
        for values in _views(rows.features, schema, inputs):
            values[:] = values[order]
        return scorecard.metrics(schema.label, rows.labels, answer(rows))[metric] or 0.0

    before = error_with([])
    increases = {name: error_with(inputs) - before for name, inputs in _columns(schema).items()}
    return dict(sorted(increases.items(), key=lambda item: -item[1]))


def reasons(
    schema: Schema,
    table: Table,
    features: Features,
    answer: Callable[[Features], np.ndarray],
    count: int,
) -> dict[str, np.ndarray]:
    """Returns the columns `reason_1` and so on, with cells such as `tenure=2 (+0.21)`.

    The number is the row's prediction, minus its mean prediction over typical values of the column.
    For a multiclass label, the prediction is the probability of the predicted class.
    """
    if not schema.typical:
        raise UserError(
            "This run did not store the typical values that --explain needs. "
            "Train a new run in another --model_dir."
        )
    rows, answers = np.arange(len(table)), answer(features)
    picked = (rows, answers.argmax(axis=1)) if answers.ndim == 2 else (rows,)

    def with_typical(inputs: list[str], which: int) -> np.ndarray:
        changed = features.take(rows)
        for name, values in zip(inputs, _views(changed, schema, inputs), strict=True):
            values[:] = schema.typical[name][which]
        return answer(changed)[picked]

    columns = _columns(schema)
    usual = [[with_typical(inputs, i) for i in range(len(TYPICAL))] for inputs in columns.values()]
    effects = answers[picked] - np.mean(usual, axis=1)  # [columns, rows]
    names, cells = list(columns), [table.cells[name].to_pylist() for name in columns]

    def in_words(column: int, row: int) -> str:
        effect = float(f"{effects[column, row]:.3g}")
        return f"{names[column]}={cells[column][row]} ({effect:+g})"

    ranked = np.argsort(-np.abs(effects), axis=0, kind="stable")[:count]
    return {
        f"reason_{place}": np.array([in_words(c, r) for r, c in enumerate(chosen)], object)
        for place, chosen in enumerate(ranked, 1)
    }
