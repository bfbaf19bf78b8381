"""Gradient accumulation that weighs every token or frame alike, over micro-batches and ranks."""

import torch
from pytorch_lightning import Trainer
from torch import Tensor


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
