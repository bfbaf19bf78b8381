"""Matrix products through the fastest library for the processor."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models.kernels.devices import compute_dtype, is_eager_float32_on_cpu, is_traced
from lightning_models.kernels.loops import loops

_ONEDNN_MIN_MULTIPLIES = 1 << 23  # Below this, oneDNN's set-up costs more than it saves.
_USUAL_ROWS = 256
_FEW_ROWS = 32  # Of floats. Above it, a library's copy of the weight pays.
_FEW_BYTES = 1 << 24  # Rows times the weight's size. Below it, more threads gain nothing.


@functools.cache
def is_mkl_slow() -> bool:
    """Whether MKL has half of oneDNN's speed: from Zen 5 on, which runs AVX-512 whole, and alone has AVX-VNNI."""
    has = torch.cpu.get_capabilities().get
    is_zen_5 = has("sse4a") and has("avx_vnni")  # No other maker has SSE4a.
    return bool(
        is_zen_5 and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )


def _uses_onednn(rows: Tensor, weight: Tensor) -> bool:
    return (
        is_eager_float32_on_cpu(rows)
        and is_mkl_slow()
        and weight.dtype == torch.float32
        and rows.dim() > 1
        and rows.numel() * len(weight) >= _ONEDNN_MIN_MULTIPLIES
    )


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


def suits_tiles(rows: int, weight: np.ndarray) -> bool:
    """Whether our own loop, which has one thread, multiplies so many rows by `weight` faster than a library."""
    few, (outputs, inputs) = _FEW_ROWS * 4 // weight.itemsize, weight.shape
    if rows > few or inputs * weight.itemsize % 32 or outputs < 4:  # A tile's step and its columns.
        return False
    return rows * weight.nbytes <= _FEW_BYTES or rows * torch.get_num_threads() ** 2 <= few


class Linear(nn.Linear):
    """`nn.Linear` on the kernel that `linear` picks."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def on_arrays(self) -> Callable[[np.ndarray], np.ndarray]:
        """This layer for contiguous float32 [rows, inputs], while its weights stand still and get no gradient."""
        weight, bias, multiply = self.weight, self.bias, loops().multiply
        matrix = np.ascontiguousarray(weight.numpy(force=True))
        shift = np.empty(0, np.float32) if bias is None else np.ascontiguousarray(bias.numpy(force=True))
        packed = list[Tensor]()

        def by_library(rows: Tensor) -> Tensor:
            if not _uses_onednn(rows, weight):
                return F.linear(rows, weight, bias)
            if not packed:  # oneDNN lays the weight out once.
                packed.append(torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS))
            product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, packed[0], bias, "none", [], "")
            return product

        def run(rows: np.ndarray) -> np.ndarray:
            if not suits_tiles(len(rows), matrix):
                return by_library(torch.from_numpy(rows)).numpy(force=True)
            product = np.empty((len(rows), len(matrix)), np.float32)
            multiply(rows, matrix, shift, product)
            return product

        return run
