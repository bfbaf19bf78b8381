"""Noticing that training has left the finite numbers."""

from typing import Any

import torch
from torch import Tensor

from lightning_models.errors import TrainingDivergedError
from lightning_models.framework import Callback, LightningModule, Trainer
from lightning_models.loops import ends_update, has_loss_scaler
from lightning_models.storage.remote import Location, is_stored

_MAX_SKIPPED_UPDATES = 40  # A dynamic loss scale has halved to nothing by then.


class SkippedUpdates:
    """Counts the updates in a row that the loss scaler has skipped, for any optimiser."""

    def __init__(self, trainer: Trainer) -> None:
        self.count = 0
        self._step, self._stepped = trainer.global_step, set[int]()
        self._hooks = [optimizer.register_step_post_hook(self._note_step) for optimizer in trainer.optimizers]

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not getattr(optimizer, "found_inf", False):  # A fused optimiser is called anyway, and told to do nothing.
            self._stepped.add(id(optimizer))

    def observe(self, trainer: Trainer) -> None:
        """Call after every batch."""
        if trainer.global_step != self._step and has_loss_scaler(trainer):
            self.count = 0 if len(self._stepped) == len(self._hooks) else self.count + 1
            self._step, self._stepped = trainer.global_step, set()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class DivergenceWatch:
    """Tracks non-finite losses and skipped fp16 updates, without making the host wait for the device."""

    def __init__(self, trainer: Trainer) -> None:
        self.bad_loss: Tensor = torch.zeros((), dtype=torch.bool, device=trainer.strategy.root_device)
        self.skipped = SkippedUpdates(trainer)

    def observe(self, trainer: Trainer, outputs: Any) -> None:
        """Call after every batch. Under a loss scaler, a loss that overflows only costs its update."""
        loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
        if isinstance(loss, Tensor) and not has_loss_scaler(trainer):
            self.bad_loss = self.bad_loss | ~loss.detach().isfinite().all()
        self.skipped.observe(trainer)

    def error(self, bad_loss: bool, step: int, last: Location, saved_step: int) -> TrainingDivergedError | None:
        """Why training must stop, if it must. `bad_loss` is any rank's."""
        if not bad_loss and self.skipped.count < _MAX_SKIPPED_UPDATES:
            return None
        kept = f"{last} is whole, at step {saved_step}." if is_stored(last) else "Nothing was saved."
        if bad_loss:
            return TrainingDivergedError(
                f"The loss is not finite at step {step}, so training stopped. {kept} "
                "Lower the learning rate or set --trainer.gradient_clip_val, and run the command again."
            )
        return TrainingDivergedError(
            f"{self.skipped.count} updates in a row overflowed in fp16, so training stopped at step {step}. {kept} "
            "Use --trainer.precision bf16-mixed or 32, and run the command again."
        )


class OverflowRecovery(Callback):
    """The loss scaler skips an update that overflowed, but its forward pass has already spoilt running statistics."""

    def __init__(self) -> None:
        self._skipped: SkippedUpdates | None = None
        self._before: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = [buffer.clone() for buffer in _statistics(pl_module)] if has_loss_scaler(trainer) else []
        self._skipped = SkippedUpdates(trainer) if self._before else None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if self._skipped is None or not ends_update(trainer, trainer.fit_loop.batch_idx):
            return
        self._skipped.observe(trainer)
        buffers = _statistics(pl_module)
        for buffer, before in zip(buffers, self._before, strict=True) if self._skipped.count else ():
            buffer.copy_(buffer.where(buffer.isfinite().all(), before))
        torch._foreach_copy_(self._before, buffers)

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._skipped is not None:
            self._skipped.close()
        self._skipped, self._before = None, []

    on_exception = on_train_end


def _statistics(module: LightningModule) -> list[Tensor]:
    return [buffer for buffer in module.buffers() if buffer.is_floating_point()]
