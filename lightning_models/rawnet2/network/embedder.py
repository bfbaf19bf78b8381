"""RawNet2 (Jung et al., 2020) as a plain module. Sequences are [batch, time, channels]."""

import itertools
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.rawnet2.network.architecture import Architecture
from lightning_models.rawnet2.network.front import EnergyFront, PeakFront
from lightning_models.rawnet2.network.planes import PlaneBlock

_SLOPE = 0.3
_SOFTMAX_LENGTH = 10.0


def _activated(norm: nn.Module, sequence: Tensor) -> Tensor:
    return kernels.leaky_relu_(kernels.avoiding_bfloat16(norm, sequence.flatten(0, 1)), _SLOPE).view(sequence.shape)


def _convolved_and_activated(layer: nn.Module, norm: Any, sequence: Tensor) -> Tensor:
    has_fixed_statistics = isinstance(norm, nn.BatchNorm1d) and not norm.training and norm.track_running_stats
    is_foldable = has_fixed_statistics and norm.affine and kernels.is_stock(norm)
    if not (is_foldable and kernels.is_plain_convolution(layer) and layer.bias is not None):
        return _activated(norm, kernels.convolve_by(layer, sequence))
    gains = norm.weight * (norm.running_var + norm.eps).rsqrt()  # They go into the weights.
    weight, bias = layer.weight * gains[:, None, None], (layer.bias - norm.running_mean) * gains + norm.bias
    return kernels.leaky_relu_(kernels.convolve(sequence, weight, bias, padding=int(layer.padding[0])), _SLOPE)


class _CosineClassifier(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, F.normalize(self.weight))


class _Block(nn.Module):
    """A residual block, and then feature-map scaling."""

    def __init__(self, inputs: int, outputs: int, pre_activation: bool, pool: int) -> None:
        super().__init__()
        self.pool = pool
        self.input_norm = nn.BatchNorm1d(inputs) if pre_activation else None
        self.first = nn.Conv1d(inputs, outputs, 3, padding=1)
        self.inner_norm = nn.BatchNorm1d(outputs)
        self.second = nn.Conv1d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else None
        self.scaling = nn.Linear(outputs, outputs)

    def forward(self, sequence: Tensor) -> Tensor:
        hidden = _activated(self.input_norm, sequence) if self.input_norm else sequence
        hidden = kernels.convolve_by(self.second, _convolved_and_activated(self.first, self.inner_norm, hidden))
        kept = kernels.convolve_by(self.shortcut, sequence) if self.shortcut else sequence
        hidden = hidden + kept if hidden.requires_grad else hidden.add_(kept)
        if self.pool > 1:
            hidden = kernels.max_pool(hidden, self.pool, stride=self.pool)
        scales = self.scaling(hidden.mean(1, keepdim=True)).sigmoid()
        return torch.addcmul(scales, hidden, scales)


class RawNet2Network(nn.Module):
    """Embeds windows of audio. With `speakers`, it also has the classifier that training needs."""

    def __init__(self, architecture: Architecture | None = None, speakers: int = 0) -> None:
        super().__init__()
        self.architecture = sizes = architecture or Architecture()
        self.front = EnergyFront(sizes, sizes.energy_hop) if sizes.energy_hop else PeakFront(sizes)
        # Across bands, gains of its own would make the first block pass gradients back, which is half of its work.
        self.front_norm = nn.BatchNorm1d(sizes.sinc_filters, affine=not sizes.across_bands)
        widths = list(enumerate(itertools.pairwise([1 if sizes.across_bands else sizes.sinc_filters, *sizes.channels])))
        self.blocks = nn.ModuleList(
            PlaneBlock(*pair, index == 0)
            if sizes.across_bands
            else _Block(*pair, sizes.pre_activation and index > 0, sizes.block_pool)
            for index, pair in widths
        )
        bands = math.ceil(sizes.sinc_filters / 2 ** sum(a != b for _, (a, b) in widths)) if sizes.across_bands else 1
        width = sizes.channels[-1] * bands
        self.final_norm = None if sizes.across_bands else nn.BatchNorm1d(width)
        self.gru = nn.GRU(width, sizes.gru_size, sizes.gru_layers) if sizes.pooling == "gru" else None
        pooled = sizes.gru_size if self.gru else 2 * (sizes.sinc_filters + width)
        self.pooled_norm = None if self.gru else nn.BatchNorm1d(pooled)
        self.embedding = nn.Linear(pooled, sizes.embedding_size)
        classifier = nn.Linear if sizes.loss == "softmax" else partial(_CosineClassifier, bias=False)
        self.classifier = classifier(sizes.embedding_size, speakers) if speakers else None
        for module in self.modules():
            if isinstance(module, nn.Conv1d):
                nn.init.kaiming_normal_(module.weight, a=0.01)
            elif isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.constant_(module.bias, 1e-4)

    def _through_blocks(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def _frames(self, waveform: Tensor) -> Tensor:
        bands = self.front(waveform)
        if self.final_norm is None:
            standard = kernels.avoiding_bfloat16(self.front_norm, bands.flatten(0, 1)).view(bands.shape)
            hidden = self._through_blocks(kernels.in_image_layout(standard[:, None])).permute(0, 2, 3, 1).flatten(2)
        else:
            hidden = _activated(self.final_norm, self._through_blocks(_activated(self.front_norm, bands)))
        return hidden if self.gru else torch.cat([_statistics(bands), _statistics(hidden)], dim=1)

    def forward(self, waveform: Tensor) -> Tensor:
        """Embeddings [batch, embedding_size], not normalised, of [batch, window]."""
        sizes = self.architecture
        if waveform.dim() != 2 or (not sizes.energy_hop and waveform.shape[1] != sizes.window):
            raise InputError(f"The network takes [batch, {sizes.window}], not {list(waveform.shape)}. Use `embed`.")
        # Where windows do not meet in batch statistics, the early layers take as many as stay in the cache.
        size = sizes.window * sizes.sinc_filters // (sizes.energy_hop or 1)
        waveform = kernels.as_input_of(self, waveform)
        with kernels.autocast_for(self.blocks[0]):
            is_training = any(module.training for module in self.modules())
            if kernels.is_traced() or is_training or not kernels.is_stock(*self.children()):
                frames = self._frames(waveform)
            else:
                together = max(kernels.scratch_elements(waveform.device) // size, 1)
                frames = torch.cat(kernels.map_in_threads(self._frames, waveform.split(together), waveform.device))
        with kernels.without_autocast(frames):  # An NPU's GRU wants float32.
            if self.gru is not None:
                pooled = kernels.run_grus([self.gru], [kernels.at_least_float32(frames).transpose(0, 1)])[0][-1]
            else:
                assert self.pooled_norm is not None
                pooled = kernels.avoiding_bfloat16(self.pooled_norm, frames)
            embeddings: Tensor = self.embedding(pooled)
        return embeddings

    def logits(
        self, embeddings: Tensor, labels: Tensor | None = None, margin: float = 0.0, scale: float = 32.0
    ) -> Tensor:
        """[batch, speakers]. Under AAM-softmax, each label's angle is widened by `margin`, and cosines are scaled."""
        if self.classifier is None:
            raise InputError("This network has no classifier, since it was built without speakers.")
        if self.architecture.loss == "softmax":
            return kernels.at_least_float32(self.classifier(F.normalize(embeddings) * _SOFTMAX_LENGTH))
        with kernels.without_autocast(embeddings):
            cosines: Tensor = self.classifier(F.normalize(embeddings))
        if labels is None:
            return scale * cosines
        own = cosines.gather(1, labels[:, None])
        widened = own * math.cos(margin) - (1 - own.square()).clamp_min(1e-7).sqrt() * math.sin(margin)
        # Past half a turn the cosine would rise again, so there it is only shifted.
        widened = torch.where(own > -math.cos(margin), widened, own - 1 + math.cos(margin))
        return scale * cosines.scatter(1, labels[:, None], widened)


def _statistics(sequence: Tensor) -> Tensor:
    mean = kernels.at_least_float32(sequence).mean(1)
    return torch.cat([mean, ((sequence - mean[:, None]).square().mean(1) + 1e-5).sqrt()], dim=1)
