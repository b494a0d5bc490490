"""Scores of a regression, in the label's units."""

import numpy as np

from common.nn.metrics.binary import Scores


def regression_metrics(labels: np.ndarray, predictions: np.ndarray) -> Scores:
    """`r2` is None if all labels are the same."""
    errors, variance = predictions.astype(float) - labels, labels.var(dtype=float)
    squared = float(np.mean(errors**2))
    return {
        "rmse": squared**0.5,
        "mae": float(np.abs(errors).mean()),
        "r2": float(1 - squared / variance) if variance else None,
    }
