"""Pictures for TensorBoard."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

CELL, MARGIN = 22, 96  # Pixels.


def heat_map(weights: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> np.ndarray:
    """`weights` from 0 to 1 as shades of blue, with labels on the left and along the top."""
    shades = 255 - weights[..., None].astype(np.float32) * [235, 175, 95]
    cells = Image.fromarray(shades.astype(np.uint8).repeat(CELL, 0).repeat(CELL, 1))
    picture = Image.new("RGB", (MARGIN + cells.width, MARGIN + cells.height), "white")
    picture.paste(cells, (MARGIN, MARGIN))
    picture.paste(_labels(rows), (0, MARGIN))
    picture.paste(_labels(columns).rotate(90, expand=True), (MARGIN, 0))
    return np.asarray(picture)


def _labels(labels: Sequence[str]) -> Image.Image:
    strip = Image.new("RGB", (MARGIN, CELL * len(labels)), "white")
    pen, font = ImageDraw.Draw(strip), ImageFont.load_default(14)
    for i, label in enumerate(labels):
        pen.text((4, CELL * i + 2), label.replace("▁", " "), "black", font)
    return strip
