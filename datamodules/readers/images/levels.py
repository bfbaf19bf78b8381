"""An image's levels: bytes, or floats in [-1, 1]."""

import torch
from torch import Tensor

from lightning_models.errors import InputError

_LARGEST_LEVEL = 1.5  # Resizing overshoots a little.


def check_levels(images: Tensor, origin: object) -> None:
    """Refuse floats on another scale than [-1, 1]. Images with no negative value are taken to be from 0 to 1."""
    if not images.is_floating_point():
        return
    low, high = map(float, images.detach().aminmax())
    # Bytes that were brought to [-1, 1] are odd multiples of 1/255, and so bright ones can be told apart.
    is_from_zero = low >= 0 and high > 0 and (images.detach().float() * 255 % 2 - 1).abs().max() > 0.01
    if is_from_zero or not max(-low, high) < _LARGEST_LEVEL:
        raise InputError(
            f"{origin} has floats from {low:.3g} to {high:.3g}, and this model takes bytes or floats in [-1, 1]. "
            "Give the bytes or, after ToTensor, `2 * image - 1`."
        )


def as_bytes(images: Tensor) -> Tensor:
    """From [-1, 1] to the nearest of 256 levels."""
    return (images.float() * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)
