"""RawNet2 on [batch, channels, time]."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor


def _activated(norm: Any, values: Tensor) -> Tensor:
    return F.leaky_relu(norm(values), 0.3)


def _convolved(layer: Any, values: Tensor) -> Tensor:
    return F.conv1d(values, layer.weight, layer.bias, padding="same")


def embeddings(network: Any, waveform: Tensor) -> Tensor:
    front = network.front
    standard = (waveform - waveform.mean(1, keepdim=True)) / (waveform.std(1, keepdim=True) + 1e-6)
    bands = F.conv1d((front.gain * standard + front.offset)[:, None], front.filters())
    hidden = _activated(network.front_norm, F.max_pool1d(bands.abs(), 3))
    for block in network.blocks:
        inner = _convolved(block.first, _activated(block.input_norm, hidden) if block.input_norm else hidden)
        inner = _convolved(block.second, _activated(block.inner_norm, inner))
        hidden = F.max_pool1d(inner + (_convolved(block.shortcut, hidden) if block.shortcut else hidden), 3)
        scales = block.scaling(hidden.mean(2)).sigmoid()[..., None]
        hidden = hidden * scales + scales
    return network.embedding(network.gru(_activated(network.final_norm, hidden).permute(2, 0, 1))[0][-1])
