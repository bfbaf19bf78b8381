"""Gradient accumulation that may change by epoch, and weighs every token or frame alike over batches and ranks."""

import math
from collections.abc import Sequence

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_models.errors import InputError


class AccumulationByEpoch:
    """The batches in an update for each epoch, the last count repeating. With no counts, the Trainer's stands.

    Lightning's `GradientAccumulationScheduler` misses the first epoch of a run that resumes in the middle of it.
    """

    def __init__(self, counts: Sequence[int] = ()) -> None:
        self.counts, self._is_applied = list(counts), False
        if not all(isinstance(count, int) and count >= 1 for count in self.counts):
            raise InputError(f"update_freq must be whole numbers from 1 up, one for each epoch, not {self.counts}.")

    def apply(self, trainer: Trainer, epoch: int) -> None:
        if not self.counts:
            return
        if not self._is_applied and trainer.accumulate_grad_batches != 1:
            raise InputError(
                "Give --trainer.accumulate_grad_batches or --model.update_freq, not both. Set the first to 1, or the "
                "second to []."
            )
        trainer.accumulate_grad_batches, self._is_applied = self.counts[min(epoch, len(self.counts) - 1)], True

    def withdraw(self, trainer: Trainer) -> None:
        if self._is_applied:
            trainer.accumulate_grad_batches, self._is_applied = 1, False

    def total_steps(self, trainer: Trainer) -> float:
        """The number of updates in the whole run."""
        estimate, epochs, batches = trainer.estimated_stepping_batches, trainer.max_epochs, trainer.num_training_batches
        if not self.counts or epochs is None or epochs < 1 or batches == math.inf:
            return estimate
        first = [math.ceil(batches / count) for count in self.counts[:epochs]]
        steps = sum(first) + first[-1] * (epochs - len(first))
        return steps if trainer.max_steps < 0 else min(steps, trainer.max_steps)


class CountWeighting:
    """Lightning averages per-batch means. This turns its result into the summed loss over the summed count."""

    def __init__(self) -> None:
        self._totals: Tensor | None = None  # The update's loss and count so far, on this rank.
        self._nominal = 1.0

    def reset(self) -> None:
        self._totals = None

    def add(self, trainer: Trainer, summed_loss: Tensor, count: Tensor | int, nominal: float) -> Tensor:
        """Note a micro-batch, and return what `training_step` should return for it."""
        if not isinstance(count, Tensor):
            count = summed_loss.new_full((), count, dtype=torch.float32)
        totals = torch.stack([summed_loss.detach().float(), count.float()])
        self._totals = totals if self._totals is None else self._totals + totals
        self._nominal = nominal
        return summed_loss / (totals[1] if _has_one_batch(trainer) else nominal)

    def finish(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> Tensor | None:
        """Rescale the gradients, before clipping, and return the update's mean loss."""
        if self._totals is None:
            return None
        loss, count = trainer.strategy.reduce(self._totals, reduce_op="sum")
        self.reset()
        mean: Tensor = loss / count
        if _has_one_batch(trainer):
            return mean
        # Lightning divides by the window's full length, in a short last window too, and DDP by the number of ranks.
        scale = self._nominal * trainer.accumulate_grad_batches * trainer.world_size / count
        for group in optimizer.param_groups:
            if gradients := [weight.grad for weight in group["params"] if weight.grad is not None]:
                torch._foreach_mul_(gradients, scale)
        return mean


def _has_one_batch(trainer: Trainer) -> bool:
    return trainer.accumulate_grad_batches == trainer.world_size == 1
