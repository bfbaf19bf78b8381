"""WaveGlow on [batch, channels, time]."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Callable[[Any], Tensor]


def _normed(layer: Any) -> Tensor:
    return layer.length[:, None, None] * layer.direction / layer.direction.norm(dim=(1, 2), keepdim=True)


def _wavenet(wavenet: Any, inputs: Tensor, conditions: Tensor, weight: Weights) -> list[Tensor]:
    def convolve(layer: Any, values: Tensor, dilation: int = 1) -> Tensor:
        return F.conv1d(
            values, weight(layer), layer.bias, padding=dilation * (layer.direction.shape[2] // 2), dilation=dilation
        )

    hidden, skips = convolve(wavenet.start, inputs), 0
    for index, layer in enumerate(wavenet.layers):
        signal, gate = (convolve(layer.dilated, hidden, 2**index) + convolve(layer.conditioning, conditions)).chunk(
            2, 1
        )
        activations = signal.tanh() * gate.sigmoid()
        hidden = hidden + convolve(layer.residual, activations) if layer.residual else hidden
        skips = skips + convolve(layer.skip, activations)
    return F.conv1d(skips, wavenet.end.weight[..., None], wavenet.end.bias).chunk(2, 1)


def _conditions(network: Any, mel: Tensor, groups: int) -> Tensor:
    upsampler, group = network.conditioner, network.architecture.group
    samples = F.conv_transpose1d(mel, upsampler.weight, upsampler.bias, upsampler.hop)[..., : groups * group]
    return samples.unflatten(2, (groups, group)).transpose(2, 3).flatten(1, 2)


def _mixed(matrix: Tensor, signal: Tensor) -> Tensor:
    """Channels that have left as early outputs pass through."""
    return torch.cat([signal[:, : -len(matrix)], matrix @ signal[:, -len(matrix) :]], 1)


def loss(network: Any, audio: Tensor, mel: Tensor) -> Tensor:
    signal, log_det = audio.unflatten(1, (-1, network.architecture.group)).transpose(1, 2), 0
    conditions = _conditions(network, mel, signal.shape[2])
    for flow in network.flows:
        left, passed, changed = _mixed(flow.mix, signal).split(flow.sizes, 1)
        shift, log_scale = _wavenet(flow.wavenet, passed, conditions, _normed)
        signal = torch.cat([left, passed, changed * log_scale.exp() + shift], 1)
        log_det = log_det + log_scale.sum() + signal[:, 0].numel() * flow.mix.slogdet().logabsdet
    return (signal.square().sum() / 2 - log_det) / signal.numel()


def vocoder(network: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """A function of z and the mel. It folds the weight norm and inverts the mixes only once."""
    folded, unmix = cache(_normed), cache(lambda flow: flow.mix.inverse())

    @torch.no_grad()
    def vocode(signal: Tensor, mel: Tensor) -> Tensor:
        conditions = _conditions(network, mel, signal.shape[2])
        for flow in reversed(network.flows):
            left, passed, changed = signal.split(flow.sizes, 1)
            shift, log_scale = _wavenet(flow.wavenet, passed, conditions, folded)
            signal = _mixed(unmix(flow), torch.cat([left, passed, (changed - shift) / log_scale.exp()], 1))
        return signal.transpose(1, 2).flatten(1)

    return vocode
