"""Turning mel frames into a vector for each group of samples."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.waveglow.network.architecture import Architecture

_MEL_CENTRE, _MEL_SPREAD = -5.0, 2.5  # Of speech.
_RMS_OVER_MEL = -1.5  # The logarithm of the audio's RMS over the RMS of its mel amplitudes, roughly.


class Conditioner(nn.Module):
    channels: int
    context: tuple[int, int]
    """How many frames before and after its own a group's vector depends on."""

    def beyond(self, edge: Tensor) -> Tensor:
        """The frame that stands outside the mel, next to its `edge` frame."""
        return edge

    def folded(self) -> Callable[[Tensor], Tensor]:
        """A function from [batch, frames with their context, bands] to [batch, groups, channels]."""
        raise NotImplementedError

    def log_gain(self, conditions: Tensor) -> Tensor:
        """[batch, groups, 1]. The flows model the audio divided by this gain."""
        return torch.zeros_like(conditions[..., :1], dtype=torch.float32)

    def padded(self, frames: Tensor, *, start: bool, end: bool) -> Tensor:
        before, after = [self.beyond(frames[:, :1])] * self.context[0], [self.beyond(frames[:, -1:])] * self.context[1]
        return torch.cat([*(before if start else ()), frames, *(after if end else ())], dim=1)

    def forward(self, frames: Tensor) -> Tensor:
        return self.folded()(self.padded(frames, start=True, end=True))


class Upsampler(Conditioner):
    """The original's transposed convolution, as one product over the frames that overlap at each sample."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        features, self.group = architecture.features, architecture.group
        self.hop, size = features.hop_length, architecture.upsample_kernel or features.win_length
        fresh = nn.ConvTranspose1d(features.n_mels, features.n_mels, size, self.hop)
        self.weight, self.bias = fresh.weight, nn.Parameter(fresh.get_parameter("bias"))
        self.channels, self.context = features.n_mels * self.group, (math.ceil(size / self.hop) - 1, 0)

    def beyond(self, edge: Tensor) -> Tensor:
        return torch.zeros_like(edge)

    def folded(self) -> Callable[[Tensor], Tensor]:
        taps, steps = self.context[0] + 1, self.hop // self.group
        weight = F.pad(self.weight, (0, taps * self.hop - self.weight.shape[2]))
        # [in, out, tap, step, offset] -> [(step, out, offset), (in, tap)]
        matrix = weight.unflatten(2, (taps, steps, self.group)).permute(3, 1, 4, 0, 2).flatten(3).flatten(0, 2)
        bias = self.bias[None, :, None].expand(steps, -1, self.group).flatten()

        def upsample(frames: Tensor) -> Tensor:
            newest_first = frames.unfold(1, taps, 1).flip(3).flatten(2)
            return torch.unflatten(kernels.linear(newest_first, matrix, bias), 2, (steps, -1)).flatten(1, 2)

        return upsample


class FrameEncoder(Conditioner):
    """A small network on the frames, interpolated between them. Its last channel is the loudness, which is the gain."""

    context = (1, 2)

    def __init__(self, architecture: Architecture, channels: int) -> None:
        super().__init__()
        self.channels, self.steps = channels, architecture.groups_per_frame
        self.is_shaped = architecture.shaping
        self.expand = nn.Conv1d(architecture.features.n_mels, 4 * channels, 3)
        self.contract = nn.Linear(4 * channels, channels - 1)

    def log_gain(self, conditions: Tensor) -> Tensor:
        if self.is_shaped:  # The filters set the level.
            return super().log_gain(conditions)
        return conditions[..., -1:] * _MEL_SPREAD + _MEL_CENTRE

    def folded(self) -> Callable[[Tensor], Tensor]:
        return self._encode

    def _encode(self, frames: Tensor) -> Tensor:
        hidden = kernels.convolve_by(self.expand, (frames - _MEL_CENTRE) / _MEL_SPREAD)
        log_rms = ((2 * frames[:, 1:-1]).logsumexp(2, keepdim=True) - math.log(frames.shape[2])) / 2 + _RMS_OVER_MEL
        encoded = torch.cat(
            [self.contract(kernels.gelu(hidden)).to(frames.dtype), (log_rms - _MEL_CENTRE) / _MEL_SPREAD], dim=2
        )
        shares = (torch.arange(self.steps, device=frames.device)[:, None] + 0.5) / self.steps
        return torch.addcmul(encoded[:, :-1, None], shares, encoded.diff(dim=1)[:, :, None]).flatten(1, 2)
