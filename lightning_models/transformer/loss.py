"""The output projection and label-smoothed cross-entropy in one pass, keeping no logits for the backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.transformer.vocabulary import PAD


class Losses(NamedTuple):
    """In nats, and zero at padding. Only `total` has a gradient."""

    total: Tensor  # The sum of `smoothed`.
    smoothed: Tensor  # [batch, length]
    nll: Tensor  # [batch, length]


class _ProjectedCrossEntropy(torch.autograd.Function):
    """Works through the tokens in chunks, and takes each chunk's gradient while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, target: Tensor, smoothing: float, differentiate: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype, ids = kernels.compute_dtype(states), len(weight)
        exact = torch.promote_types(dtype, torch.float32)
        real = (target != PAD)[:, None]
        nll, uniform = (states.new_empty((len(states), 1), dtype=exact) for _ in range(2))
        states_grad = torch.empty_like(states) if differentiate else states
        weight_grad = torch.zeros_like(weight) if differentiate else weight
        with torch.autocast(states.device.type, enabled=False):
            # Zeroed states keep padding out of the weight's gradient, with no host synchronisation.
            inputs, matrix = (states * real).to(dtype), weight.to(dtype)
            size = max(kernels.scratch_elements(states.device) // ids, 128)
            for start in range(0, len(states), size):
                rows = slice(start, start + size)
                wanted = target[rows, None]
                log_probs = kernels.linear(inputs[rows], matrix).log_softmax(1, dtype=exact)  # [chunk, ids]
                nll[rows], uniform[rows] = -log_probs.gather(1, wanted), -log_probs.mean(1, keepdim=True)
                if differentiate:
                    grad = log_probs.exp_().sub_(smoothing / ids)
                    grad = grad.scatter_(1, wanted, grad.gather(1, wanted) - (1 - smoothing)).to(dtype)
                    states_grad[rows] = kernels.linear(grad, matrix.T) * real[rows]
                    kernels.add_product_(weight_grad, grad.T, inputs[rows])
        ctx.save_for_backward(states_grad, weight_grad)
        smoothed, nll = nll.lerp(uniform, smoothing) * real, nll * real
        ctx.mark_non_differentiable(smoothed, nll)
        return smoothed.sum(), smoothed, nll

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        states_grad, weight_grad = ctx.saved_tensors
        return states_grad * grad, weight_grad * grad, None, None, None


def projected_cross_entropy(states: Tensor, weight: Tensor, target: Tensor, smoothing: float) -> Losses:
    """The losses of `states` [batch, length, dim], projected by `weight` [ids, dim], against `target` [batch, length].

    The total is `F.cross_entropy(logits, target, ignore_index=PAD, label_smoothing=smoothing, reduction="sum")`.
    """
    differentiate = torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad)
    total, smoothed, nll = _ProjectedCrossEntropy.apply(  # type: ignore[no-untyped-call]
        states.flatten(0, -2), weight, target.flatten(), smoothing, differentiate
    )
    return Losses(total, smoothed.view_as(target), nll.view_as(target))
