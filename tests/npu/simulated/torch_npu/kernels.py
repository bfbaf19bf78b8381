"""The operators that the CPU fallback cannot serve, and the autocast rules."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_ATEN, _ALL = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def _kernel(function, key="PrivateUse1"):
    _ATEN.impl(function.__name__, function, key)
    return function


def _via_host(operator, *args):
    """Also copies changed arguments back, since batch norm does not declare that it updates its statistics."""
    copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
    results = operator(*copies)
    if operator is aten.native_batch_norm:
        for statistic, copy in zip(args[3:5], copies[3:5], strict=True):
            if statistic is not None:
                statistic.data.copy_(copy)
    return tree_map_only(torch.Tensor, lambda result: result.contiguous().to(args[0].device), results)


@_kernel
def native_batch_norm(*args):
    return _via_host(aten.native_batch_norm, *args)


@_kernel
def convolution_overrideable(*args):
    return _via_host(aten.convolution, *args)


@_kernel
def convolution_backward_overrideable(grad, values, weight, *settings):
    return _via_host(aten.convolution_backward, grad, values, weight, [grad.shape[1]], *settings)


def _thnn_fused_gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    candidate = torch.tanh(input_n + torch.sigmoid(input_r + hidden_r) * hidden_n)
    return candidate + torch.sigmoid(input_z + hidden_z) * (hidden - candidate), hidden.new_empty(0)


for _key in ("PrivateUse1", "AutogradPrivateUse1"):  # Under the second, autograd differentiates it by itself.
    _kernel(_thnn_fused_gru_cell, _key)


def _other_dims(values):
    return [0, *range(2, values.dim())]


def _per_channel(vector, values):
    return vector.view(1, -1, *[1] * (values.dim() - 2))


@_kernel
def batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(values.float(), _other_dims(values), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_gather_stats_with_counts(values, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts.view(-1, 1) / total
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel
def batch_norm_elemt(values, weight, bias, mean, inverse_std, eps):
    scale = inverse_std if weight is None else inverse_std * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    return (values * _per_channel(scale, values) + _per_channel(shift, values)).to(values.dtype)


@_kernel
def batch_norm_backward_reduce(grad, values, mean, inverse_std, weight, *wanted):
    total = grad.float().sum(_other_dims(values))
    centred = (grad * (values - _per_channel(mean, values))).sum(_other_dims(values))
    return total, centred, centred * inverse_std, total.clone()


@_kernel
def batch_norm_backward_elemt(grad, values, mean, inverse_std, weight, total, centred, counts):
    count, scale = counts.sum(), inverse_std if weight is None else inverse_std * weight
    slope = _per_channel(centred * inverse_std**2 / count, values)
    change = grad - _per_channel(total / count, values) - (values - _per_channel(mean, values)) * slope
    return (change * _per_channel(scale, values)).to(values.dtype)


_LOWER = "linear matmul mm addmm bmm baddbmm conv1d conv2d conv_transpose1d conv_transpose2d.input"
_LOWER += " scaled_dot_product_attention"
_FLOAT32 = "layer_norm group_norm exp log l1_loss mse_loss nll_loss cross_entropy_loss softplus cosine_similarity"


def _casting(operator, lower):
    def cast(*args, **kwargs):
        dtype = torch.get_autocast_dtype("npu") if lower else torch.float32
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            args = tree_map_only(
                torch.Tensor, lambda value: value.to(dtype) if value.is_floating_point() else value, args
            )
            return operator(*args, **kwargs)

    return cast


_ALL.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in f"{_LOWER} {_FLOAT32}".split():
    _packet, _, _overload = _name.partition(".")
    _operator = getattr(getattr(aten, _packet), _overload or "default")
    _ATEN.impl(_name, _casting(_operator, _name in _LOWER.split()), "AutocastPrivateUse1")
