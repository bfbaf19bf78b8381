"""Operators whose usual form lies outside the limits in Huawei's table for `torch.nn.functional`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models.kernels.devices import compute_dtype, without_autocast


def is_on_npu(values: Tensor) -> bool:
    return values.device.type == "npu"


def avoiding_bfloat16(operator: Callable[..., Tensor], values: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """`operator(values, ...)`, for one that an NPU has only in float16 and float32."""
    if not is_on_npu(values) or torch.bfloat16 not in (values.dtype, compute_dtype(values)):
        return operator(values, *arguments, **options)
    if isinstance(operator, nn.Module) and any(weight.dtype != torch.float32 for weight in operator.parameters()):
        return operator(values)  # type: ignore[no-any-return]
    with without_autocast(values):
        widened = (x.float() if isinstance(x, Tensor) else x for x in (values, *arguments))
        return operator(*widened, **options).to(values.dtype)


def gelu(values: Tensor) -> Tensor:
    """An NPU's is always the approximation by tanh."""
    return values * (0.5 + 0.5 * torch.erf(values * 0.5**0.5)) if is_on_npu(values) else F.gelu(values)


def silu(values: Tensor) -> Tensor:
    return avoiding_bfloat16(F.silu, values)


def leaky_relu_(values: Tensor, slope: float) -> Tensor:
    """`values` may be overwritten. On an NPU, the form that does so has no bfloat16."""
    return F.leaky_relu(values, slope, inplace=not is_on_npu(values))
