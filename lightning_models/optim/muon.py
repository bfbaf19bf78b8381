"""Muon for weight matrices and AdamW for the rest, as one optimiser, so that one update is one Trainer step."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from lightning_models import kernels

# Keller Jordan's quintic: five rounds bring singular values to between 0.7 and 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
_ADAM_UPDATE_RMS = 0.2


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each of [count, rows, columns] towards one, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _QUINTIC
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.to(kernels.orthogonalisation_dtype(x.device))

    def polynomial(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    if x.dtype != torch.float32 or x.shape[2] < 1.5 * x.shape[1]:
        for _ in range(_ROUNDS):
            x = polynomial(x @ x.mT) @ x
        return x.to(matrices.dtype)
    # A wide matrix is touched only twice: the rounds run on its small Gram matrix. That needs float32.
    gram = x @ x.mT
    product = factor = polynomial(gram)
    for _ in range(_ROUNDS - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return (product @ x).to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum for groups marked `"matrices": True`, and AdamW for the others.

    The update is scaled to Adam's size, so Adam's rates carry over. Unlike `torch.optim.Muon`, this takes
    convolutions, batches matrices of one shape, and avoids bfloat16 where that is slow.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"matrices": False})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if weights:
                    (self._step_matrices if group["matrices"] else self._step_adamw)(weights, group)
        return loss

    def _step_matrices(self, weights: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            by_shape[len(weight), weight.numel() // len(weight)].append(weight)
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        for shape, members in by_shape.items():
            grads, momenta = [one.grad for one in members], [self.state[one]["momentum_buffer"] for one in members]
            torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
            directions = torch._foreach_lerp(grads, momenta, group["momentum"])
            updates = orthogonalise(torch.stack([direction.flatten(1) for direction in directions]))
            shaped = [update.reshape_as(one) for update, one in zip(updates, members, strict=True)]
            torch._foreach_sub_(members, shaped, alpha=group["lr"] * _ADAM_UPDATE_RMS * max(shape) ** 0.5)

    def _step_adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        fused = kernels.has_fused_optimizers(weights[0].device)
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(
                    step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
            if fused:
                state["step"] = state["step"].to(weight.device)
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=fused,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
