"""One head for each task, as in tf.estimator. A head turns logits into a loss and predictions.

Logits have the shape [batch, ..., logits_dimension]. Every head is centered on the training
labels, so logits of zero predict their mean or their class frequencies.
"""

import dataclasses
from typing import ClassVar

import numpy as np

from common.base.backend import tf
from common.data.tables.targets import Classes, Label, Quantity, Target
from common.nn.metrics.binary import Scores, binary_metrics, log_losses


@dataclasses.dataclass(frozen=True)
class BinaryClassHead:
    """Sigmoid cross-entropy. A prediction is the probability of the positive label."""

    label: Label
    is_classifier: ClassVar[bool] = True
    main_metric: ClassVar[str] = "loss"
    logits_dimension: ClassVar[int] = 1

    def _centered(self, logits: tf.Tensor) -> tf.Tensor:
        share = self.label.guess or 0.5
        return logits[..., 0] + float(np.log(share / (1 - share)))

    def loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        logits = self._centered(logits)
        return tf.nn.sigmoid_cross_entropy_with_logits(labels + tf.zeros_like(logits), logits)

    def predictions(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(self._centered(logits))

    def serving_outputs(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probability": self.predictions(logits)}

    def metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Scores:
        return binary_metrics(labels, predictions)

    def row_errors(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return log_losses(np.where(labels == 1, predictions, 1 - predictions.astype(float)))


@dataclasses.dataclass(frozen=True)
class MultiClassHead:
    """Softmax cross-entropy. A prediction holds the probability of each class."""

    label: Classes
    is_classifier: ClassVar[bool] = True
    main_metric: ClassVar[str] = "loss"

    @property
    def logits_dimension(self) -> int:
        return len(self.label.values)

    def _centered(self, logits: tf.Tensor) -> tf.Tensor:
        return logits + np.log(self.label.guess, dtype=np.float32)

    def loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        one_hot = tf.one_hot(tf.cast(labels, tf.int32), self.logits_dimension)
        return -tf.reduce_sum(one_hot * tf.nn.log_softmax(self._centered(logits)), axis=-1)

    def predictions(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(self._centered(logits))

    def serving_outputs(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        probabilities = self.predictions(logits)
        return {
            "prediction": tf.gather(self.label.values, tf.argmax(probabilities, axis=1)),
            "probabilities": probabilities,
            "classes": tf.broadcast_to(self.label.values, tf.shape(probabilities)),
        }

    def metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Scores:
        accuracy = float((predictions.argmax(axis=1) == labels).mean())
        return {"loss": float(self.row_errors(labels, predictions).mean()), "accuracy": accuracy}

    def row_errors(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """A label of -1 is a class that training never saw, which always counts as wrong."""
        likelihoods = predictions[np.arange(len(labels)), labels.astype(int)]
        return log_losses(np.where(labels < 0, 0, likelihoods))


@dataclasses.dataclass(frozen=True)
class RegressionHead:
    """Squared error on the standardized label. A prediction is in the label's own units."""

    label: Quantity
    is_classifier: ClassVar[bool] = False
    main_metric: ClassVar[str] = "rmse"
    logits_dimension: ClassVar[int] = 1

    def loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return (logits[..., 0] - (labels - self.label.guess) / self.label.spread) ** 2 / 2

    def predictions(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.maximum(self.label.guess + self.label.spread * logits[..., 0], self.label.floor)

    def serving_outputs(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"prediction": self.predictions(logits)}

    def metrics(self, labels: np.ndarray, predictions: np.ndarray) -> Scores:
        """`loss` is the training loss, which has no unit. `r2` is None if all labels are equal."""
        actual, predicted = labels.astype(float), predictions.astype(float)
        squared_error, variance = float(np.mean((predicted - actual) ** 2)), actual.var()
        return {
            "loss": float(self._losses(actual, predicted).mean()),
            "rmse": squared_error**0.5,
            "mae": float(np.abs(predicted - actual).mean()),
            "r2": float(1 - squared_error / variance) if variance else None,
        }

    def row_errors(self, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return (predictions.astype(float) - labels) ** 2

    def _losses(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return ((actual - predicted) / self.label.spread) ** 2 / 2


class PoissonRegressionHead(RegressionHead):
    """Poisson deviance with a log link, for a label with a long tail, such as a price or a count.

    It learns the mean of the label. Squared error on the logarithm would predict too little.
    """

    def loss(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        actual = tf.maximum(labels / self.label.guess, 1e-30)
        log_predicted = logits[..., 0] * self.label.log_spread
        deviance = actual * (tf.math.log(actual) - log_predicted - 1) + tf.exp(log_predicted)
        return deviance / self.label.log_spread**2

    def predictions(self, logits: tf.Tensor) -> tf.Tensor:
        predicted = self.label.guess * tf.exp(logits[..., 0] * self.label.log_spread)
        return tf.minimum(predicted, 2 * self.label.high)

    def _losses(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        actual, predicted = actual.clip(1e-30), predicted.clip(1e-30)
        deviance = (actual * np.log(actual / predicted) - actual + predicted) / self.label.guess
        return deviance / self.label.log_spread**2


Head = BinaryClassHead | MultiClassHead | RegressionHead


def head_for(label: Target) -> Head:
    if isinstance(label, Label):
        return BinaryClassHead(label)
    if isinstance(label, Classes):
        return MultiClassHead(label)
    return PoissonRegressionHead(label) if label.skewed else RegressionHead(label)
