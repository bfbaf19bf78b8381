"""Matrix products through the fastest library for the processor."""

import functools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models.kernels.devices import compute_dtype, is_eager_float32_on_cpu, is_traced
from lightning_models.kernels.stock import is_stock

_ONEDNN_MIN_MULTIPLIES = 1 << 23  # Below this, oneDNN's set-up costs more than it saves.
_USUAL_ROWS = 256
_PACKING, _PACKERS = threading.Lock(), Counter[nn.Module]()  # For each layer, the `packing` blocks that are open.


@functools.cache
def is_mkl_slow() -> bool:
    """Whether MKL has half of oneDNN's speed: from Zen 5 on, which runs AVX-512 whole, and alone has AVX-VNNI."""
    has_vnni = bool(torch.cpu.get_capabilities().get("avx_vnni"))
    return _amd_level() == "AVX512" and has_vnni and bool(torch.backends.mkldnn.is_available())


@functools.cache
def _amd_level() -> str | None:
    is_amd = torch.cpu.get_capabilities().get("sse4a")  # No other maker has SSE4a.
    return torch.backends.cpu.get_cpu_capability() if is_amd else None


def _uses_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        is_eager_float32_on_cpu(rows)
        and is_mkl_slow()
        and weight.dtype == torch.float32
        and rows.dim() > 1
        and rows.numel() * len(weight) >= _ONEDNN_MIN_MULTIPLIES
    )


def _prefers_weight_first(rows: Tensor) -> bool:
    """On AMD's AVX2, MKL's threads split the left factor. With few rows there, each would read the whole weight."""
    is_split = _amd_level() == "AVX2" and torch.get_num_threads() > 1
    return is_split and is_eager_float32_on_cpu(rows) and rows.numel() <= _USUAL_ROWS * rows.shape[-1]


def _weight_first(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, with the rows' axis innermost in memory."""
    columns = rows.reshape(-1, rows.shape[-1]).T
    product = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
    return product.T.view(*rows.shape[:-1], len(weight))


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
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
    if not _uses_onednn(rows, weight):
        return F.linear(rows, weight, bias)
    product: Tensor = _OneDNNLinear.apply(rows.flatten(0, -2), weight, bias)  # type: ignore[no-untyped-call]
    return product if rows.dim() == 2 else product.unflatten(0, rows.shape[:-1])


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without a temporary where the library allows it."""
    if left.dtype == total.dtype and not _uses_onednn(left, right.T):
        total.addmm_(left, right)
    else:
        total += linear(left, right.T)


def add_linear(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`total + linear(rows, weight)`, which may overwrite `total`."""
    if torch.is_grad_enabled() or is_traced() or not total.is_contiguous() or compute_dtype(rows) != weight.dtype:
        return linear(rows, weight).add_(total)
    add_product_(total.flatten(0, -2), rows.flatten(0, -2), weight.T)
    return total


class Linear(nn.Linear):
    """`nn.Linear` on the kernel that `linear` picks."""

    packed: list[Tensor] | None = None
    """Within `packing`, this holds the weight in oneDNN's own layout from its first use on."""

    def forward(self, input: Tensor) -> Tensor:
        packed = None if torch.is_grad_enabled() else self.packed  # Another thread may be the one that packs.
        if packed is not None and _prefers_weight_first(input):
            return _weight_first(input, self.weight, self.bias)
        if packed is None or not _uses_onednn(input, self.weight):
            return linear(input, self.weight, self.bias)
        if not packed:
            packed.append(torch.ops.mkldnn._reorder_linear_weight(self.weight, _USUAL_ROWS))
        product: Tensor = torch.ops.mkldnn._linear_pointwise(input, packed[0], self.bias, "none", [], "")
        return product


@contextmanager
def packing(networks: Iterable[nn.Module]) -> Iterator[None]:
    """Inference on weights that stand still, which oneDNN lays out once. Outputs need not be contiguous."""
    layers = [
        layer for network in networks for layer in network.modules() if isinstance(layer, Linear) and is_stock(layer)
    ]
    with _PACKING:
        for layer in layers:
            layer.packed = layer.packed if _PACKERS[layer] else []
            _PACKERS[layer] += 1
    try:
        with torch.inference_mode():
            yield
    finally:
        with _PACKING:
            for layer in layers:
                _PACKERS[layer] -= 1
                if not _PACKERS[layer]:
                    layer.packed = None
                    del _PACKERS[layer]
