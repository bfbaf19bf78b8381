"""Filters that follow the mel, before and after the flows, so that a small network need not learn the spectrum.

The noise gets the mel's ripple, which is its harmonics. The flows' result gets the envelope, and some more ripple.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.waveglow.features import WaveGlowFeatures

_OVERLAP = 4  # A filter's window, in hops.
REACH = _OVERLAP - 1
"""How many hops a filtered sample sees on either side."""
GAIN_CONTEXT = (1, 2)
"""How many frames' gains it takes before and after its own."""
_ENVELOPE_HERTZ = 450  # Wider than the gap between the harmonics of a voice.
_VALLEY_DEPTH = 0.2
_OUTPUT_RIPPLE = 0.5


class LogGains(NamedTuple):
    """[batch, frames, bins] each."""

    noise: Tensor
    output: Tensor


class Shaping(nn.Module):
    """It has no weights."""

    inverse: Tensor
    spreading: Tensor

    def __init__(self, features: WaveGlowFeatures) -> None:
        super().__init__()
        self.power, size = features.power, _OVERLAP * features.hop_length
        self.smoothing = 2 * round(_ENVELOPE_HERTZ * size / features.sample_rate / 2 - 0.5) + 1
        self.level = math.log(3 * features.win_length / 8) / 2  # Of unit noise under a Hann window.
        flat = features.spreading() / features.filters().sum(1).max()
        for name, matrix in {"inverse": features.pseudo_inverse(), "spreading": flat}.items():
            at_our_bins = F.interpolate(matrix.T[None], size // 2 + 1, mode="linear", align_corners=True)[0]
            self.register_buffer(name, at_our_bins, persistent=False)

    def forward(self, frames: Tensor) -> LogGains:
        """Of [batch, frames, bands]."""
        with kernels.without_autocast(frames):
            bands = (self.power * frames.clamp(-15, 8)).exp()
            # The pseudo-inverse has the sharper peaks, but its valleys go below zero.
            spectrum = torch.maximum(bands @ self.inverse, _VALLEY_DEPTH**self.power * bands @ self.spreading)
            log_amplitude = spectrum.log() / self.power
            energy = (2 * log_amplitude).exp().flatten(0, 1)[:, None]
            envelope = F.avg_pool1d(energy, self.smoothing, 1, self.smoothing // 2, count_include_pad=False)
            ripple = log_amplitude - envelope.log().view_as(log_amplitude) / 2
        return LogGains(ripple, log_amplitude - (1 - _OUTPUT_RIPPLE) * ripple - self.level)


def filter_hops(hops: Tensor, log_gains: Tensor) -> Tensor:
    """[batch, n, hop] of [batch, n + 2 * REACH, hop] and the gains of those n frames with their context."""
    hop, count = hops.shape[2], hops.shape[1] - REACH
    window = (torch.arange(_OVERLAP * hop, device=hops.device) * (math.pi / _OVERLAP / hop)).sin().square()
    frames = torch.cat([hops[:, start : start + count] for start in range(_OVERLAP)], dim=2)
    parts = (kernels.filter_frames(frames * window, log_gains.exp()) * window).chunk(_OVERLAP, dim=2)
    overlapping = [part[:, REACH - start : count - start] for start, part in enumerate(parts)]
    return sum(overlapping[1:], overlapping[0]) / (3 * _OVERLAP / 8)


def with_context(log_gains: Tensor, *, start: bool = True, end: bool = True) -> Tensor:
    before, after = [log_gains[:, :1]] * (GAIN_CONTEXT[0] * start), [log_gains[:, -1:]] * (GAIN_CONTEXT[1] * end)
    return torch.cat([*before, log_gains, *after], dim=1)


def filtered(signal: Tensor, log_gains: Tensor) -> Tensor:
    """A whole [batch, groups, group], which may end before the last of the frames does."""
    frames, hop = log_gains.shape[1], 2 * (log_gains.shape[2] - 1) // _OVERLAP
    samples = signal.shape[1] * signal.shape[2]
    padded = F.pad(signal.flatten(1), (REACH * hop, (frames + REACH) * hop - samples))
    result = filter_hops(torch.unflatten(padded, 1, (-1, hop)), with_context(log_gains))
    return result.flatten(1)[:, :samples].reshape(signal.shape)
