"""Writing pictures."""

import numpy as np
from PIL import Image

from lightning_models.files.atomic import atomic_write
from lightning_models.files.remote import Location


def save_png(path: Location, pixels: np.ndarray) -> None:
    """[height, width, 3] bytes, atomically."""
    with atomic_write(path) as stream:
        Image.fromarray(pixels).save(stream, "PNG")
