"""Charts for TensorBoard, as arrays of RGB pixels."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CELL, MARGIN = 22, 96  # Pixels.


def heat_map(weights: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> np.ndarray:
    """Draws `weights` from 0 to 1 as shades of blue, with labels on the left and on top."""
    height, width = (MARGIN + CELL * size for size in weights.shape)
    figure = _figure(width, height)
    axes = figure.add_axes((MARGIN / width, 0, 1 - MARGIN / width, 1 - MARGIN / height))
    axes.matshow(weights.astype(np.float32), cmap="Blues", vmin=0, vmax=1)
    for axis, labels, rotation in ((axes.yaxis, rows, 0), (axes.xaxis, columns, 90)):
        words = [label.replace("▁", " ") for label in labels]
        axis.set_ticks(range(len(words)), words, rotation=rotation, size=14, parse_math=False)
    return _pixels(figure)


def confusion_matrix(counts: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """`counts` is [actual, predicted]. A cell's shade is its share of its row."""
    side = 160 + max(30 * len(classes), 200)
    figure = _figure(side, side)
    axes = figure.add_axes((150 / side, 10 / side, 1 - 160 / side, 1 - 160 / side))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.matshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    for axis, title, rotation in ((axes.yaxis, "actual", 0), (axes.xaxis, "predicted", 90)):
        words = [name[:16] for name in classes]
        axis.set_ticks(range(len(words)), words, rotation=rotation, size=12, parse_math=False)
        axis.set_label_text(title, size=12)
    axes.xaxis.set_label_position("top")
    axes.xaxis.tick_top()
    return _pixels(figure)


def against_actual(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    figure = _figure(480, 480)
    axes = figure.add_axes((0.17, 0.12, 0.8, 0.8), xlabel="actual", ylabel="predicted")
    axes.plot(labels, predictions, ".", alpha=0.4)
    axes.plot(*[[labels.min(), labels.max()]] * 2, color="black", linewidth=1)
    return _pixels(figure)


def bars(values: Mapping[str, float], title: str) -> np.ndarray:
    height = 60 + CELL * len(values)
    figure = _figure(600, height)
    axes = figure.add_axes((0.33, 50 / height, 0.63, 1 - 60 / height), xlabel=title)
    axes.barh(range(len(values)), list(values.values()))
    axes.set_yticks(range(len(values)), [name[:28] for name in values], size=12, parse_math=False)
    axes.invert_yaxis()
    return _pixels(figure)


def _figure(width: int, height: int) -> "Figure":
    from matplotlib.figure import Figure  # Too slow an import for --help.

    return Figure((width / 64, height / 64), dpi=64)


def _pixels(figure: "Figure") -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore"):  # It warns about each missing glyph.
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
