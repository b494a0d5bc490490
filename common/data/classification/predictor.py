"""A trained text classifier in use: it predicts, declines, replies, and is scored."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from common.base import console
from common.base.backend import keras, tf
from common.base.internals import local_cpu
from common.data.classification import reading, scores
from common.data.classification.loading import KnownTexts
from common.data.classification.settings import TextSettings
from common.data.classification.vectors import TextVectors
from common.data.tables.labelled import Example
from common.data.tables.reading import Table
from common.nn.neighbours import Softmax

CALIBRATION_ROWS = 1000  # The threshold is chosen on at most this many examples.
MIN_VALIDATION_ROWS = 50  # With fewer, it is chosen on the training examples.
MAX_SIMILARITIES = 2**23  # In memory at once.


def choose_threshold(probabilities: np.ndarray, has_classmate: np.ndarray) -> float:
    """Chooses --min_confidence from the top probabilities of leave-one-out predictions.

    An example with others in its class stands for a new question, and the threshold answers 90% of
    such examples. An example that is alone in its class stands for a question that no class covers.
    If most examples are alone, the threshold declines 80% of them.
    """
    if has_classmate.mean() >= 0.5:
        threshold = np.quantile(probabilities[has_classmate], 0.1)
    else:
        threshold = np.quantile(probabilities[~has_classmate], 0.8)
    # A class that is more probable than all the alternatives together is always an answer.
    return float(f"{min(threshold, 0.5):.3g}")


class TextPredictor:
    """The encoder and the head run on the run's devices. `output` runs on the local CPU."""

    def __init__(
        self,
        head: keras.Layer,
        vectors: TextVectors,
        known: KnownTexts,
        settings: TextSettings,
        output: type[Softmax] = Softmax,  # It turns the head's logits into probabilities.
    ):
        self._head, self._vectors, self._known, self._settings = head, vectors, known, settings
        self._classes = np.array(known.classes, object)
        self._known_vectors = vectors.of_known(known.texts)
        with tf.device(local_cpu()):
            self.output = output(self._known_vectors, known.labels, len(known.classes))

        rows = known.validation_rows
        rows = rows if len(rows) >= MIN_VALIDATION_ROWS else np.arange(len(known.texts))
        rows = rows[:: len(rows) // (CALIBRATION_ROWS + 1) + 1]
        sample, labels = self._known_vectors[rows], known.labels[rows]
        distances = np.concatenate([found for _, found in self._distances(sample, rows)])
        self.output.fit_radius(distances, labels)
        if settings.min_confidence != "auto":
            self.threshold = float(settings.min_confidence)
        else:
            has_classmate = np.bincount(known.labels)[labels] > 1
            self.threshold = choose_threshold(self._classify(sample, rows)[1], has_classmate)
        console.say(f"Declining below a probability of {self.threshold:g} (--min_confidence).")

    def predict(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the columns prediction, probability and confident. A blank text gets no class."""
        predictions, probabilities = self._classify(self._vectors.of(texts))
        is_blank = np.array([not text.strip() for text in texts])
        return {
            "prediction": np.where(is_blank, "", predictions),
            "probability": np.where(is_blank, 0, probabilities),
            "confident": ~is_blank & (probabilities >= self.threshold),
        }

    def predict_table(self, table: Table) -> dict[str, np.ndarray]:
        return self.predict(reading.texts_in(table, self._settings))

    def reply(self, question: str) -> str:
        """Returns the predicted class, exactly as the data has it, or else --fallback."""
        found = self.predict([question])
        return found["prediction"][0] if found["confident"][0] else self._settings.fallback

    def score(self, examples: Sequence[Example]) -> scores.Scores:
        if not examples:
            return {}
        texts, labels = zip(*examples, strict=True)
        outcome = self._classify(self._vectors.of(texts))
        return scores.summarize(labels, *outcome, self.threshold, self._known.classes)

    def score_validation(self) -> scores.Scores:
        """The validation examples are among the nearest examples, so each leaves itself out."""
        if not len(rows := self._known.validation_rows):
            return {}
        labels = self._classes[self._known.labels[rows]].tolist()
        outcome = self._classify(self._known_vectors[rows], rows)
        return scores.summarize(labels, *outcome, self.threshold, self._known.classes)

    def signature(self, encoder: keras.Layer, head: keras.Layer) -> Callable[..., object]:
        """Returns `predict` as a graph for export. It takes token IDs, padded with -1."""

        @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32, "ids")])
        def classify(ids: tf.Tensor) -> dict[str, tf.Tensor]:
            vectors = encoder(tf.pad(ids, [[0, 0], [0, 1]], constant_values=-1))
            found = self.output.probabilities(head(vectors), self.output.distances(vectors))
            has_text = tf.reduce_any(ids >= 0, axis=1)
            probabilities = tf.where(has_text, tf.reduce_max(found, axis=1), 0.0)
            predictions = tf.gather(self._known.classes, tf.argmax(found, axis=1))
            return {
                "prediction": tf.where(has_text, predictions, ""),
                "probability": probabilities,
                "confident": has_text & (probabilities >= self.threshold),
                "vector": vectors,
            }

        return classify

    def _distances(
        self, vectors: np.ndarray, own_rows: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields some of the vectors at a time, with their distances to the classes."""
        size = max(MAX_SIMILARITIES // len(self._known_vectors), 32)
        for start in range(0, len(vectors), size):
            part = slice(start, start + size)
            with tf.device(local_cpu()):
                own = None if own_rows is None else own_rows[part]
                distances = self.output.distances(vectors[part], own).numpy()
            yield vectors[part], distances

    def _classify(
        self, vectors: np.ndarray, own_rows: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each vector's most probable class, and its probability."""
        indices, probabilities = [], []
        for part, distances in self._distances(vectors, own_rows):
            logits = self._vectors.hardware.predict(self._head, part)
            with tf.device(local_cpu()):
                found = self.output.probabilities(logits, distances).numpy()
            indices.append(found.argmax(axis=1))
            probabilities.append(found.max(axis=1))
        return self._classes[np.concatenate(indices)], np.concatenate(probabilities)
