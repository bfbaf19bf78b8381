"""From a waveform to band signals. Sequences are [batch, time, channels]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.rawnet2.network.architecture import Architecture
from lightning_models.rawnet2.network.peaks import band_peaks


def standardised(waveform: Tensor) -> Tensor:
    """Unlike in `nn.LayerNorm`, the deviation is unbiased, and the small constant is added outside the root."""
    return (waveform - waveform.mean(1, keepdim=True)) / (waveform.std(1, keepdim=True) + 1e-6)


class SincFilters(nn.Module):
    """Band-pass filters of which only the edges are learnt. They start evenly spaced in mels.

    No band starts below `least` hertz, or is narrower. The window is a raised cosine that ends at `pedestal`.
    """

    def __init__(self, architecture: Architecture, least: float = 50.0, pedestal: float = 0.08) -> None:
        super().__init__()
        self.rate, self.taps, self.least, self.pedestal = architecture.sample_rate, architecture.taps, least, pedestal
        self.top = architecture.max_frequency or self.rate / 2
        ends = [math.log1p(hertz / 700) for hertz in (0.6 * least, self.top - 2 * least)]
        edges = 700 * torch.linspace(ends[0], ends[1], architecture.sinc_filters + 1, dtype=torch.float64).expm1()
        self.low, self.band = nn.Parameter(edges[:-1].float()), nn.Parameter(edges.diff().float())

    def forward(self, quadrature: bool = False) -> Tensor:
        """[filters, 1, taps], and with `quadrature` as many again that are a quarter of a period out of phase.

        They are designed in float32 under any precision: in bfloat16 they would be about 8% wrong.
        """
        half, device = self.taps // 2, self.low.device
        low = self.least + kernels.at_least_float32(self.low).abs()[:, None]
        high = (low + self.least + kernels.at_least_float32(self.band).abs()[:, None]).clamp(self.least, self.top)
        angles = torch.arange(-half, 0, device=device) * (2 * math.pi / self.rate)
        # The original's points are not quite those of `torch.hamming_window`.
        rise = torch.sin(torch.linspace(0, self.taps / 2 - 1, half, device=device) * (math.pi / self.taps)).square()
        scale = (self.pedestal + (1 - self.pedestal) * rise) / (angles * (high - low))
        left = (torch.sin(high * angles) - torch.sin(low * angles)) * scale
        filters = torch.cat([left, torch.ones_like(low), left.flip(1)], dim=1)
        if quadrature:
            left = (torch.cos(low * angles) - torch.cos(high * angles)) * scale
            filters = torch.cat([filters, torch.cat([left, torch.zeros_like(low), -left.flip(1)], dim=1)])
        return filters[:, None]


class PeakFront(nn.Module):
    """The original's: a gain and an offset for each sample of the window, the filters, and their peak over three."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.gain, self.offset = (nn.Parameter(make(architecture.window)) for make in (torch.ones, torch.zeros))
        self.filters = SincFilters(architecture)

    def forward(self, waveform: Tensor) -> Tensor:
        with kernels.float32_on_cpu(waveform):
            return band_peaks(torch.addcmul(self.offset, self.gain, standardised(waveform)), self.filters())


class EnergyFront(nn.Module):
    """The logarithm of each band's envelope. That is smooth, so it is computed only once in `hop` samples."""

    def __init__(self, architecture: Architecture, hop: int) -> None:
        super().__init__()
        # A logarithm brings out weak bands, into which the original's window would leak the strong ones.
        self.filters, self.hop = SincFilters(architecture, least=5.0, pedestal=0.0), hop
        self.floor = architecture.energy_floor

    def forward(self, waveform: Tensor) -> Tensor:
        with kernels.without_autocast(waveform):  # Weak bands lie below bfloat16's rounding of strong ones.
            frames = standardised(waveform).unfold(1, self.filters.taps, self.hop).contiguous()
            parts = F.linear(frames, self.filters(quadrature=True).squeeze(1) / self.filters.taps)
            return torch.log(parts.square().unflatten(2, (2, -1)).sum(2) + self.floor)
