"""An optional path round the CBHG, which works on each frame and its two neighbours."""

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.postnet.features import PostNetFeatures

_MEL_CENTRE = 0.35  # Of speech.
# The ripple from band to band is faint, but it tells the pitch, and so where the harmonics lie between the bands.
_LEVEL_GAIN, _RIPPLE_GAIN = 2.0, 16.0
_OUTPUT_GAIN = 0.1


class _GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand, self.contract = kernels.Linear(width, 2 * width), kernels.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, signal = self.expand(self.norm(hidden)).chunk(2, dim=-1)
        update: Tensor = self.contract(kernels.silu(gate) * signal)
        return hidden + update


class FrameSkip(nn.Module):
    """Starts as the mel spread over the bins, and learns the detail that is missing from that."""

    spreading: Tensor
    levels: Tensor

    def __init__(self, features: PostNetFeatures, width: int, layers: int) -> None:
        super().__init__()
        filters = features.filters()
        self.register_buffer("spreading", features.spreading(), persistent=False)
        # A flat spectrum has bands that are lower than its bins, by the filters' area.
        offset = 20 * filters.sum(1).mean().log10() / features.min_level_db / features.power
        self.register_buffer("levels", offset.expand(features.bins).clone(), persistent=False)
        self.input = nn.Conv1d(2 * features.n_mels, width, 3, padding=1)
        self.blocks = nn.Sequential(*(_GatedBlock(width) for _ in range(layers)))
        self.output = nn.Linear(width, features.bins)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, mel: Tensor, mask: Tensor | None, context: Tensor, projection: nn.Module) -> Tensor:
        """The whole network's output. The CBHG's own `projection` of `context` joins ours in one product."""
        ripple = mel - torch.cat([mel[..., :1], mel[..., :-1]], dim=2)
        inputs = torch.cat([(mel - _MEL_CENTRE) * _LEVEL_GAIN, ripple * _RIPPLE_GAIN], dim=2)
        hidden = self.blocks(kernels.convolve_by(self.input, inputs if mask is None else inputs * mask))
        ours, hidden = self.output, kernels.at_least_float32(hidden)
        if isinstance(ours, nn.Linear) and isinstance(projection, nn.Linear) and kernels.is_stock(ours, projection):
            weight = torch.cat([ours.weight, projection.weight], dim=1) * _OUTPUT_GAIN
            bias = (ours.bias + projection.bias) * _OUTPUT_GAIN + self.levels
            detail = kernels.linear(torch.cat([hidden, context], dim=2), weight, bias)
        else:
            detail = (ours(hidden) + projection(context)) * _OUTPUT_GAIN + self.levels
        with kernels.without_autocast(mel):
            return kernels.linear(mel, self.spreading).add_(detail)
