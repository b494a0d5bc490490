"""What a run shows in TensorBoard. Events are always written by the local CPU."""

import contextlib
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tensorboard.plugins.pr_curve import metadata as pr_curve

from common.base import console
from common.base.backend import tf
from common.base.internals import local_cpu


class Summaries:
    """`split` is "train" or "validation", which TensorBoard overlays as two runs."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    @contextlib.contextmanager
    def _writing(self, split: str, step: int) -> Iterator[None]:
        with tf.device(local_cpu()):
            if split not in self._writers:
                self._writers[split] = tf.summary.create_file_writer(str(self._folder / split))
            with self._writers[split].as_default(step):
                yield

    def scalars(self, split: str, step: int, values: Mapping[str, float]) -> None:
        with self._writing(split, step):
            for name, value in values.items():
                tf.summary.scalar(name, np.float64(value))  # A float32 cannot hold 1e39.

    def text(self, split: str, step: int, name: str, text: str) -> None:
        """Shown as a code block, so that nothing in it is taken for Markdown."""
        lines = textwrap.indent(console.printable(text), "    ", lambda line: True)
        with self._writing(split, step):
            tf.summary.text(name, lines.encode(errors="replace"))

    def image(self, split: str, step: int, name: str, pixels: np.ndarray) -> None:
        """`pixels` is [height, width], with or without channels, or a batch with channels."""
        pixels = np.atleast_3d(pixels)
        with self._writing(split, step):
            tf.summary.image(name, pixels.reshape(-1, *pixels.shape[-3:]), max_outputs=16)

    def pr_curve(self, split: str, step: int, labels: np.ndarray, scores: np.ndarray) -> None:
        thresholds = np.linspace(0, 1, 101)
        positive, negative = np.sort(scores[labels == 1]), np.sort(scores[labels == 0])
        fn, tn = np.searchsorted(positive, thresholds), np.searchsorted(negative, thresholds)
        tp, fp = len(positive) - fn, len(negative) - tn
        rows = [tp, fp, tn, fn, tp / np.maximum(tp + fp, 1), tp / np.maximum(tp + fn, 1)]
        metadata = pr_curve.create_summary_metadata("precision and recall", "", len(thresholds))
        with self._writing(split, step):
            tf.summary.write("pr_curve", np.array(rows, np.float32), metadata=metadata)

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
