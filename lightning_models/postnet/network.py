"""The chained CBHG of Transformer-TTS and Parakeet as a plain module. Sequences are [batch, frames, channels]."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.postnet.architecture import Architecture
from lightning_models.postnet.recurrent import BidirectionalGRU
from lightning_models.postnet.skip import FrameSkip


class _Frames:
    """Which frames of a padded batch are real."""

    def __init__(self, mel: Tensor, lengths: Tensor | None) -> None:
        self.lengths = self.mask = self.rows = None
        if lengths is not None:  # With lengths on the host, `nonzero` does not wait for the device.
            mask = (torch.arange(mel.shape[1], device=lengths.device) < lengths[:, None])[..., None]
            parts = lengths, mask, mask.flatten().nonzero().squeeze(1)
            self.lengths, self.mask, self.rows = (kernels.to_device(part, mel.device) for part in parts)

    def cleared(self, sequence: Tensor) -> Tensor:
        """With zeros for padding, which is what a convolution sees past the end of a clip that is alone."""
        return sequence if self.mask is None else sequence.masked_fill(~self.mask, 0)

    def normalised(self, norm: nn.Module, sequence: Tensor) -> Tensor:
        """Only real frames reach `norm`, and the padding comes out cleared."""
        flat = sequence.flatten(0, 1)
        if self.rows is None:
            return kernels.avoiding_bfloat16(norm, flat).view(sequence.shape)
        real = kernels.avoiding_bfloat16(norm, flat.index_select(0, self.rows))
        return real.new_zeros(flat.shape).index_copy_(0, self.rows, real).view(sequence.shape)


class _NormedConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, taps: int) -> None:
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(inputs, outputs, taps, padding=taps // 2), nn.BatchNorm1d(outputs)

    def forward(self, sequence: Tensor, frames: _Frames) -> Tensor:
        # A kernel of an even length sees a frame more of the past than of the future.
        return frames.normalised(self.norm, kernels.convolve_by(self.convolution, sequence)[:, : sequence.shape[1]])


class _Highway(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.transform, self.gate = _xavier(width, width), _xavier(width, width)

    def forward(self, sequence: Tensor) -> Tensor:
        changed: Tensor = self.transform(sequence).relu_()
        return torch.addcmul(sequence, self.gate(sequence).sigmoid_(), changed - sequence)


def _xavier(inputs: int, outputs: int) -> nn.Linear:
    layer = kernels.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    return layer


class PostNetNetwork(nn.Module):
    """Takes mels [batch, frames, bands] to magnitudes [batch, frames, bins], both scaled into [0, 1]."""

    def __init__(self, architecture: Architecture | None = None) -> None:
        super().__init__()
        self.architecture = sizes = architecture or Architecture()
        width, features, half = sizes.channels, sizes.features, sizes.channels // 2
        self.input = _xavier(features.n_mels, width)
        self.bank = nn.ModuleList(_NormedConvolution(width, width, taps + 1) for taps in range(sizes.bank_size))
        self.merge = _NormedConvolution(sizes.bank_size * width, width, 3)
        self.projection = _NormedConvolution(width, width, 3)
        self.highway = nn.Sequential(*(_Highway(width) for _ in range(sizes.highway_layers)))
        self.grus = nn.ModuleList(
            BidirectionalGRU(2 * half if layer else width, half, sizes.gru_cell) for layer in range(sizes.gru_layers)
        )
        self.output = _xavier(2 * half, features.bins)
        self.skip = FrameSkip(features, sizes.skip_channels, sizes.skip_layers) if sizes.skip_channels else None

    def _pooled_bank(self, sequence: Tensor, frames: _Frames) -> Iterator[Tensor]:
        """Each layer reads the one before. Its output is pooled over a frame and the one before."""
        for layer in self.bank:
            sequence = layer(sequence, frames).relu()
            yield frames.cleared(kernels.max_pool(sequence, 2, stride=1, padding=1)[:, :-1])

    def _merged_bank(self, sequence: Tensor, frames: _Frames) -> Tensor:
        """Each layer's share of the merge is added at once, so that their outputs need not be stacked."""
        outputs, total = self._pooled_bank(sequence, frames), None
        if not (kernels.is_stock(self.merge) and kernels.is_plain_convolution(merge := self.merge.convolution)):
            return torch.relu(self.merge(torch.cat(list(outputs), dim=2), frames))
        for pooled, share in zip(outputs, merge.weight.chunk(len(self.bank), dim=1), strict=True):
            part = kernels.convolve(pooled, share, merge.bias if total is None else None, padding=1)
            total = kernels.at_least_float32(part) if total is None else total + part
        assert total is not None
        return frames.normalised(self.merge.norm, total).relu()

    def forward(self, mel: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Magnitudes [batch, frames, bins] of [batch, frames, bands]. Past a clip's length they are zero."""
        with kernels.autocast_for(self.input):
            return self._magnitudes(kernels.as_input_of(self, mel), _Frames(mel, lengths))

    def _magnitudes(self, mel: Tensor, frames: _Frames) -> Tensor:
        mel = frames.cleared(mel)
        start = frames.cleared(self.input(mel))
        hidden = self.highway(self.projection(self._merged_bank(start, frames), frames) + start).transpose(0, 1)
        for gru in self.grus:
            hidden = gru(hidden, frames.lengths)
        hidden = hidden.transpose(0, 1)
        return frames.cleared(self.skip(mel, frames.mask, hidden, self.output) if self.skip else self.output(hidden))
