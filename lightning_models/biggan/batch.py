"""BigGAN's batches, and what the model asks of a datamodule."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lightning_models.biggan.sampling import Classes
from lightning_models.datamodules.readers.images.levels import check_levels
from lightning_models.errors import InputError


class Images(NamedTuple):
    """The real images of one whole iteration."""

    pixels: Tensor
    """[count, 3, side, side]: bytes, or floats in [-1, 1]."""
    labels: Tensor

    @property
    def counts(self) -> dict[str, int]:
        return {"items": len(self.labels)}


def collate(items: Sequence[Any], class_names: Sequence[str], resolution: int) -> Images:
    """A batch of (image, class) pairs, or for prediction of classes alone. A class is a name or a number.

    An image is a Pillow image, or an array or tensor with three channels first or last: bytes, or floats in [-1, 1].
    """
    shape, classes, images, labels = (3, resolution, resolution), Classes(class_names), [], []
    for image, label in (
        item if isinstance(item, tuple | list) else (np.zeros(shape, np.uint8), item) for item in items
    ):
        pixels = torch.as_tensor(np.array(image.convert("RGB")) if hasattr(image, "convert") else image)
        images.append(pixels.permute(2, 0, 1) if pixels.shape == shape[::-1] else pixels)
        if images[-1].shape != shape or not (pixels.dtype == torch.uint8 or pixels.is_floating_point()):
            raise InputError(
                f"An image is {list(pixels.shape)} of {pixels.dtype}, and this model takes {list(shape)} of bytes or "
                "floats. Crop, resize or convert it in the data set."
            )
        labels.append(classes.number(label.item() if isinstance(label, Tensor) else label))
    if floats := [image for image in images if image.is_floating_point()]:
        check_levels(torch.stack(floats), "The batch")
        images = [image if image.is_floating_point() else image / 127.5 - 1 for image in images]
    return Images(torch.stack(images), torch.tensor(labels))


class Draws(NamedTuple):
    """What our datamodule gives for evaluation and prediction: the classes of the images to generate.

    It is batch `number`, and has the images from `first` on, of `total`.
    """

    number: int
    first: int
    total: int
    labels: np.ndarray
    variants: np.ndarray
    """For each, how many of its class come before it."""


class Targets(NamedTuple):
    """What our datamodule gives for projection."""

    pixels: Tensor
    """[count, 3, side, side] bytes."""
    labels: np.ndarray
    """Negative where the class is to be found."""


class Projected(NamedTuple):
    """The result for `Targets`."""

    pixels: np.ndarray
    z: np.ndarray
    labels: np.ndarray
    error: np.ndarray


class Reference(Protocol):
    """Real images to compare generated ones with."""

    labels: np.ndarray
    kind: str
    """The split's name in a sentence."""

    def digest(self) -> str:
        """Identifies the pixels and labels."""

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """[count, side, side, 3] bytes."""


@runtime_checkable
class ImageData(Protocol):
    cache_dir: Path

    def class_names(self) -> tuple[list[str], bool] | None:
        """The training set's, if it is set up, and whether they are more than numbers that we gave."""

    def reference(self, split: str) -> Reference: ...
