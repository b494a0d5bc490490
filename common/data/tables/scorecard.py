"""Reports how well a model of a table does, as scores, text and charts, for any task."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from common.data.tables import synthetic
from common.data.tables.heads import head_for
from common.data.tables.reading import Table
from common.data.tables.schema import Features
from common.data.tables.settings import names_in
from common.data.tables.targets import Classes, Label, Target
from common.nn.metrics import pictures
from common.nn.metrics.binary import Scores, by_group, groups_in_words

MAX_DRAWN = 30  # Classes or columns in a chart.
MAX_LISTED = 10  # Columns in the printed importances.

Groups = dict[str, dict[str, Scores]]  # By column, then by value.


class Report(NamedTuple):
    scores: dict[str, object]  # The metrics, with `groups` under the key "groups".
    groups: Groups
    baseline: Scores  # The metrics of the trivial guess.


def report(
    label: Target,
    rows: tuple[Table, Features, np.ndarray],
    predict: Callable[[Features], np.ndarray],
    group_columns: str,
) -> Report:
    """Scores the `rows` that `labelled` returns: overall, by group, and for the trivial guess."""
    table, features, labels = rows
    answers = predict(features)
    groups = of_groups(label, table, labels, answers, group_columns)
    scores = with_groups(label, labels, answers, groups)
    return Report(scores, groups, of_trivial_guess(label, labels))


def metrics(label: Target, labels: np.ndarray, answers: np.ndarray) -> Scores:
    return head_for(label).metrics(labels, answers)


def of_trivial_guess(label: Target, labels: np.ndarray) -> Scores:
    """The metrics of always predicting the training mean, or the training class frequencies."""
    if label.guess is None:
        return {}
    return metrics(label, labels, np.repeat([label.guess], len(labels), axis=0))


def of_groups(
    label: Target, table: Table, labels: np.ndarray, answers: np.ndarray, columns: str
) -> Groups:
    """Scores each value of the `columns`, as in "race,sex", that the table has.

    The synthetic table gets no such report, because its rows say nothing about real people.
    """
    if table.path == synthetic.NAME:
        return {}

    def within(groups: np.ndarray) -> dict[str, Scores]:
        if isinstance(label, Label):
            return by_group(groups, labels, answers)
        names, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        rows_of_each = np.split(np.argsort(members), sizes.cumsum()[:-1])
        return {
            name: {"rows": len(rows), **metrics(label, labels[rows], answers[rows])}
            for name, rows in zip(names, rows_of_each, strict=True)
        }

    return {
        name: within(table.categories(name)) for name in names_in(columns) if name in table.names
    }


def with_groups(
    label: Target, labels: np.ndarray, answers: np.ndarray, groups: Groups
) -> dict[str, object]:
    """The metrics, with the result of `of_groups` under the key "groups"."""
    return {**metrics(label, labels, answers), "groups": groups}


def in_words(label: Target, groups: Groups, importance: Mapping[str, float]) -> str:
    metric = main_metric(label)
    lines = [f"Columns that matter most (increase in validation {metric} when shuffled):"]
    lines += [f"  {name:24}{value:12.4f}" for name, value in list(importance.items())[:MAX_LISTED]]
    if isinstance(label, Label):
        return "\n\n".join(filter(None, ["\n".join(lines), groups_in_words(groups)]))
    for column, values in groups.items():
        lines.append("")
        for value, scores in values.items():
            rows, error = scores["rows"], scores[metric]
            lines.append(f"{f'{column}: {value}':30}{rows:8,} rows, {metric} {error:.4f}")
    return "\n".join(lines)


def main_metric(label: Target) -> str:
    return "rmse" if label.task == "regression" else "loss"


def charts(
    label: Target, labels: np.ndarray, answers: np.ndarray, importance: Mapping[str, float]
) -> dict[str, np.ndarray]:
    """The importances, and either the confusion matrix or predicted against actual values."""
    bars = dict(list(importance.items())[:MAX_DRAWN])
    drawn = {"importance": pictures.bars(bars, f"increase in {main_metric(label)} when shuffled")}
    if isinstance(label, Label):
        names, predicted = [label.negative, label.positive], (answers > 0.5).astype(int)
    elif isinstance(label, Classes):
        names, predicted = label.values, answers.argmax(axis=1)
    else:
        return drawn | {"predicted_against_actual": pictures.against_actual(labels, answers)}
    return drawn | {"confusion_matrix": _confusion_chart(labels.astype(int), predicted, names)}


def _confusion_chart(labels: np.ndarray, predicted: np.ndarray, names: list[str]) -> np.ndarray:
    """Shows the most frequent classes."""
    from sklearn.metrics import confusion_matrix  # Too slow an import for --help.

    counts = np.zeros((len(names), len(names)), int)
    if (labels >= 0).any():  # A label of -1 is a class that training never saw.
        counts = confusion_matrix(labels, predicted, labels=np.arange(len(names)))
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:MAX_DRAWN])
    return pictures.confusion_matrix(counts[np.ix_(shown, shown)], [names[i] for i in shown])
