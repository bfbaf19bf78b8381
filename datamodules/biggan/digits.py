"""The shipped handwritten digits."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.survey import cached_rows

_DIGITS = Path(__file__).with_name("digits.npz")


def _enlarged(digits: Iterable[np.ndarray], side: int) -> Iterator[np.ndarray]:
    for levels in digits:
        grey = Image.fromarray(np.rint(levels * (255 / 16)).astype(np.uint8))
        yield np.asarray(grey.resize((side, side), Image.Resampling.BICUBIC).convert("RGB"))


def read_digits(side: int, cache: Path) -> ImageSet:
    with np.load(_DIGITS) as digits:
        entry = cached_rows(cache, ["digits", side], partial(_enlarged, digits["levels"], side))
        return ImageSet("The digits", side, [entry], digits["labels"].astype(np.int32), list("0123456789"))
