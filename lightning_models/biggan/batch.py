"""What BigGAN and its datamodule hand each other."""

from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor


class Pictures(NamedTuple):
    """The real pictures of one whole iteration."""

    pixels: Tensor
    """[count, 3, side, side]: bytes, or floats in [-1, 1]."""
    labels: Tensor


class Draws(NamedTuple):
    """Batch `number` of the pictures to generate: those from `first` on, of `total`."""

    number: int
    first: int
    total: int
    labels: np.ndarray
    variants: np.ndarray
    """For each, how many of its class come before it."""


class Reference(Protocol):
    """Real pictures to compare generated ones with."""

    labels: np.ndarray
    kind: str
    """The split's name in a sentence."""

    def digest(self) -> str:
        """Identifies the pixels and labels."""

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """[count, side, side, 3] bytes."""


@runtime_checkable
class PictureData(Protocol):
    cache_dir: Path

    def class_names(self) -> tuple[list[str], bool] | None:
        """The training set's, if it is set up, and whether they are more than numbers that we gave."""

    def reference(self, split: str) -> Reference: ...
