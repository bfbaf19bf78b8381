"""Noticing that training has left the finite numbers."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_models.errors import TrainingDivergedError

_MAX_SKIPPED_UPDATES = 40  # A dynamic loss scale has halved to nothing by then.


class DivergenceWatch:
    """Tracks non-finite losses and skipped fp16 updates, without making the host wait for the device."""

    def __init__(self, trainer: Trainer) -> None:
        self.bad_loss: Tensor = torch.zeros((), dtype=torch.bool, device=trainer.strategy.root_device)
        self.skipped = 0
        """How many updates in a row the loss scaler has skipped, for any optimiser."""
        self._step, self._stepped = trainer.global_step, set[int]()
        self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in trainer.optimizers]

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._stepped.add(id(optimizer))

    def observe(self, trainer: Trainer, outputs: Any) -> None:
        """Call after every batch."""
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor):
            self.bad_loss = self.bad_loss | ~loss.detach().isfinite().all()
        if trainer.global_step != self._step and getattr(trainer.precision_plugin, "scaler", None) is not None:
            self.skipped = 0 if len(self._stepped) == len(self._hooks) else self.skipped + 1
            self._step, self._stepped = trainer.global_step, set()

    def error(self, bad_loss: bool, step: int, last: Path, saved_step: int) -> TrainingDivergedError | None:
        """Why training must stop, if it must. `bad_loss` is any rank's."""
        if not bad_loss and self.skipped < _MAX_SKIPPED_UPDATES:
            return None
        kept = f"{last} is whole, at step {saved_step}." if last.exists() else "Nothing was saved."
        if bad_loss:
            return TrainingDivergedError(
                f"The loss is not finite at step {step}, so training stopped. {kept} "
                "Lower the learning rate or set --trainer.gradient_clip_val, and run the command again."
            )
        return TrainingDivergedError(
            f"{self.skipped} updates in a row overflowed in fp16, so training stopped at step {step}. {kept} "
            "Use --trainer.precision bf16-mixed or 32, and run the command again."
        )

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
