"""Updating one of several networks in a step, which Lightning leaves to the model."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.core.optimizer import LightningOptimizer
from torch import Tensor

from lightning_models import kernels
from lightning_models.distributed import average_over_ranks_
from lightning_models.errors import InputError


def refuse_trainer_options(trainer: Trainer, accumulation: str, clipping: str) -> None:
    """Lightning refuses these too, but cannot name the model's options that replace them."""
    if trainer.accumulate_grad_batches != 1:
        raise InputError(f"This model does not take --trainer.accumulate_grad_batches. Use {accumulation}.")
    if trainer.gradient_clip_val:
        raise InputError(f"This model does not take --trainer.gradient_clip_val. Use {clipping}.")


def update(module: LightningModule, optimizer: LightningOptimizer, losses: Iterable[Tensor], *, is_step: bool) -> None:
    """Add up the gradients of `losses`, a generator of one for each micro-batch, and step `optimizer`.

    Only an update that `is_step` advances the Trainer's step. DDP would exchange every network's gradients, so it is
    kept out, and the ranks exchange this optimiser's once.
    """
    strategy, raw = module.trainer.strategy, optimizer.optimizer
    weights = [weight for group in raw.param_groups for weight in group["params"]]
    raw.zero_grad()
    with module.toggled_optimizer(optimizer), getattr(strategy, "block_backward_sync", nullcontext)():
        for loss in losses:
            with kernels.without_autocast(loss):
                module.manual_backward(loss)
    average_over_ranks_([weight.grad for weight in weights if weight.grad is not None])
    with kernels.without_autocast(weights[0]):
        if is_step:
            optimizer.step()
        else:
            strategy.optimizer_step(raw, lambda: None)
    torch.clear_autocast_cache()  # It holds casts of the old weights.
