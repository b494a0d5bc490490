"""A text classifier's scores, as numbers and in words."""

import collections
import statistics
from collections.abc import Sequence
from typing import cast

import numpy as np

from common.base import console
from common.data.classification.reading import normalized

Scores = dict[str, float | list[dict[str, str | float]]]

SHARES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.5)  # The shares of texts answered, for the accuracy curve.
CONFUSIONS = 10


def summarize(
    labels: Sequence[str],
    predictions: np.ndarray,
    probabilities: np.ndarray,
    threshold: float,
    classes: Sequence[str],
) -> Scores:
    """A text whose label is not among `classes` counts as wrong, and ought to be declined."""
    exact, folded = set(classes), {normalized(name): name for name in classes}
    labels = [name if name in exact else folded.get(normalized(name), name) for name in labels]
    is_right, is_answered = predictions == np.array(labels, object), probabilities >= threshold
    true, predicted = collections.Counter(labels), collections.Counter(predictions)
    right = collections.Counter(predictions[is_right])
    f1 = (2 * right[name] / (true[name] + predicted[name]) for name in true | predicted)
    scores: Scores = {
        "accuracy": float(is_right.mean()),
        "macro_f1": statistics.fmean(f1),
        "answered": float(is_answered.mean()),
    }
    if is_answered.any():
        scores["accuracy_when_answered"] = float(is_right[is_answered].mean())
    if unknown := [i for i, name in enumerate(labels) if name not in exact]:
        console.say(
            f"The labels of {console.count(len(unknown), 'text')}, such as "
            f"{_short(labels[unknown[0]])}, were not in the training data. They count as errors."
        )
        scores["unknown_declined"] = float(1 - is_answered[unknown].mean())

    cuts = np.quantile(probabilities, 1 - np.array(SHARES), method="lower")
    scores["accuracy_by_share_answered"] = [
        {
            "answered": float((probabilities >= cut).mean()),
            "accuracy": float(is_right[probabilities >= cut].mean()),
            "min_confidence": float(cut),
        }
        for cut in np.unique(cuts)
    ]
    errors = collections.Counter(p for p in zip(labels, predictions, strict=True) if p[0] != p[1])
    scores["most_confused"] = [
        {"label": label, "prediction": prediction, "count": count}
        for (label, prediction), count in errors.most_common(CONFUSIONS)
    ]
    return scores


def describe_scores(scores: Scores) -> str:
    """Returns the accuracy curve and the most confused classes as text."""
    if not scores:
        return ""
    lines = ["Answered  Accuracy  --min_confidence"]
    for row in cast(list[dict[str, float]], scores["accuracy_by_share_answered"]):
        lines.append("{answered:8.1%}  {accuracy:8.1%}  {min_confidence:16.3g}".format(**row))
    if confused := cast(list[dict[str, str]], scores["most_confused"]):
        lines.append("\nThe most confused classes:")
    for each in confused:
        label, prediction = _short(each["label"]), _short(each["prediction"])
        lines.append(f"{each['count']:8}  {label} predicted as {prediction}")
    return "\n".join(lines)


def _short(label: str) -> str:
    text = " ".join(label.split())
    return f'"{text if len(text) <= 50 else text[:47] + "..."}"'
