"""Scores of a binary classifier, exact and not by a grid of thresholds."""

from typing import Any

import numpy as np


def binary_metrics(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    """`pr_auc` is average precision. The areas are None if only one class occurs."""
    positive, p = labels == 1, probabilities.astype(np.float64)
    likelihoods = np.where(positive, p, 1 - p).clip(np.finfo(np.float32).eps)
    metrics: dict[str, Any] = {
        "loss": float(-np.log(likelihoods).mean()),
        "accuracy": float(((p > 0.5) == positive).mean()),
        "auc": None,
        "pr_auc": None,
    }
    if positive.any() and not positive.all():
        _, rank = np.unique(-p, return_inverse=True)  # Ties pass a threshold together.
        hits, alarms = np.bincount(rank, positive), np.bincount(rank, ~positive)
        found, false = hits.cumsum(), alarms.cumsum()
        metrics["auc"] = float(alarms @ (found - hits / 2) / (found[-1] * false[-1]))
        metrics["pr_auc"] = float(hits @ (found / (found + false)) / found[-1])
    return metrics


def by_group(groups: np.ndarray, labels: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    """Accuracy and error rates within each group. A rate over no rows is None."""
    wrong = (probabilities > 0.5) != (labels == 1)

    def rate(events: np.ndarray, among: np.ndarray) -> float | None:
        return float(events[among].mean()) if among.any() else None

    report = {}
    for group in np.unique(groups):
        members = groups == group
        report[str(group)] = {
            "rows": int(members.sum()),
            "accuracy": rate(~wrong, members),
            "false_positive_rate": rate(wrong, members & (labels == 0)),
            "false_negative_rate": rate(wrong, members & (labels == 1)),
        }
    return report


def groups_in_words(reports: dict[str, dict[str, Any]]) -> str:
    """A table of `by_group`'s reports for several columns."""
    lines = [f"{'':30}{'rows':>8}{'accuracy':>11}{'false pos.':>11}{'false neg.':>11}"]
    for column, report in reports.items():
        for group, scores in report.items():
            rows, *rates = scores.values()
            cells = "".join(f"{'-' if rate is None else f'{rate:.1%}':>11}" for rate in rates)
            lines.append(f"{f'{column}: {group}':30}{rows:8,}{cells}")
    return "\n".join(lines) if reports else ""
