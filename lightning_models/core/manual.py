"""Updating one of several networks in a step, which Lightning leaves to the model."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.core.distributed import average_over_ranks_
from lightning_models.core.framework import (
    LearningRateFinder,
    LightningModule,
    LightningOptimizer,
    StochasticWeightAveraging,
    Trainer,
)
from lightning_models.core.loops import callbacks_of, ends_epoch
from lightning_models.errors import InputError


def refuse_trainer_options(trainer: Trainer, accumulation: str, clipping: str) -> None:
    """Lightning refuses these too, but cannot name the model's options that replace them."""
    if trainer.accumulate_grad_batches != 1:
        raise InputError(f"This model does not take --trainer.accumulate_grad_batches. Use {accumulation}.")
    if trainer.gradient_clip_val:
        raise InputError(f"This model does not take --trainer.gradient_clip_val. Use {clipping}.")


def step_schedulers(module: LightningModule, batch_idx: int) -> None:
    """Step each as Lightning would have: after an update or after an epoch, by its `interval` and `frequency`."""
    trainer = module.trainer
    for config in trainer.lr_scheduler_configs:
        count = trainer.global_step if config.interval == "step" else trainer.current_epoch + 1
        if count % config.frequency or not (config.interval == "step" or ends_epoch(trainer, batch_idx)):
            continue
        if not isinstance(config.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            module.lr_scheduler_step(config.scheduler, None)
        elif (score := trainer.callback_metrics.get(getattr(config.scheduler, "monitor", "val/loss"))) is not None:
            module.lr_scheduler_step(config.scheduler, score)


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


def refuse_one_optimizer_tools(trainer: Trainer, averaging: str, rates: str) -> None:
    """Lightning refuses these too, but cannot name what replaces them."""
    if callbacks_of(trainer, StochasticWeightAveraging):
        raise InputError(f"StochasticWeightAveraging serves one optimiser, and this model has two. Use {averaging}.")
    if callbacks_of(trainer, LearningRateFinder):
        raise InputError(
            f"lr_find serves one optimiser, and this model has two. Compare short runs with several {rates}, as "
            "examples/optuna_study.py does."
        )
