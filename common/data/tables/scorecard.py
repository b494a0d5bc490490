"""How well a model of a table does, in numbers, words and pictures, for any kind of label."""

from collections.abc import Mapping

import numpy as np

from common.data.tables.inference import names_in
from common.data.tables.reading import Table
from common.data.tables.targets import Classes, Label, Target
from common.nn.metrics import pictures
from common.nn.metrics.amounts import regression_metrics
from common.nn.metrics.binary import Scores, binary_metrics, by_group, groups_in_words
from common.nn.metrics.classes import class_metrics, confusion

MOST_DRAWN = 30  # Classes or columns.
MOST_LISTED = 10  # Columns.

Groups = dict[str, dict[str, Scores]]  # By column, then by value.


def metrics(label: Target, labels: np.ndarray, answers: np.ndarray) -> Scores:
    """A regression's `loss` is the one that it is trained on, which has no unit."""
    if isinstance(label, Label):
        return binary_metrics(labels, answers)
    if isinstance(label, Classes):
        return class_metrics(labels, answers)
    actual, predicted = labels.astype(float), answers.astype(float)
    losses = ((actual - predicted) / label.spread) ** 2 / 2
    if label.skewed:
        actual, predicted = actual.clip(1e-30), predicted.clip(1e-30)
        deviance = (actual * np.log(actual / predicted) - actual + predicted) / label.guess
        losses = deviance / label.log_spread**2
    return {"loss": float(losses.mean()), **regression_metrics(labels, answers)}


def of_trivial_guess(label: Target, labels: np.ndarray) -> Scores:
    """The `metrics` of always giving training's mean, or its share of each class."""
    if label.guess is None:
        return {}
    return metrics(label, labels, np.repeat([label.guess], len(labels), axis=0))


def of_groups(
    label: Target, table: Table, labels: np.ndarray, answers: np.ndarray, columns: str
) -> Groups:
    """Scores for each value of those `columns`, as in "race,sex", that the table has."""

    def within(groups: np.ndarray) -> dict[str, Scores]:
        if isinstance(label, Label):
            return by_group(groups, labels, answers)
        names, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        each = zip(names, np.split(np.argsort(members), sizes.cumsum()[:-1]), strict=True)
        return {n: {"rows": len(r), **metrics(label, labels[r], answers[r])} for n, r in each}

    return {
        name: within(table.categories(name)) for name in names_in(columns) if name in table.names
    }


def with_groups(
    label: Target, labels: np.ndarray, answers: np.ndarray, groups: Groups
) -> dict[str, object]:
    """The `metrics`, with what `of_groups` gave under "groups", as they are reported."""
    return {**metrics(label, labels, answers), "groups": groups}


def in_words(label: Target, groups: Groups, importance: Mapping[str, float]) -> str:
    top = list(importance.items())[:MOST_LISTED]
    lines = [f"Columns that matter most (rise in validation {error_of(label)} when shuffled):"]
    lines += [f"  {name:24}{rise:12.4f}" for name, rise in top]
    if isinstance(label, Label):
        return "\n\n".join(filter(None, ["\n".join(lines), groups_in_words(groups)]))
    for column, report in groups.items():
        lines.append("")
        for value, scores in report.items():
            rows, error = scores["rows"], scores[error_of(label)]
            lines.append(f"{f'{column}: {value}':30}{rows:8,} rows, {error_of(label)} {error:.4f}")
    return "\n".join(lines)


def error_of(label: Target) -> str:
    """The one metric that says most."""
    return "rmse" if label.task == "regression" else "loss"


def charts(
    label: Target, labels: np.ndarray, answers: np.ndarray, importance: Mapping[str, float]
) -> dict[str, np.ndarray]:
    bars = dict(list(importance.items())[:MOST_DRAWN])
    drawn = {"importance": pictures.bars(bars, f"rise in {error_of(label)} when shuffled")}
    if isinstance(label, Label):
        names, guesses = [label.negative, label.positive], (answers > 0.5).astype(int)
    elif isinstance(label, Classes):
        names, guesses = label.values, answers.argmax(axis=1)
    else:
        return drawn | {"predicted_against_actual": pictures.against_actual(labels, answers)}
    counts = confusion(labels, guesses, len(names))
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:MOST_DRAWN])
    matrix = pictures.confusion_matrix(counts[np.ix_(shown, shown)], [names[i] for i in shown])
    return drawn | {"confusion_matrix": matrix}
