"""Every choice of kernel or precision that depends on the device. Models never test for a device themselves."""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ONEDNN_MIN_MULTIPLIES = 1 << 23  # Below this, oneDNN's set-up costs more than it saves.
_LONG_SEQUENCE, _LONG_MULTIPLIES = 200, 1 << 22
_FAR_DILATION = 16  # From here a convolution's taps evict each other from the cache.


@functools.cache
def _onednn_min_width() -> float:
    """The output width from which oneDNN multiplies faster than MKL.

    On AMD processors MKL leaves AVX-512 unused, and with AVX2 it loses a third of its speed on wide outputs.
    """
    is_amd = torch.cpu.get_capabilities().get("sse4a")  # No other maker has SSE4a.
    if not (is_amd and torch.backends.mkldnn.is_available()):
        return math.inf
    return 0 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1024


def _may_use_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        is_eager_float32_on_cpu(rows)
        and max(weight.shape) >= _onednn_min_width()
        and weight.dtype == torch.float32
        and rows.dim() > 1
        and rows.numel() * len(weight) >= _ONEDNN_MIN_MULTIPLIES
    )


def _prefers_onednn(rows: Tensor, weight: Tensor) -> bool:
    # It copies transposed rows first, which only AVX-512 makes up for.
    return len(weight) >= _onednn_min_width() and (rows.is_contiguous() or _onednn_min_width() == 0)


class _MixedLinear(torch.autograd.Function):
    """Picks the library for each of a linear layer's three products."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        if not _prefers_onednn(rows, weight):
            return F.linear(rows, weight, bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return product

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        need_rows, need_weight, need_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T) if need_rows else None,
            linear(grad.T, rows.T) if need_weight else None,
            grad.sum(0) if need_bias else None,
        )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` through the fastest matrix library for this processor."""
    if not _may_use_onednn(rows, weight):
        return F.linear(rows, weight, bias)
    product: Tensor = _MixedLinear.apply(rows.flatten(0, -2), weight, bias)  # type: ignore[no-untyped-call]
    return product if rows.dim() == 2 else product.unflatten(0, rows.shape[:-1])


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without a temporary where the library allows it."""
    if left.dtype == total.dtype and not (_may_use_onednn(left, right.T) and _prefers_onednn(left, right.T)):
        total.addmm_(left, right)
    else:
        total += linear(left, right.T)


def add_linear(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`total + linear(rows, weight)`, which may overwrite `total`."""
    if torch.is_grad_enabled() or not total.is_contiguous() or compute_dtype(rows) != weight.dtype:
        return linear(rows, weight).add_(total)
    add_product_(total.flatten(0, -2), rows.flatten(0, -2), weight.T)
    return total


class Linear(nn.Linear):
    """`nn.Linear` on the kernel that `linear` picks."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _as_image(sequence: Tensor) -> Tensor:
    """[batch, time, channels] as [batch, channels, 1, time]. That is a channels-last view, which an NPU refuses."""
    if sequence.device.type in ("cpu", "cuda"):
        return sequence.contiguous().unsqueeze(1).permute(0, 3, 1, 2)
    return sequence.mT.contiguous().unsqueeze(2)


def _as_sequence(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def is_eager_float32_on_cpu(values: Tensor) -> bool:
    """Whether `values` may take a hand-written path, which a compiler or an exporter could not follow."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return values.is_cpu and compute_dtype(values) == values.dtype == torch.float32 and not is_traced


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
    if dilation < _FAR_DILATION or _onednn_min_width() == 0:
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
    is_long = sequence.shape[1] >= _LONG_SEQUENCE and sequence.shape[1] * weight[:, :, 0].numel() >= _LONG_MULTIPLIES
    if is_eager_float32_on_cpu(sequence) and is_long and padding <= dilation * (weight.shape[2] - 1):
        return _LongConvolution.apply(sequence.contiguous(), weight, bias, padding, dilation)  # type: ignore[no-any-return, no-untyped-call]
    return _convolve_as_image(sequence, weight, bias, padding, dilation)


def max_pool(sequence: Tensor, size: int, *, stride: int, padding: int = 0) -> Tensor:
    """`F.max_pool1d` over the time of [batch, time, channels]."""
    if size == stride and not padding and not sequence.requires_grad:  # Without the indices.
        return functools.reduce(torch.maximum, sequence.unfold(1, size, size).unbind(3))
    return _as_sequence(F.max_pool2d(_as_image(sequence), (1, size), (1, stride), (0, padding)))


def in_image_layout(image: Tensor) -> Tensor:
    """[batch, channels, height, width], laid out channels-last where the device has that."""
    is_last = image.device.type in ("cpu", "cuda")
    return image.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Unscaled attention with one head over [batch, positions, width], where the values are the widest."""
    if queries.is_cpu:  # Its fused kernel needs equal widths, and zeros change no product.
        queries, keys = (F.pad(part, (0, values.shape[2] - part.shape[2])) for part in (queries, keys))
    return F.scaled_dot_product_attention(queries[:, None], keys[:, None], values[:, None], scale=1.0)[:, 0]


def without_autocast(values: Tensor) -> torch.autocast:
    """A block in which float32 stays float32 on the device of `values`."""
    return torch.autocast(values.device.type, enabled=False)


def dropout(values: Tensor, probability: float, training: bool) -> Tensor:
    """`F.dropout`. The CPU's generator is serial, so there each draw decides four values, to one part in 65,536."""
    if not training or probability == 0:
        return values
    if not values.is_cpu or torch.compiler.is_compiling():
        return F.dropout(values, probability)
    words = torch.empty(math.ceil(values.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: values.numel()].view(values.shape)
    threshold = math.floor(probability * 2**16) - 2**15
    # Comparing in place keeps the mask a float; conversions from bool are not vectorised.
    return values * draws.float().ge_(threshold).div_(1 - probability).to(values.dtype)


def scratch_elements(device: torch.device) -> int:
    """How large a temporary should be when work is done in chunks: cache-sized on a CPU, launch-bound elsewhere."""
    return 1 << (21 if device.type == "cpu" else 27)


def compute_dtype(values: Tensor) -> torch.dtype:
    """The type in which autocast would multiply `values`."""
    kind = values.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype


def orthogonalisation_dtype(device: torch.device) -> torch.dtype:
    """Muon's iteration tolerates bfloat16, but processors that emulate it are eight times slower in it."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def can_pin_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def peak_memory_bytes(device: torch.device) -> int | None:
    """The most memory that tensors have held on an accelerator, or that the process has held on the CPU."""
    if device.type != "cpu":
        measure = getattr(torch.get_device_module(device), "max_memory_allocated", None)
        return measure(device) if measure else None
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
