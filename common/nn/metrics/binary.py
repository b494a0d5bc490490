"""Metrics of a binary classifier, overall and for each group of rows."""

from collections.abc import Mapping

import numpy as np

Scores = dict[str, float | None]


MAX_PRINTED_GROUPS = 20  # Of one column.

_TITLES = {"false_positive_rate": "false pos.", "false_negative_rate": "false neg."}
_AMOUNTS = ("loss", "rmse", "mae", "r2", "interval_width")  # The other scores are shares.


def log_losses(likelihoods: np.ndarray) -> np.ndarray:
    """The cross-entropy of each row, from the probability that the model gave to its true label."""
    return -np.log(likelihoods.clip(np.finfo(np.float32).eps), dtype=float)


def binary_metrics(labels: np.ndarray, probabilities: np.ndarray) -> Scores:
    """`pr_auc` is the average precision. Both areas are None if only one class occurs."""
    positive, p = labels == 1, probabilities.astype(np.float64)
    has_areas = positive.any() and not positive.all() and np.isfinite(p).all()
    auc, pr_auc = _areas(positive, p) if has_areas else (None, None)
    return {
        "loss": float(log_losses(np.where(positive, p, 1 - p)).mean()),
        "accuracy": float(((p > 0.5) == positive).mean()),
        "auc": auc,
        "pr_auc": pr_auc,
    }


def _areas(positive: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """The same as scikit-learn's, whose import would be a tenth of a small table's training."""
    _, places = np.unique(-scores, return_inverse=True)  # Equal scores share a threshold.
    hits, misses = np.bincount(places, positive), np.bincount(places, ~positive)
    found, flagged = hits.cumsum(), (hits + misses).cumsum()
    auc = misses @ (found - hits / 2) / (found[-1] * misses.sum())
    return float(auc), float(hits @ (found / flagged) / found[-1])


def _rate(events: int, total: int) -> float | None:
    return float(events / total) if total else None


def precision_and_recall(labels: np.ndarray, flagged: np.ndarray) -> Scores:
    hits = (flagged & (labels == 1)).sum()
    return {"precision": _rate(hits, flagged.sum()), "recall": _rate(hits, (labels == 1).sum())}


def by_group(
    groups: np.ndarray, labels: np.ndarray, probabilities: np.ndarray
) -> dict[str, Scores]:
    """The accuracy and both error rates within each group. A rate over no rows is None."""
    names, members = np.unique(groups, return_inverse=True)
    counts = np.zeros((len(names), 2, 2), int)  # [group, label, prediction]
    np.add.at(counts, (members, (labels == 1).astype(int), (probabilities > 0.5).astype(int)), 1)
    return {
        str(name): {
            "rows": tn + fp + fn + tp,
            "accuracy": _rate(tn + tp, tn + fp + fn + tp),
            "false_positive_rate": _rate(fp, tn + fp),
            "false_negative_rate": _rate(fn, fn + tp),
        }
        for name, ((tn, fp), (fn, tp)) in zip(names, counts.tolist(), strict=True)
    }


def groups_in_words(reports: Mapping[str, Mapping[str, Scores]]) -> str:
    """Formats the scores by group of several columns as a table, with the largest groups only."""
    lines: list[str] = []
    for column, report in reports.items():
        largest = sorted(report, key=lambda group: -(report[group]["rows"] or 0))
        for group in sorted(largest[:MAX_PRINTED_GROUPS]):
            scores = {name: value for name, value in report[group].items() if name != "rows"}
            if not lines:
                titles = "".join(f" {_TITLES.get(name, name):>11}" for name in scores)
                lines.append(f"{'':30}{'rows':>8}{titles}")
            cells = "".join(f" {_cell(name, value):>11}" for name, value in scores.items())
            lines.append(f"{f'{column}: {group}'[:60]:30}{report[group]['rows']:8,}{cells}")
        if rest := largest[MAX_PRINTED_GROUPS:]:
            lines.append(f"{column}: {len(rest):,} more groups are in results.json")
    return "\n".join(lines)


def _cell(name: str, value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}" if name in _AMOUNTS else f"{value:.1%}"
