"""Gradient accumulation that weighs every token or frame alike, over micro-batches and ranks."""

import torch
from pytorch_lightning import Trainer
from torch import Tensor

# Stands in for the update's count until that is known, and keeps fp16 gradients in their usual range.
_NOMINAL_COUNT = 4096


class CountWeighting:
    """Lightning averages per-batch means. This turns its result into the summed loss over the summed count."""

    def __init__(self) -> None:
        self._totals: Tensor | None = None  # The update's loss and count so far, on this rank.

    def reset(self) -> None:
        self._totals = None

    def add(self, summed_loss: Tensor, count: Tensor) -> Tensor:
        """Note a micro-batch, and return what `training_step` should return for it."""
        totals = torch.stack([summed_loss.detach().float(), count.float()])
        self._totals = totals if self._totals is None else self._totals + totals
        return summed_loss / _NOMINAL_COUNT

    def finish(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> Tensor | None:
        """Rescale the gradients, before clipping, and return the update's mean loss."""
        if self._totals is None:
            return None
        loss, count = trainer.strategy.reduce(self._totals, reduce_op="sum")
        self.reset()
        # Lightning divides by the window's full length, in a short last window too, and DDP by the number of ranks.
        scale = _NOMINAL_COUNT * trainer.accumulate_grad_batches * trainer.world_size / count
        for group in optimizer.param_groups:
            if gradients := [weight.grad for weight in group["params"] if weight.grad is not None]:
                torch._foreach_mul_(gradients, scale)
        mean: Tensor = loss / count
        return mean
