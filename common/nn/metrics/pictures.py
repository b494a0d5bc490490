"""Pictures for TensorBoard."""

import warnings
from collections.abc import Sequence

import numpy as np

CELL, MARGIN = 22, 96  # Pixels.


def heat_map(weights: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> np.ndarray:
    """`weights` from 0 to 1 as shades of blue, with labels on the left and along the top."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # Too slow a load for --help.
    from matplotlib.figure import Figure

    height, width = (MARGIN + CELL * size for size in weights.shape)
    figure = Figure((width / 64, height / 64), dpi=64)
    axes = figure.add_axes((MARGIN / width, 0, 1 - MARGIN / width, 1 - MARGIN / height))
    axes.matshow(weights.astype(np.float32), cmap="Blues", vmin=0, vmax=1)
    for axis, labels, rotation in ((axes.yaxis, rows, 0), (axes.xaxis, columns, 90)):
        words = [label.replace("▁", " ") for label in labels]
        axis.set_ticks(range(len(words)), words, rotation=rotation, size=14, parse_math=False)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore"):  # Of each character that the font lacks.
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
