"""Scores of a classifier of several classes. A label of -1 is a class that it cannot give."""

import numpy as np

from common.nn.metrics.binary import Scores


def class_metrics(labels: np.ndarray, probabilities: np.ndarray) -> Scores:
    """`probabilities` is [rows, classes]."""
    labels = labels.astype(int)
    likelihoods = np.where(labels < 0, 0, probabilities[np.arange(len(labels)), labels])
    return {
        "loss": float(-np.log(likelihoods.clip(np.finfo(np.float32).eps), dtype=float).mean()),
        "accuracy": float((probabilities.argmax(axis=1) == labels).mean()),
    }


def confusion(labels: np.ndarray, guesses: np.ndarray, classes: int) -> np.ndarray:
    """Counts of rows, [actual class, predicted class]."""
    cells = (labels.astype(int) * classes + guesses)[labels >= 0]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)
