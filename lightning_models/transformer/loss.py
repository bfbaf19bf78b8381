"""The output projection and label-smoothed cross-entropy in one pass, keeping no logits for the backward pass."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.transformer.batch import Pairs
from lightning_models.transformer.network.encoder_decoder import TransformerNetwork
from lightning_models.transformer.network.packing import Packing, pack, unpack
from lightning_models.transformer.text.vocabulary import PAD


class Losses(NamedTuple):
    """In nats, and zero at padding. Only `total` has a gradient."""

    total: Tensor  # The sum of `smoothed`.
    smoothed: Tensor  # [batch, length]
    nll: Tensor  # [batch, length]


class _ProjectedCrossEntropy(torch.autograd.Function):
    """Works through the tokens in chunks, and takes each chunk's gradient while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        smoothing: float,
        differentiate: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype, ids = kernels.compute_dtype(states), len(weight)
        exact = torch.promote_types(dtype, torch.float32)
        real = (target != PAD)[:, None]
        log_sums, nll = (states.new_empty((len(states), 1), dtype=exact) for _ in range(2))
        states_grad = torch.empty_like(states) if differentiate else states
        weight_grad = torch.zeros_like(weight) if differentiate else weight
        bias_grad = torch.zeros_like(bias) if differentiate and bias is not None else None
        with kernels.without_autocast(states):
            # Zeroed states keep padding out of the weight's gradient, with no host synchronisation.
            inputs, matrix = (states * real).to(dtype), weight.to(dtype)
            size = max(kernels.scratch_elements(states.device) // ids, 128)
            for start in range(0, len(states), size):
                rows = slice(start, start + size)
                wanted = target[rows, None]
                logits = kernels.linear(inputs[rows], matrix).to(exact)  # [chunk, ids]
                logits = logits if bias is None else logits.add_(bias)
                right, peaks = logits.gather(1, wanted), logits.amax(1, keepdim=True)
                odds = logits.sub_(peaks).exp_()
                sums = odds.sum(1, keepdim=True)
                log_sums[rows], nll[rows] = sums.log() + peaks, sums.log() + (peaks - right)
                if differentiate:  # The division by `sums` is left to the narrow side of each product.
                    odds = odds.scatter_(1, wanted, odds.gather(1, wanted) - (1 - smoothing) * sums)
                    if bias_grad is not None:
                        bias_grad += ((real[rows] / sums).T @ odds)[0]
                    if dtype == torch.float16:  # It cannot hold them undivided.
                        odds, sums = odds.div_(sums), torch.ones_like(sums)
                    odds = odds.to(dtype)
                    states_grad[rows] = kernels.linear(odds, matrix.T) / sums
                    kernels.add_product_(weight_grad, odds.T, (inputs[rows] / sums).to(dtype))
            # Smoothing meets the logits only through their mean, which is a product with the mean weight.
            centre = weight.to(exact).mean(0)
            uniform = log_sums - inputs.to(exact) @ centre[:, None]
            uniform = uniform if bias is None else uniform - bias.to(exact).mean()
            if bias_grad is not None:
                bias_grad.sub_(real.sum(), alpha=smoothing / ids)
            if differentiate:
                states_grad.sub_(centre, alpha=smoothing).mul_(real)
                weight_grad.sub_(inputs.sum(0, dtype=exact), alpha=smoothing / ids)
        ctx.save_for_backward(states_grad, weight_grad, bias_grad)
        smoothed, nll = nll.lerp(uniform, smoothing) * real, nll * real
        ctx.mark_non_differentiable(smoothed, nll)
        return smoothed.sum(), smoothed, nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * grad for part in ctx.saved_tensors), None, None, None


def pair_losses(network: TransformerNetwork, pairs: Pairs, smoothing: float) -> Losses:
    """The losses of each target token, given the ones before it."""
    if not (kernels.is_stock(network) and isinstance(network.output, nn.Linear)):
        logits = kernels.at_least_float32(network(pairs.source, pairs.previous))
        entropy = partial(
            F.cross_entropy, logits.flatten(0, 1), pairs.target.flatten(), ignore_index=PAD, reduction="none"
        )
        smoothed = entropy(label_smoothing=smoothing).view_as(pairs.target)
        return Losses(smoothed.sum(), smoothed.detach(), entropy().detach().view_as(pairs.target))
    packing, output = Packing.if_it_pays(pairs.target), network.output
    states = network.decoder(pairs.previous, network.start(pairs.source, Packing.if_it_pays(pairs.source)), packing)
    total, *each = projected_cross_entropy(states, output.weight, pack(pairs.target, packing), smoothing, output.bias)
    return Losses(total, *(unpack(values, packing) for values in each))


def projected_cross_entropy(
    states: Tensor, weight: Tensor, target: Tensor, smoothing: float, bias: Tensor | None = None
) -> Losses:
    """The losses of `states` [batch, length, dim], projected by `weight` [ids, dim], against `target` [batch, length].

    The total is `F.cross_entropy(logits, target, ignore_index=PAD, label_smoothing=smoothing, reduction="sum")`.
    """
    differentiate = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (states, weight, bias))
    total, smoothed, nll = _ProjectedCrossEntropy.apply(  # type: ignore[no-untyped-call]
        states.flatten(0, -2), weight, bias, target.flatten(), smoothing, differentiate
    )
    return Losses(total, smoothed.view_as(target), nll.view_as(target))
