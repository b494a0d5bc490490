"""Metrics of a binary classifier, overall and for each group of rows."""

from collections.abc import Mapping

import numpy as np

Scores = dict[str, float | None]


def log_loss(likelihoods: np.ndarray) -> float:
    """The mean cross-entropy, from the probability that the model gave to each true label."""
    return float(-np.log(likelihoods.clip(np.finfo(np.float32).eps), dtype=float).mean())


def binary_metrics(labels: np.ndarray, probabilities: np.ndarray) -> Scores:
    """`pr_auc` is the average precision. Both areas are None if only one class occurs."""
    from sklearn import metrics  # Importing it takes a second, which --help should not wait for.

    positive, p = labels == 1, probabilities.astype(np.float64)
    has_areas = positive.any() and not positive.all() and np.isfinite(p).all()
    return {
        "loss": log_loss(np.where(positive, p, 1 - p)),
        "accuracy": float(((p > 0.5) == positive).mean()),
        "auc": float(metrics.roc_auc_score(positive, p)) if has_areas else None,
        "pr_auc": float(metrics.average_precision_score(positive, p)) if has_areas else None,
    }


def by_group(
    groups: np.ndarray, labels: np.ndarray, probabilities: np.ndarray
) -> dict[str, Scores]:
    """The accuracy and both error rates within each group. A rate over no rows is None."""
    names, members = np.unique(groups, return_inverse=True)
    counts = np.zeros((len(names), 2, 2), int)  # [group, label, prediction]
    np.add.at(counts, (members, (labels == 1).astype(int), (probabilities > 0.5).astype(int)), 1)

    def rate(events: int, total: int) -> float | None:
        return events / total if total else None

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
    """Formats the results of `by_group` for several columns as a table."""
    lines = [f"{'':30}{'rows':>8}{'accuracy':>11}{'false pos.':>11}{'false neg.':>11}"]
    for column, report in reports.items():
        for group, scores in report.items():
            rows, *rates = scores.values()
            cells = "".join(f"{'-' if rate is None else f'{rate:.1%}':>11}" for rate in rates)
            lines.append(f"{f'{column}: {group}':30}{rows:8,}{cells}")
    return "\n".join(lines) if reports else ""
