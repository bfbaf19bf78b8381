"""The post-net on [batch, channels, frames], without padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _normed(layer: Any, values: Tensor) -> Tensor:
    weight = layer.convolution.weight
    return layer.norm(
        F.conv1d(values, weight, layer.convolution.bias, padding=weight.shape[2] // 2)[..., : values.shape[2]]
    )


def _linear(layer: Any, values: Tensor) -> Tensor:
    return F.linear(values, layer.weight, layer.bias)


def magnitudes(network: Any, mel: Tensor) -> Tensor:
    bank = [_linear(network.input, mel).transpose(1, 2)]
    for layer in network.bank:
        bank.append(_normed(layer, bank[-1]).relu())
    pooled = F.max_pool1d(torch.cat(bank[1:], 1), 2, stride=1, padding=1)[..., :-1]
    hidden = (_normed(network.projection, _normed(network.merge, pooled).relu()) + bank[0]).permute(2, 0, 1)
    for layer in network.highway:
        gate = _linear(layer.gate, hidden).sigmoid()
        hidden = gate * _linear(layer.transform, hidden).relu() + (1 - gate) * hidden
    for gru in network.grus:
        hidden = torch.cat([gru.ahead(hidden)[0], gru.back(hidden.flip(0))[0].flip(0)], 2)
    return _linear(network.output, hidden.transpose(0, 1))
