"""Class probabilities that take into account how near a vector is to the known examples."""

import numpy as np

from common.base.backend import tf
from common.nn.decoding import NEVER

POWER = 3.0  # Halving the distance to a class makes it 2 ** POWER times as probable.
MIN_DISTANCE = 0.03  # As a fraction of the mean distance between examples. It avoids log(0).
_FAR = 1e9  # The distance to a class that has no example.


class Softmax:
    """The textbook way from logits to probabilities. It has no use for the examples."""

    def __init__(self, vectors: np.ndarray, labels: np.ndarray, classes: int):
        self._labels, self._classes = labels, classes
        self.variables: list[tf.Variable] = []

    def distances(self, vectors: tf.Tensor, own_rows: np.ndarray | None = None) -> tf.Tensor:
        return tf.zeros([tf.shape(vectors)[0], self._classes])

    def fit_radius(self, distances: np.ndarray, labels: np.ndarray) -> None:
        pass

    def probabilities(self, logits: tf.Tensor, distances: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(logits)


class NearestExamples(Softmax):
    """Weights each class by the inverse distance to its nearest example (Shepard, 1968).

    One more class, "none of these", lies at the distance `radius` from every vector. It takes the
    probability of a vector that is far from all examples, so that row adds up to much less than 1.
    Vectors have unit length, and distances are cosine distances.
    """

    def __init__(self, vectors: np.ndarray, labels: np.ndarray, classes: int):
        super().__init__(vectors, labels, classes)
        self.vectors = tf.Variable(vectors, trainable=False, name="vectors")
        self.variables.append(self.vectors)
        mean_distance = 1 - float(np.square(vectors.mean(axis=0)).sum())
        self._min_distance = MIN_DISTANCE * max(mean_distance, 1e-4)
        self.radius = 1.0

    def distances(self, vectors: tf.Tensor, own_rows: np.ndarray | None = None) -> tf.Tensor:
        """Returns the distance to the nearest example of each class, [rows, classes].

        If the vectors are themselves examples, `own_rows` says which, so that each is left out.
        """
        similarities = tf.matmul(self.vectors, vectors, transpose_b=True)  # [examples, rows]
        if own_rows is not None:
            is_own = np.arange(len(self._labels))[:, None] == own_rows
            similarities = tf.where(is_own, -_FAR, similarities)
        nearest = tf.math.unsorted_segment_max(similarities, self._labels, self._classes)
        return tf.clip_by_value(1 - tf.transpose(nearest), 0.0, _FAR)

    def fit_radius(self, distances: np.ndarray, labels: np.ndarray) -> None:
        """Takes the distances of some examples, each with itself left out.

        Nine in ten examples have a neighbour within the radius. Near-duplicates would make that
        too small, so it is at least the median distance from an example to another class.
        """
        to_others = np.where(labels[:, None] == np.arange(self._classes), _FAR, distances)
        usual = np.quantile(distances.min(axis=1), 0.9)
        self.radius = float(max(usual, np.median(to_others.min(axis=1))))

    def probabilities(self, logits: tf.Tensor, distances: tf.Tensor) -> tf.Tensor:
        """Combines a classifier's logits with `distances`. All are [rows, classes]."""
        priors = tf.nn.log_softmax(tf.where(distances < _FAR, logits, NEVER))
        scores = priors - POWER * tf.math.log(distances + self._min_distance)
        none_of_these = -POWER * tf.math.log(self.radius + self._min_distance)
        scores = tf.pad(scores, [[0, 0], [0, 1]], constant_values=none_of_these)
        return tf.nn.softmax(scores)[:, :-1]
