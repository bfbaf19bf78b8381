"""What the vocoders' datamodules hand to their models. Lightning moves the tensors to the device, but no arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Segments(NamedTuple):
    """A training batch."""

    mel: Tensor
    """[batch, bands, frames]"""
    target: Tensor
    """WaveGlow's audio [batch, samples], or the post-net's magnitudes [batch, frames, bins]."""
    lengths: np.ndarray | None
    """Each item's frames, if there is padding. The host needs them."""
    samples: int
    """How much sound the batch stands for."""
    bins: Tensor | None = None
    """How many of each item's lowest bins are to be learnt from, if not all are."""


@dataclass
class Clip:
    """One item to evaluate or to vocode."""

    number: int
    name: str
    mel: Tensor
    """[bands, frames]"""
    audio: np.ndarray | None = None
    """The recording, when it is to be scored."""
    samples: int | None = None
    """How long the result should be, when the mel was made from a recording."""


class Vocoded(NamedTuple):
    number: int
    samples: np.ndarray
