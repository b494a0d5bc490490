"""Turns predictions into decisions: a threshold for two classes, or an interval for a number.

Both are computed from the predictions for held-out rows, which training saves.
"""

import dataclasses
import math
import zipfile
from pathlib import Path
from typing import TypeVar

import numpy as np

from common.base import atomic
from common.base.backend import tf
from common.base.errors import UserError
from common.data.tables.settings import PredictionSettings
from common.data.tables.targets import Label, Quantity, Target
from common.nn.metrics.binary import Scores, precision_and_recall

Array = TypeVar("Array", np.ndarray, tf.Tensor)

FILE = "validation.npz"


class NoDecision:
    """Adds nothing to the predictions."""

    def metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Scores:
        return {}

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def serving_outputs(self, predictions: tf.Tensor) -> dict[str, tf.Tensor]:
        return {}


@dataclasses.dataclass(frozen=True)
class Threshold:
    """Decides for the positive class where its probability is at least `value`."""

    label: Label
    value: float

    @staticmethod
    def with_best_f1(label: Label, labels: np.ndarray, probabilities: np.ndarray) -> "Threshold":
        """The threshold with the best F1 score. It lies halfway between two rows' probabilities."""
        if not 0 < labels.sum() < len(labels):
            return Threshold(label, 0.5)
        values, places = np.unique(probabilities.astype(float), return_inverse=True)
        flagged, found = (np.bincount(places, w)[::-1].cumsum()[::-1] for w in (None, labels))
        best = int(np.argmax(2 * found / (flagged + labels.sum())))
        middle = (values[best] + (values[best - 1] if best else 0)) / 2
        return Threshold(label, float(f"{middle:.6g}"))

    def metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Scores:
        return {"threshold": self.value, **precision_and_recall(labels, predictions >= self.value)}

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        is_positive = predictions >= self.value
        return {"decision": np.array(self.label.classes, object)[is_positive.astype(int)]}

    def serving_outputs(self, predictions: tf.Tensor) -> dict[str, tf.Tensor]:
        negative, positive = self.label.classes
        return {"decision": tf.where(predictions >= self.value, positive, negative)}


@dataclasses.dataclass(frozen=True)
class Interval:
    """A conformal prediction interval. Its width is a quantile of the errors on held-out rows."""

    label: Quantity
    margin: float

    @staticmethod
    def covering(
        share: float, label: Quantity, labels: np.ndarray, predictions: np.ndarray
    ) -> "Interval":
        errors = np.sort(np.abs(labels - predictions) / Interval(label, 1.0)._widths(predictions))
        if (rank := math.ceil(round((len(errors) + 1) * share, 9))) > len(errors):
            needed = math.ceil(round(share / (1 - share), 6))
            raise UserError(
                f"--interval={share} needs {needed:,} held-out rows, and "
                f"this run has {len(errors):,}. Lower it, or train on more rows."
            )
        return Interval(label, float(errors[rank - 1]))

    def _widths(self, predictions: Array) -> Array:
        """The errors of a skewed label, such as a price, grow with its size."""
        if self.label.skewed:
            return self.margin * (predictions + self.label.guess / 10)
        return self.margin + 0 * predictions

    def metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Scores:
        lower, upper = self.columns(predictions).values()
        coverage = float(((lower <= labels) & (labels <= upper)).mean())
        return {"coverage": coverage, "interval_width": float((upper - lower).mean())}

    def columns(self, predictions: np.ndarray) -> dict[str, np.ndarray]:
        widths = self._widths(predictions)
        return {
            "lower": np.maximum(predictions - widths, self.label.floor),
            "upper": predictions + widths,
        }

    def serving_outputs(self, predictions: tf.Tensor) -> dict[str, tf.Tensor]:
        widths = self._widths(predictions)
        return {
            "lower": tf.maximum(predictions - widths, self.label.floor),
            "upper": predictions + widths,
        }


DecisionRule = NoDecision | Threshold | Interval


def save_held_out(folder: Path, labels: np.ndarray, predictions: np.ndarray) -> None:
    with atomic.replacing(folder / FILE) as file:
        best = predictions.max(axis=1) if predictions.ndim == 2 else predictions
        np.savez(file, labels=labels, predictions=best)


def decision_rule(label: Target, settings: PredictionSettings, folder: Path) -> DecisionRule:
    """What --threshold or --interval asks for, given the held-out predictions in the run folder."""
    settings.check_task(label.task)
    if isinstance(label, Label) and settings.threshold != "auto":
        return Threshold(label, float(settings.threshold))
    if isinstance(label, Label) and (folder / FILE).exists():
        return Threshold.with_best_f1(label, *_held_out(folder))
    if isinstance(label, Quantity) and settings.interval:
        return Interval.covering(settings.interval, label, *_held_out(folder))
    return NoDecision()


def _held_out(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with (folder / FILE).open("rb") as file, np.load(file) as stored:
            return stored["labels"], stored["predictions"]
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError):
        raise UserError(
            f"{folder / FILE}, which has the held-out predictions, is missing or damaged.\n"
            "Run the training command again. It writes that file without retraining."
        ) from None
