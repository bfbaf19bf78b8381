"""Spectrograms as images."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

_CAPTION_HEIGHT, _MIN_HEIGHT, _MIN_WIDTH = 16, 160, 160


def draw_spectrograms(panels: Mapping[str, np.ndarray]) -> np.ndarray:
    """Stack captioned [bands, frames] arrays, low frequencies at the bottom, in the colour scale of the first."""
    from matplotlib import colormaps  # Slow to import.

    first = next(iter(panels.values()))
    low, spread, rows = first.min(), max(np.ptp(first), 1e-6), []
    for caption, values in panels.items():
        colours = colormaps["magma"]((values[::-1] - low) / spread, bytes=True)[..., :3]
        size = max(2 * first.shape[1], _MIN_WIDTH), max(len(values), _MIN_HEIGHT)
        strip = Image.new("RGB", (size[0], _CAPTION_HEIGHT), "white")
        ImageDraw.Draw(strip).text((2, 2), caption, "black")
        rows += [np.asarray(strip), np.asarray(Image.fromarray(colours).resize(size, Image.Resampling.NEAREST))]
    return np.concatenate(rows)
