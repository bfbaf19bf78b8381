"""Real images to train on, and lists of images to generate."""

import math

import numpy as np
import torch

from lightning_models.biggan.batch import Draws, Images
from lightning_models.biggan.sampling import count_variants
from lightning_models.datamodules.loader import NumberedBatches
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.shuffled import ShuffledBatches

_DRAWS = 50


class TrainingBatches(ShuffledBatches):
    def __init__(
        self, images: ImageSet, labels: np.ndarray, count: int, flips: bool, crop_padding: int, balance: bool
    ) -> None:
        sizes = np.bincount(labels)
        repeats = np.sqrt(sizes.max() / sizes[labels]).round().astype(int) if balance else 1
        self.numbers = np.arange(len(images), dtype=np.int32).repeat(repeats)
        super().__init__(len(self.numbers), count)
        self.images, self.labels, self.flips, self.crop_padding = images, labels, flips, crop_padding

    def load(self, entry: np.ndarray, random: np.random.Generator) -> Images:
        pixels = self.images.read(entry := self.numbers[entry])
        if self.flips:
            flipped = random.random(len(pixels)) < 0.5
            pixels[flipped] = pixels[flipped, :, ::-1]
        if margin := self.crop_padding:
            padded, side = (
                np.pad(pixels, [(0, 0), (margin, margin), (margin, margin), (0, 0)], "reflect"),
                pixels.shape[1],
            )
            for number, (top, left) in enumerate(random.integers(2 * margin + 1, size=(len(pixels), 2))):
                pixels[number] = padded[number, top : top + side, left : left + side]
        planes = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))
        return Images(torch.from_numpy(planes), torch.from_numpy(self.labels[entry]).long())


class DrawBatches(NumberedBatches):
    """An image for each of `labels`, in order."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels, self.variants = labels.astype(np.int64), count_variants(labels)

    def __len__(self) -> int:
        return math.ceil(len(self.labels) / _DRAWS)

    def load(self, entry: int, random: object = None) -> Draws:
        part = slice(entry * _DRAWS, (entry + 1) * _DRAWS)
        return Draws(entry, part.start, len(self.labels), self.labels[part], self.variants[part])


def labels_like(real: np.ndarray, count: int, in_proportion: bool) -> np.ndarray:
    """`count` labels of the classes in `real`, evenly or in its proportions, mixed so that any stretch has them all."""
    if not in_proportion:
        return np.resize(np.unique(real), count)
    return np.random.default_rng(0).permutation(np.sort(real)[np.arange(count) * len(real) // count])
