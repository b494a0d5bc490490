"""Reports how well a model of a table does, as scores, text and charts, for any task."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.base import atomic, console
from common.data.tables import decisions, drift, explanations, synthetic
from common.data.tables.decisions import DecisionRule, Threshold, decision_rule
from common.data.tables.drift import DriftCheck
from common.data.tables.folds import TableRows, TrainingRows, labelled
from common.data.tables.heads import head_for
from common.data.tables.names import names_in
from common.data.tables.reading import Table
from common.data.tables.schema import Schema
from common.data.tables.settings import PredictionSettings
from common.data.tables.targets import Classes, Label, Target
from common.nn.metrics import pictures
from common.nn.metrics.binary import Scores, by_group, groups_in_words

MAX_DRAWN = 30  # Classes or columns in a chart.
MAX_LISTED = 10  # Columns in the printed importances.
MAX_GROUPS = 100  # Of one column, in the scores. Smaller groups are reported together.

Groups = dict[str, dict[str, Scores]]  # By column, then by value.
Predict = Callable[..., np.ndarray]


class ValidationReport(NamedTuple):
    scores: Scores
    charts: dict[str, np.ndarray]  # For TensorBoard.
    details: dict[str, object]  # For results.json.
    text: str


class TestReport(NamedTuple):
    scores: dict[str, object]  # The metrics, and "groups", and "drift" if a column has drifted.
    baseline: Scores  # The metrics of the trivial guess.
    text: str


def validate(
    schema: Schema, rows: TrainingRows, predict: Predict, settings: PredictionSettings, folder: Path
) -> ValidationReport:
    """Scores the trained model on the held-out rows, and measures the importance of each column.

    It saves what predictions will need in the run folder: the held-out predictions, for the
    decision threshold and the intervals, and the ranges of the columns, for the drift check.
    """
    label, head, held_out = schema.label, head_for(schema.label), rows.held_out

    def out_of_fold(rows: TableRows) -> np.ndarray:
        return predict(rows.features, rows.held_out)

    answers = out_of_fold(held_out)
    decisions.save_held_out(folder, held_out.labels, answers)
    _save_row_losses(folder, label, rows, answers)

    labels, answers = rows.validation.labels, answers[rows.validated]
    scores = head.metrics(labels, answers)
    importance = explanations.importance(schema, rows.validation, out_of_fold)
    errors = (each.get(head.main_metric) or 0 for each in (scores, of_trivial_guess(label, labels)))
    checked = drift.columns_that_matter(importance, *errors)
    check = DriftCheck.fit(schema, rows.table, rows.train.features, checked, settings.split_by_time)
    check.save(folder)

    rule = decision_rule(label, settings, folder)
    threshold = rule.value if isinstance(rule, Threshold) else 0.5
    return ValidationReport(
        scores | rule.metrics(labels, answers),
        charts(label, labels, answers, importance, threshold),
        {"task": label.task, "importance": importance, **rows.validation.identity()},
        in_words(label, {}, importance),
    )


def test(
    schema: Schema, table: Table, predict: Predict, settings: PredictionSettings, folder: Path
) -> TestReport:
    """Scores a table overall, by group, and for the trivial guess. It warns about drift."""
    label, (table, features, labels) = schema.label, labelled(table, schema)
    answers, rule = predict(features), decision_rule(label, settings, folder)
    groups = of_groups(label, table, labels, answers, settings.group_columns, rule)
    scores = with_groups(label, labels, answers, groups) | rule.metrics(labels, answers)

    check = DriftCheck.load(folder, schema)
    check.count(table, features)
    if problem := check.describe(table.path):
        console.warn(problem)
        scores["drift"] = check.drifted()
    elif check.has_marks:
        marks = check.marks(table, features)
        if (rows := np.flatnonzero(marks != "")).size > len(table) / 100:
            console.warn(
                f"{console.count(len(rows), 'row')} of the {len(table):,} scored are unlike the "
                f"training data. The first is {table.where(rows[0])}: {marks[rows[0]]}."
            )
    return TestReport(scores, of_trivial_guess(label, labels), groups_in_words(groups))


def metrics(label: Target, labels: np.ndarray, answers: np.ndarray) -> Scores:
    return head_for(label).metrics(labels, answers)


def of_trivial_guess(label: Target, labels: np.ndarray) -> Scores:
    """The metrics of always predicting the training mean, or the training class frequencies."""
    if label.guess is None:
        return {}
    return metrics(label, labels, np.repeat([label.guess], len(labels), axis=0))


def of_groups(
    label: Target,
    table: Table,
    labels: np.ndarray,
    answers: np.ndarray,
    columns: str,
    rule: DecisionRule | None = None,
) -> Groups:
    """Scores each value of the `columns`, as in "race,sex", that the table has.

    The synthetic table gets no such report, because its rows say nothing about real people.
    """

    def within(values: np.ndarray) -> dict[str, Scores]:
        names, members, sizes = np.unique(values, return_inverse=True, return_counts=True)
        if len(smallest := np.argsort(-sizes, kind="stable")[MAX_GROUPS:]):
            names[smallest] = f"({len(smallest):,} smaller groups)"
        values = names[members]
        found: dict[str, Scores] = {}
        for name in np.unique(names):
            rows = values == name
            outcome = labels[rows], answers[rows]
            if isinstance(label, Label):
                found |= by_group(values[rows], *outcome)
            else:
                found[name] = {"rows": int(rows.sum()), **metrics(label, *outcome)}
            found[name] |= rule.metrics(*outcome) if rule else {}
            found[name].pop("threshold", None)
        return found

    names = [] if table.path == synthetic.NAME else names_in(columns, table.names)
    return {name: within(table.categories(name)) for name in names if name in table.names}


def with_groups(
    label: Target, labels: np.ndarray, answers: np.ndarray, groups: Groups
) -> dict[str, object]:
    """The metrics, with the result of `of_groups` under the key "groups"."""
    return {**metrics(label, labels, answers), "groups": groups}


def in_words(label: Target, groups: Groups, importance: Mapping[str, float]) -> str:
    metric = head_for(label).main_metric
    lines = [f"Columns that matter most (increase in validation {metric} when shuffled):"]
    lines += [f"  {name:24}{value:12.4f}" for name, value in list(importance.items())[:MAX_LISTED]]
    return "\n".join([*lines, "", groups_in_words(groups)]).rstrip()


def _save_row_losses(folder: Path, label: Target, rows: TrainingRows, answers: np.ndarray) -> None:
    """Saves each row's loss, or NaN if no member held it out. The validation split comes last.

    A sweep uses this to compare runs with different folds on the rows that all of them held out.
    """
    losses = np.full(len(rows.is_held_out), np.nan)
    losses[rows.is_held_out] = head_for(label).row_errors(rows.held_out.labels, answers)
    metric = "mse" if label.task == "regression" else "loss"
    with atomic.replacing(folder / "row_losses.npz") as file:
        np.savez_compressed(file, losses=losses, metric=metric, target=f"{label.task} {label.name}")


def charts(
    label: Target,
    labels: np.ndarray,
    answers: np.ndarray,
    importance: Mapping[str, float],
    threshold: float = 0.5,
) -> dict[str, np.ndarray]:
    """The importances, and either the confusion matrix or predicted against actual values."""
    bars, metric = dict(list(importance.items())[:MAX_DRAWN]), head_for(label).main_metric
    drawn = {"importance": pictures.bars(bars, f"increase in {metric} when shuffled")}
    if isinstance(label, Label):
        names, predicted = label.classes, (answers >= threshold).astype(int)
    elif isinstance(label, Classes):
        names, predicted = label.values, answers.argmax(axis=1)
    else:
        return drawn | {"predicted_against_actual": pictures.against_actual(labels, answers)}
    counts, known = np.zeros((len(names), len(names)), int), labels >= 0
    np.add.at(counts, (labels[known].astype(int), predicted[known]), 1)
    shown = np.sort(np.argsort(-counts.sum(axis=1), kind="stable")[:MAX_DRAWN])  # The commonest.
    matrix = pictures.confusion_matrix(counts[np.ix_(shown, shown)], [names[i] for i in shown])
    return drawn | {"confusion_matrix": matrix}
