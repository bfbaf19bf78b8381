"""DiffAugment (Zhao et al., 2020): changes that gradients pass through, made to all that the discriminator sees."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from lightning_models import kernels

Augmentation = Literal["color", "translation", "cutout"]
_ADA_IMAGES = 50_000  # From none to all. The paper has ten times as many, which is more than a short run sees.


def _beside(images: Tensor, drawn: Tensor) -> Tensor:
    """Every draw is made on the CPU, so that all devices train alike."""
    return kernels.to_device(drawn, images.device, images.dtype)


def _color(images: Tensor) -> Tensor:
    brightness, saturation, contrast = _beside(images, torch.rand(3, len(images), 1, 1, 1))
    images = images + (brightness - 0.5)
    grey = images.mean(1, keepdim=True)
    images = torch.lerp(grey, images, 2 * saturation)
    level = grey.mean((2, 3), keepdim=True)
    return torch.lerp(level, images, contrast + 0.5)


def _translation(images: Tensor) -> Tensor:
    """By up to an eighth of the side, with grey coming in. As matrix products, its gradient needs no scatter."""
    side = images.shape[2]
    places, moves = torch.arange(side), torch.randint(-side // 8, side // 8 + 1, (2, len(images), 1, 1, 1))
    rows, columns = _beside(images, places[:, None] + moves == places)  # [batch, 1, side, side] each
    with kernels.without_autocast(images):
        return torch.matmul(rows @ images, columns.mT)


def _cutout(images: Tensor) -> Tensor:
    """A grey square of half the side, whose centre may lie anywhere."""
    side = images.shape[2]
    offsets = torch.arange(side) - torch.randint(side + 1, (2, len(images), 1, 1)) + side // 4
    rows, columns = _beside(images, (offsets >= 0) & (offsets < side // 2))  # [batch, 1, side] each
    return torch.mul(images, 1 - rows[..., None] * columns[:, :, None])


AUGMENTATIONS: dict[Augmentation, Callable[[Tensor], Tensor]] = {
    "color": _color,
    "translation": _translation,
    "cutout": _cutout,
}


def augmented(images: Tensor, policy: Sequence[Augmentation], probability: Tensor | None = None) -> Tensor:
    """Each of [batch, 3, side, side] gets draws of its own, from torch's global generator.

    With a scalar `probability`, each change is made to only that share of the images.
    """
    for change in (change for name, change in AUGMENTATIONS.items() if name in policy):
        if probability is None:
            images = change(images)
        else:
            is_changed = kernels.to_device(torch.rand(len(images), 1, 1, 1), images.device) < probability
            images = torch.where(is_changed, change(images), images)
    return images


def adapted(probability: Tensor, confidence: Tensor, target: float, images: int) -> Tensor:
    """ADA (Karras et al., 2020): up while `confidence`, the mean sign of the logits of real `images`, is too high."""
    return (probability + (confidence - target).sign() * (images / _ADA_IMAGES)).clamp(0, 1)
