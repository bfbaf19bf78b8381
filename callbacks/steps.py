"""What surrounds the training steps of a `BaseModule`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_models.core.framework import (
    BaseFinetuning,
    Callback,
    GradientAccumulationScheduler,
    LightningModule,
    Trainer,
)
from lightning_models.core.loops import (
    callbacks_of,
    ends_update,
    is_logged_step,
    leave_unscaling_to_lightning,
    starts_update,
)
from lightning_models.errors import InputError


def has_one_batch(trainer: Trainer) -> bool:
    """Whether an update is made of a single batch."""
    return trainer.accumulate_grad_batches == trainer.world_size == 1


class TrainingSteps(Callback):
    """Logs what `training_step` returns and the learning rate, and keeps frozen layers as they should be.

    Lightning averages an update's batches. Where the module has used `mean_loss`, they are weighed by their counts.
    """

    def __init__(self) -> None:
        self._loss: Any = 0  # The update's weighted losses so far, on this rank.
        self._count: Any = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trained = {x for optimizer in trainer.optimizers for group in optimizer.param_groups for x in group["params"]}
        is_resumed_thaw = trainer.global_step and callbacks_of(trainer, BaseFinetuning)
        for layer in pl_module.modules():
            weights = list(layer.parameters(recurse=False))
            # On a resume, `BaseFinetuning` restores the groups that it had added, but leaves their layers frozen.
            if is_resumed_thaw and any(x in trained and not x.requires_grad for x in weights):
                BaseFinetuning.make_trainable(layer)
            # A batch norm whose parameters are frozen keeps its statistics too, and trains on them.
            if getattr(layer, "track_running_stats", False) and weights and not any(x.requires_grad for x in weights):
                layer.eval()

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        pl_module.loss_count = None
        for optimizer in trainer.optimizers if pl_module.automatic_optimization else ():
            leave_unscaling_to_lightning(optimizer)  # A batch that gave no loss had no step to do this.
        if starts_update(trainer, batch_idx):
            self._loss = self._count = 0

    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if pl_module.loss_count is not None and pl_module.automatic_optimization and not has_one_batch(trainer):
            self._count, share = self._count + pl_module.loss_count, pl_module.loss_count / pl_module.nominal_count
            loss.register_hook(lambda gradient: (gradient * share).to(gradient.dtype))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is trainer.optimizers[0]:  # Lightning would copy a float to the device, and wait for that.
            rate = torch.full((), float(optimizer.param_groups[0]["lr"]), device=pl_module.device)
            pl_module.log("train/lr", rate, batch_size=1)
        if pl_module.loss_count is None or not isinstance(self._count, Tensor):
            return
        # Lightning divides by the window's full length, in a short last window too, and DDP by the number of ranks.
        batches = trainer.accumulate_grad_batches * trainer.world_size
        scale = pl_module.nominal_count * batches / trainer.strategy.reduce(self._count.clone(), reduce_op="sum")
        for group in optimizer.param_groups:
            if gradients := [weight.grad for weight in group["params"] if weight.grad is not None]:
                torch._foreach_mul_(gradients, scale)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if pl_module.automatic_optimization and (loss := (outputs or {}).get("loss")) is not None:
            self._log(trainer, pl_module, loss.float(), ends_update(trainer, batch_idx))
        # With `prog_bar=True`, Lightning would wait for the device at every step.
        is_shown = trainer.progress_bar_callback and (is_logged_step(trainer) or trainer.global_step == 1)
        if is_shown and (logged := trainer.callback_metrics.get("train/loss")) is not None:
            trainer.progress_bar_metrics["train/loss"] = float(logged)

    def _log(self, trainer: Trainer, module: Any, loss: Tensor, is_last: bool) -> None:
        if not has_one_batch(trainer):
            weight = torch.ones_like(loss) if module.loss_count is None else module.loss_count
            self._loss = self._loss + torch.stack([loss * trainer.accumulate_grad_batches * weight, weight])
            if not is_last:
                return
            loss = torch.div(*trainer.strategy.reduce(self._loss, reduce_op="sum"))
        module.log("train/loss", loss / module.loss_unit, batch_size=1)


class AccumulationByEpoch(GradientAccumulationScheduler):
    """The batches in an update for each epoch, the last count repeating. The Trainer is left fit for another run."""

    def __init__(self, counts: Sequence[int]) -> None:
        if not all(isinstance(count, int) and count >= 1 for count in counts):
            raise InputError(f"update_freq must be whole numbers from 1 up, one for each epoch, not {list(counts)}.")
        super().__init__(dict(enumerate(counts)))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.accumulate_grad_batches != 1:
            raise InputError(
                "Give --trainer.accumulate_grad_batches or --model.update_freq, not both. Set the first to 1, or the "
                "second to []."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.accumulate_grad_batches = 1
