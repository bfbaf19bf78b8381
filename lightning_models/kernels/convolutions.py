"""Convolution and pooling. Sequences are [batch, time, channels], and images [batch, channels, height, width]."""

import functools
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models.kernels import winograd
from lightning_models.kernels.devices import has_channels_last, is_eager_float32_on_cpu, is_traced
from lightning_models.kernels.matmul import add_product_, is_mkl_slow
from lightning_models.kernels.stock import is_stock

_LONG_SEQUENCE, _LONG_MULTIPLIES = 200, 1 << 22
_FAR_DILATION = 16  # From here a convolution's taps evict each other from the cache.


def _as_image(sequence: Tensor) -> Tensor:
    """[batch, time, channels] as [batch, channels, 1, time]. That is a channels-last view, which an NPU refuses."""
    if has_channels_last(sequence.device):
        return sequence.contiguous().unsqueeze(1).permute(0, 3, 1, 2)
    return sequence.mT.contiguous().unsqueeze(2)


def _as_sequence(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def _convolve_as_image(sequence: Tensor, weight: Tensor, bias: Tensor | None, padding: int, dilation: int) -> Tensor:
    return _as_sequence(F.conv2d(_as_image(sequence), weight.unsqueeze(2), bias, 1, (0, padding), (1, dilation)))


def _overlaps(taps: int, inputs: int, padding: int, dilation: int) -> Iterator[tuple[int, slice, slice]]:
    """Each tap that meets the input, with the times of the output and of the input that it joins."""
    outputs = inputs + 2 * padding - dilation * (taps - 1)
    for tap in range(taps):
        shift = tap * dilation - padding
        if (first := max(-shift, 0)) < (last := min(outputs, inputs - shift)):
            yield tap, slice(first, last), slice(first + shift, last + shift)


def _convolve_long(sequence: Tensor, weight: Tensor, bias: Tensor | None, padding: int, dilation: int) -> Tensor:
    if dilation < _FAR_DILATION or is_mkl_slow():
        return _convolve_as_image(sequence, weight, bias, padding, dilation)
    (outputs, _, taps), length = weight.shape, sequence.shape[1]
    shape = len(sequence), length + 2 * padding - dilation * (taps - 1), outputs
    result = sequence.new_zeros(shape) if bias is None else bias.expand(shape).clone()
    matrices = weight.permute(2, 0, 1).contiguous()
    for tap, written, read in _overlaps(taps, length, padding, dilation):
        for total, rows in zip(result, sequence, strict=True):
            add_product_(total[written], rows[read], matrices[tap].T)
    return result


class _LongConvolution(torch.autograd.Function):
    """On a long sequence oneDNN takes a weight's gradient at a third of the speed of one matrix product a tap."""

    @staticmethod
    def forward(ctx: Any, sequence: Tensor, weight: Tensor, bias: Tensor | None, padding: int, dilation: int) -> Tensor:
        ctx.save_for_backward(sequence, weight)
        ctx.padding, ctx.dilation = padding, dilation
        return _convolve_long(sequence, weight, bias, padding, dilation).detach()  # No view, so it may be overwritten.

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (sequence, weight), grad = ctx.saved_tensors, grad.contiguous()
        (outputs, inputs, taps), grads = weight.shape, list[Tensor | None]([None] * 5)
        if ctx.needs_input_grad[0]:
            padding = ctx.dilation * (taps - 1) - ctx.padding
            grads[0] = _convolve_long(grad, weight.flip(2).transpose(0, 1), None, padding, ctx.dilation)
        if ctx.needs_input_grad[1]:
            matrices = weight.new_zeros(taps, outputs, inputs)
            for tap, written, read in _overlaps(taps, sequence.shape[1], ctx.padding, ctx.dilation):
                for changes, rows in zip(grad, sequence, strict=True):
                    add_product_(matrices[tap], changes[written].T, rows[read])
            grads[1] = matrices.permute(1, 2, 0).contiguous()
        if ctx.needs_input_grad[2]:
            grads[2] = grad.sum((0, 1))
        return tuple(grads)


def convolve(
    sequence: Tensor, weight: Tensor, bias: Tensor | None = None, *, padding: int = 0, dilation: int = 1
) -> Tensor:
    """`F.conv1d` from [batch, time, in] to [batch, time, out], with a weight of [out, in, taps]."""
    if is_eager_float32_on_cpu(sequence) and padding <= dilation * (weight.shape[2] - 1):
        if winograd.pays(sequence, weight, padding, dilation):
            return winograd.convolve(sequence, weight, bias, padding, dilation)
        if sequence.shape[1] >= max(_LONG_SEQUENCE, _LONG_MULTIPLIES / weight[:, :, 0].numel()):
            return _LongConvolution.apply(sequence.contiguous(), weight, bias, padding, dilation)  # type: ignore[no-any-return, no-untyped-call]
    return _convolve_as_image(sequence, weight, bias, padding, dilation)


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
