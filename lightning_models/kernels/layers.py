"""Attention and dropout."""

import math
from itertools import repeat

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.kernels.ascend import is_on_npu
from lightning_models.kernels.devices import is_traced, without_autocast

_NPU_BATCH, _NPU_WIDTH = 2048, 512  # The limits of its fused attention.
_CUDA_WIDTHS = 8


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """`F.scaled_dot_product_attention` of [batch, heads, positions, width]. A `mask` has as many rows."""
    if is_on_npu(queries) and len(queries) > _NPU_BATCH:
        masks = repeat(None) if mask is None else mask.split(_NPU_BATCH)
        parts = zip(*(part.split(_NPU_BATCH) for part in (queries, keys, values)), masks, strict=False)
        return torch.cat([attention(q, k, v, some, dropout, causal, scale=scale) for q, k, v, some in parts])
    if not (queries.is_cpu and queries.requires_grad and queries.element_size() == 2):
        return F.scaled_dot_product_attention(queries, keys, values, mask, dropout, causal, scale=scale)
    with without_autocast(queries):  # On a CPU the backward pass is nine times slower in 16 bits than in 32.
        mixed = attention(queries.float(), keys.float(), values.float(), mask, dropout, causal, scale=scale)
    return mixed.to(queries.dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Unscaled attention with one head over [batch, positions, width], where the values are the widest."""
    if is_on_npu(queries) and values.shape[2] > _NPU_WIDTH:
        return (queries @ keys.mT).softmax(2) @ values
    # Zeros change no product. CUDA's fused kernels need widths that divide by 8, and the others need equal ones.
    parts, width = (queries, keys, values), values.shape[2]
    lacking = (-part.shape[2] % _CUDA_WIDTHS if part.is_cuda else width - part.shape[2] for part in parts)
    queries, keys, values = (
        F.pad(part, (0, more)) if more else part for part, more in zip(parts, lacking, strict=True)
    )
    return attention(queries[:, None], keys[:, None], values[:, None], scale=1.0)[:, 0, :, :width]


def dropout(values: Tensor, probability: float, training: bool) -> Tensor:
    """`F.dropout`. Torch's generator is slow on a CPU, so there it only seeds one that gives 16 bits a value."""
    if not training or probability == 0:
        return values
    if not values.is_cpu or is_traced():
        return F.dropout(values, probability)
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(math.ceil(values.numel() / 4))
    draws = torch.from_numpy(np.asarray(words).view(np.int16))[: values.numel()].view(values.shape)
    threshold = math.floor(probability * 2**16) - 2**15
    # Comparing in place keeps the mask a float; conversions from bool are not vectorised.
    return values * draws.float().ge_(threshold).div_(1 - probability).to(values.dtype)
