"""Noticing that training has left the finite numbers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_models.checkpoints.weights import all_finite
from lightning_models.core.distributed import largest_over_ranks
from lightning_models.core.framework import Trainer
from lightning_models.core.loops import has_loss_scaler
from lightning_models.errors import TrainingDivergedError
from lightning_models.files.remote import Location, is_stored

_NEVER = 2**31 - 1
_MAX_SKIPPED_UPDATES = 40  # A dynamic loss scale has halved to nothing by then.


def check_finite(weights: Iterable[Tensor], step: int) -> None:
    """Before a save. A gradient may spoil the weights while the loss is still finite."""
    if not all_finite(weights):
        raise TrainingDivergedError(
            f"The weights are not finite at step {step}, so they were not saved. "
            "Lower the learning rate or set --trainer.gradient_clip_val, and run the command again."
        )


class SkippedUpdates:
    """Counts the updates in a row that the loss scaler has skipped, for any optimiser."""

    def __init__(self, trainer: Trainer) -> None:
        self.count: Tensor | int = 0
        """It stays on the device where a fused optimiser's flag is."""
        self._step, self._overflows = trainer.global_step, dict[int, Any]()
        self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in trainer.optimizers]

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # A fused optimiser is called anyway, and told to do nothing.
        self._overflows[id(optimizer)] = self._overflows.get(id(optimizer), 1) * getattr(optimizer, "found_inf", 0)

    def observe(self, trainer: Trainer) -> None:
        """Call after every batch."""
        if trainer.global_step != self._step and has_loss_scaler(trainer):
            is_skipped = len(self._overflows) < len(self._hooks) or sum(self._overflows.values()) > 0
            self.count, self._step, self._overflows = (self.count + 1) * is_skipped, trainer.global_step, {}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class DivergenceWatch:
    """Tracks non-finite losses and skipped fp16 updates, without making the host wait for the device."""

    def __init__(self, trainer: Trainer) -> None:
        self.skipped, self._seen = SkippedUpdates(trainer), trainer.global_step
        self._first_bad = torch.full((), _NEVER, dtype=torch.int32, device=trainer.strategy.root_device)

    def observe(self, trainer: Trainer, outputs: Any) -> None:
        """Call after every batch. Under a loss scaler, a loss that overflows only costs its update."""
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor) and not has_loss_scaler(trainer):
            if_bad = self._first_bad.clamp(max=self._seen + 1)
            self._first_bad = self._first_bad.where(loss.detach().isfinite().all(), if_bad)
        self._seen = trainer.global_step
        self.skipped.observe(trainer)

    def check(self, step: int, last: Location, saved_step: int) -> bool:
        """Raise if any rank has diverged, and else tell whether the latest update was made. This waits for the device.

        The ranks must call it together.
        """
        negated, skipped = largest_over_ranks(-int(self._first_bad), int(self.skipped.count))
        if -negated == _NEVER and skipped < _MAX_SKIPPED_UPDATES:
            return not skipped
        kept = f"{last} is whole, at step {saved_step}." if is_stored(last) else "Nothing was saved."
        if -negated != _NEVER:
            raise TrainingDivergedError(
                f"The loss is not finite at step {-negated}, so training stopped. {kept} "
                "Lower the learning rate or set --trainer.gradient_clip_val, and run the command again."
            )
        raise TrainingDivergedError(
            f"{skipped} updates in a row overflowed in fp16, so training stopped at step {step}. {kept} "
            "Use --trainer.precision bf16-mixed or 32, and run the command again."
        )
