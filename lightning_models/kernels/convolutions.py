"""Convolution and pooling. Sequences are [batch, time, channels], and images [batch, channels, height, width]."""

import functools
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models.kernels import winograd
from lightning_models.kernels.devices import has_channels_last, is_eager_float32_on_cpu, is_traced
from lightning_models.kernels.stock import is_stock


def _as_image(sequence: Tensor) -> Tensor:
    """[batch, time, channels] as [batch, channels, 1, time]. That is a channels-last view, which an NPU refuses."""
    if has_channels_last(sequence.device):
        return sequence.contiguous().unsqueeze(1).permute(0, 3, 1, 2)
    return sequence.mT.contiguous().unsqueeze(2)


def _as_sequence(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def convolve(
    sequence: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding: int = 0, dilation: int = 1
) -> Tensor:
    """`F.conv1d` from [batch, time, in] to [batch, time, out], with a weight of [out, in, taps]."""
    is_tuned = is_eager_float32_on_cpu(sequence) and padding <= dilation * (weight.shape[2] - 1)
    if is_tuned and winograd.pays(sequence, weight, padding, dilation):
        return winograd.convolve(sequence, weight, bias, padding, dilation)
    return _as_sequence(F.conv2d(_as_image(sequence), weight.unsqueeze(2), bias, 1, (0, padding), (1, dilation)))


def is_plain_convolution(layer: nn.Module) -> TypeGuard[nn.Conv1d]:
    """Whether `convolve` of its weights is all that it does."""
    if not isinstance(layer, nn.Conv1d) or isinstance(layer.padding, str) or not is_stock(layer):
        return False
    return (layer.stride, layer.dilation, layer.groups, layer.padding_mode) == ((1,), (1,), 1, "zeros")


def convolve_by(layer: nn.Module, sequence: Tensor) -> Tensor:
    """An `nn.Conv1d`, or whatever has taken its place, on [batch, time, channels]."""
    if is_plain_convolution(layer):
        return convolve(sequence, layer.weight, layer.bias, padding=int(layer.padding[0]))
    result: Tensor = layer(sequence.mT)
    return result.mT.contiguous()


def convolve_image(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d` with a square kernel of odd side, padded to keep the image's size."""
    padding = weight.shape[2] // 2
    if is_eager_float32_on_cpu(image) and winograd.pays(image, weight, padding, 1):
        return winograd.convolve(image, weight, bias, padding, 1)
    return F.conv2d(image, in_image_layout(weight), bias, padding=padding)


def max_pool(sequence: Tensor, size: int, *, stride: int, padding: int = 0) -> Tensor:
    """`F.max_pool1d` over the time of [batch, time, channels]."""
    if size == stride and not padding and not (sequence.requires_grad or is_traced()):  # Without the indices.
        return functools.reduce(torch.maximum, sequence.unfold(1, size, size).unbind(3))
    return _as_sequence(F.max_pool2d(_as_image(sequence), (1, size), (1, stride), (0, padding)))


def in_image_layout(image: Tensor) -> Tensor:
    """Laid out channels-last where the device has that."""
    is_last = has_channels_last(image.device)
    return image.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)
