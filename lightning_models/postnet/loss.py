"""How far predicted magnitudes lie from the true ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.postnet.features import PostNetFeatures

_KNEE_HERTZ = 700  # Above it, a mel gets wider in step with its frequency.


def summed_error(magnitude: Tensor, target: Tensor, features: PostNetFeatures, exponent: float | None) -> Tensor:
    """The sum over the frames of the mean over the bins, for scaled [..., bins].

    With an `exponent`, amplitudes to that power are compared, in units in which an error in the middle of the scale
    counts as it does without.
    """
    if not exponent:
        return F.l1_loss(magnitude, target, reduction="sum") / target.shape[-1]
    rate = exponent * -features.min_level_db * math.log(10) / 20
    found, wanted = ((rate * (values - 0.5)).exp() for values in (magnitude, target))
    weights = 1 / (_KNEE_HERTZ + torch.linspace(0, features.sample_rate / 2, features.bins, device=target.device))
    return ((found - wanted).abs() * (weights / weights.sum() / rate)).sum()
