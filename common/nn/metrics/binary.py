"""Scores of a binary classifier, exact and not by a grid of thresholds."""

from collections.abc import Mapping

import numpy as np

Scores = dict[str, float | None]


def binary_metrics(labels: np.ndarray, probabilities: np.ndarray) -> Scores:
    """`pr_auc` is average precision. The areas are None if only one class occurs."""
    positive, p = labels == 1, probabilities.astype(np.float64)
    likelihoods = np.where(positive, p, 1 - p).clip(np.finfo(np.float32).eps)
    metrics: Scores = {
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


def by_group(
    groups: np.ndarray, labels: np.ndarray, probabilities: np.ndarray
) -> dict[str, Scores]:
    """Accuracy and error rates within each group. A rate over no rows is None."""
    names, members = np.unique(groups, return_inverse=True)
    counts = np.zeros((len(names), 2, 2), int)  # [group, label, guess]
    np.add.at(counts, (members, (labels == 1).astype(int), (probabilities > 0.5).astype(int)), 1)

    def rate(events: int, among: int) -> float | None:
        return events / among if among else None

    return {
        str(name): {
            "rows": tn + fp + fn + tp,
            "accuracy": rate(tn + tp, tn + fp + fn + tp),
            "false_positive_rate": rate(fp, tn + fp),
            "false_negative_rate": rate(fn, fn + tp),
        }
        for name, ((tn, fp), (fn, tp)) in zip(names, counts.tolist(), strict=True)
    }


def groups_in_words(reports: Mapping[str, Mapping[str, Scores]]) -> str:
    """A table of `by_group`'s reports for several columns."""
    lines = [f"{'':30}{'rows':>8}{'accuracy':>11}{'false pos.':>11}{'false neg.':>11}"]
    for column, report in reports.items():
        for group, scores in report.items():
            rows, *rates = scores.values()
            cells = "".join(f"{'-' if rate is None else f'{rate:.1%}':>11}" for rate in rates)
            lines.append(f"{f'{column}: {group}':30}{rows:8,}{cells}")
    return "\n".join(lines) if reports else ""
