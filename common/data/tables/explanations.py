"""Shows which columns a model of a table relies on, overall and for each row.

Both methods change a column and run the model again. They show what the model uses, not what
causes the label.
"""

import collections
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.base.errors import UserError
from common.data.tables.folds import TableRows
from common.data.tables.heads import head_for
from common.data.tables.reading import Table
from common.data.tables.schema import AnyFeatures, Schema
from common.data.tables.screening import MOST_EXPLAINED

SHUFFLED_ROWS = 2000  # A smaller validation set is repeated, to reduce the noise.
QUOTED_CHARACTERS = 40  # Of a text, in a reason.


def _columns(schema: Schema) -> dict[str, list[str]]:
    columns = schema.columns.items()
    explained = [(name, inputs) for name, inputs in columns if inputs[0] in schema.typical]
    return dict(explained or list(columns)[:MOST_EXPLAINED])


def importance(
    schema: Schema, validation: TableRows, predict: Callable[[TableRows], np.ndarray]
) -> dict[str, float]:
    """Permutation importance: how much shuffling each column raises the error, largest first."""
    count = min(SHUFFLED_ROWS, 10 * len(validation.labels))
    random, head = np.random.default_rng(0), head_for(schema.label)
    chosen = np.resize(random.permutation(len(validation.labels)), count)

    def error_with(inputs: list[str]) -> float:
        rows, order = validation.take(chosen), random.permutation(count)
        for name in inputs:
            values = schema.view(rows.features, name)
            values[:] = values[order]
        scores = head.metrics(rows.labels, predict(rows))
        return scores[head.main_metric] or 0.0

    before = error_with([])
    increases = {name: error_with(inputs) - before for name, inputs in _columns(schema).items()}
    return dict(sorted(increases.items(), key=lambda item: -item[1]))


def reasons(
    schema: Schema,
    table: Table,
    features: AnyFeatures,
    predict: Callable[[AnyFeatures], np.ndarray],
    count: int,
) -> dict[str, np.ndarray]:
    """Returns the columns `reason_1` to `reason_COUNT`, with cells such as `tenure=2 (+0.21)`.

    The number is the row's prediction, minus its prediction with a typical value in that column.
    For a multiclass label, the prediction is the probability of the predicted class.
    """
    if not count:
        return {}
    if not schema.typical:
        raise UserError(
            "This run did not store the typical values that --explain needs. "
            "Train a new run in another --model_dir."
        )
    answers, columns = predict(features), _columns(schema)
    effects = np.zeros((len(columns), len(table)), np.float32)
    for effect, inputs in zip(effects, columns.values(), strict=True):
        changed, differs = features.take(np.arange(len(table))), np.zeros(len(table), bool)
        for name in inputs:
            values = schema.view(changed, name)
            typical = _typical(schema, name, values)
            differs |= (values != typical).reshape(len(table), -1).any(axis=1)
            values[:] = typical
        if len(rows := np.flatnonzero(differs)):
            change = answers[rows] - predict(changed.take(rows))
            is_multiclass = answers.ndim == 2
            picked = (np.arange(len(rows)), answers[rows].argmax(axis=1)) if is_multiclass else ()
            effect[rows] = change[picked]

    def stated(name: str) -> pa.Array:
        cells = table.cells[name].combine_chunks()
        if name in schema.text:
            cells = pc.replace_substring_regex(
                cells, rf"(?s)^(.{{{QUOTED_CHARACTERS}}}).+", r"\1..."
            )
        return pc.binary_join_element_wise(f"{name}=", cells, "")

    rows, cells = np.arange(len(table)), pa.chunked_array(map(stated, columns))
    found = {}
    for place, chosen in enumerate(np.argsort(-np.abs(effects), axis=0, kind="stable")[:count], 1):
        amounts = [f" ({float(f'{value:.3g}'):+g})" for value in effects[chosen, rows].tolist()]
        texts = pc.binary_join_element_wise(cells.take(chosen * len(rows) + rows), amounts, "")
        found[f"reason_{place}"] = texts.to_numpy()
    return found


def _typical(schema: Schema, name: str, values: np.ndarray) -> np.ndarray:
    """The value to compare each row with: the median, the commonest category, or no text.

    A row that has the commonest category is compared with the next most common one.
    """
    if name in schema.text:
        return np.zeros_like(values)
    quantiles = schema.typical[name]
    ranked = [value for value, _ in collections.Counter(quantiles).most_common()]
    if name in schema.numeric and len(ranked) > 2:
        return np.full_like(values, quantiles[len(quantiles) // 2])
    return np.where(values == ranked[0], ranked[:2][-1], ranked[0]).astype(values.dtype)
