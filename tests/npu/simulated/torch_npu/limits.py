"""The limits in Huawei's table for `torch.nn.functional` (torch-npu 2.13, Atlas A2), on the functions that have any."""

import functools

import torch
import torch.nn.functional as F

_NO_BFLOAT16 = "conv1d conv_transpose2d unfold fold max_pool1d leaky_relu_ silu batch_norm logsigmoid mish prelu"
_NO_BFLOAT16 += " cross_entropy mse_loss cosine_similarity grid_sample"
_FLOAT32_ONLY = "conv_transpose1d nll_loss"
_LOWERED = "conv1d conv_transpose1d conv_transpose2d prelu"
_RAISED = "cross_entropy mse_loss cosine_similarity nll_loss"


def _require(condition, limit):
    if not condition:
        raise RuntimeError(f"On an NPU, {limit}.")


def _guard(name, check):
    function = getattr(F, name)

    @functools.wraps(function)
    def guarded(values, *args, **kwargs):
        if values.device.type == "npu":
            check(values, *args, **kwargs)
        return function(values, *args, **kwargs)

    setattr(F, name, guarded)


def _check_type(name, allowed, values, *_, **__):
    dtype = values.dtype
    if torch.is_autocast_enabled("npu") and name in f"{_LOWERED} {_RAISED}".split():
        dtype = torch.get_autocast_dtype("npu") if name in _LOWERED.split() else torch.float32
    _require(dtype in allowed, f"{name} takes no {dtype}")


def _attention(queries, keys, values, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    _require(queries.dim() == keys.dim() == values.dim() == 4, "attention takes four axes")
    batch, heads, _, width = queries.shape
    _require(batch <= 2048 and heads <= 256 and width <= 512, "attention takes 2,048 rows, 256 heads and 512 channels")
    _require(values.shape[3] == width, "attention's values are as wide as its queries")
    _require(attn_mask is None or (attn_mask.dtype == torch.bool and not is_causal), "a mask is bool and not causal")


def _interpolate(values, size=None, scale_factor=None, *_, **__):
    _require(scale_factor is None, "interpolate takes no scale_factor")


def _gelu(values, approximate="none"):
    _require(approximate == "tanh", "gelu is only the approximation by tanh")


def _pad(values, pad, mode="constant", value=None):
    _require(mode == "constant" or values.dtype != torch.bfloat16, f"pad in mode {mode} takes no bfloat16")


def _max_pool(values, kernel_size, stride=None, padding=0, dilation=1, *_, **__):
    _require(dilation in (1, (1, 1)), "pooling takes no dilation")


def _leaky_relu(values, negative_slope=0.01, inplace=False):
    _require(not inplace or values.dtype != torch.bfloat16, "leaky_relu_ takes no bfloat16")


for _names, _allowed in (_NO_BFLOAT16, (torch.float16, torch.float32)), (_FLOAT32_ONLY, (torch.float32,)):
    for _name in _names.split():
        _guard(_name, functools.partial(_check_type, _name, _allowed))
_guard("scaled_dot_product_attention", _attention)
_guard("interpolate", _interpolate)
_guard("gelu", _gelu)
_guard("pad", _pad)
_guard("max_pool2d", _max_pool)
_guard("leaky_relu", _leaky_relu)
