"""Stopping on a target score, on patience, or at a minimum learning rate."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch

from lightning_models.callbacks.schedules import schedules_of
from lightning_models.core.framework import EarlyStopping, LightningModule, Timer, Trainer
from lightning_models.core.loops import callbacks_of, ends_epoch
from lightning_models.core.reporting import say
from lightning_models.core.settings import check_range
from lightning_models.errors import InputError


@dataclass(frozen=True)
class StoppingSettings:
    """Reasons to stop before the Trainer's limits. Scores are the model's `monitor`, on the first validation set.

    Args:
        target: Stop once the score is this good.
        patience: Stop after this many validations in a row without a better score.
        min_lr: Stop once the learning rate, after its warm-up, is below this.
    """

    target: float | None = None
    patience: int | None = None
    min_lr: float | None = None

    def __post_init__(self) -> None:
        check_range(self, "patience", low=1)
        check_range(self, "min_lr", low=0)


def _spent_timers(trainer: Trainer) -> list[Timer]:
    return [
        timer for timer in callbacks_of(trainer, Timer) if (left := timer.time_remaining()) is not None and left <= 0
    ]


class Stopping(EarlyStopping):
    """Lightning's trains on when a stopped run is resumed, and restores its old patience over a new one.

    This also has the last step validated, so that `best.ckpt` has seen the end of the run.
    """

    def __init__(self, settings: StoppingSettings, monitor: str | None, mode: str) -> None:
        if monitor is None and (settings.target is not None or settings.patience is not None):
            raise InputError(
                "stopping.target and stopping.patience need a score. Give the module the attributes `monitor`, the "
                'name of a score that it logs, and `monitor_mode`, "min" or "max".'
            )
        patience = settings.patience or sys.maxsize
        checks: dict[str, Any] = {"strict": False, "check_finite": False, "check_on_train_epoch_end": False}
        super().__init__(monitor or "", patience=patience, mode=mode, **checks)
        self.settings = settings
        self.reason: str | None = None

    @property
    def state_key(self) -> str:
        return "Stopping"

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning's clock runs on over interruptions. Once it has ended a run, the next `fit` gets the time anew."""
        self.reason = None
        for timer in _spent_timers(trainer):
            timer.load_state_dict({})

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._decide(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        ends_last_epoch = ends_epoch(trainer, batch_idx) and trainer.current_epoch + 1 == trainer.max_epochs
        # Lightning validates before it heeds this flag, but not when it merely reaches a limit.
        trainer.should_stop |= 0 <= trainer.max_steps <= trainer.global_step or ends_last_epoch
        self._decide(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A fine-tune often dips at first, so its starting score does not count against its patience.
        if trainer.state.fn == "fit" and not trainer.sanity_checking and trainer.global_step:
            super().on_validation_end(trainer, pl_module)
            self._decide(trainer)

    def _evaluate_stopping_criteria(self, current: torch.Tensor) -> tuple[bool, str | None]:
        return super()._evaluate_stopping_criteria(current.cpu())  # A restored score is in float64, which devices lack.

    def forget(self, trainer: Trainer) -> None:
        self.best_score, self.wait_count = torch.tensor(-math.inf if self.mode == "max" else math.inf), 0

    def ending(self, trainer: Trainer) -> tuple[str, str]:
        """Why the run has ended, and how to go on."""
        stock = [one.stopping_reason_message for one in trainer.early_stopping_callbacks if one is not self]
        if reason := self.reason or next(filter(None, stock), None):
            return reason.rstrip("."), "change that stopping rule"
        counts = {"max_steps": trainer.global_step, "max_epochs": trainer.current_epoch}
        for name, count in counts.items():
            if 0 <= (limit := getattr(trainer, name)) <= count:
                return f"{name} ({limit:,}) is reached", f"raise --trainer.{name}"
        if _spent_timers(trainer):
            return "max_time is used up", "run the same command, which gets that time again"
        if trainer.should_stop:
            return "the module or a callback has set should_stop", "run the same command"
        return "there is no training batch", "check the data and limit_train_batches"

    def _decide(self, trainer: Trainer) -> None:
        if self.reason is None and (reason := self._find_reason(trainer)):
            self.reason, trainer.should_stop = reason, True
            say(f"Stopping at step {trainer.global_step}: {reason}.")

    def _find_reason(self, trainer: Trainer) -> str | None:
        target, min_lr, sign = self.settings.target, self.settings.min_lr, 1 if self.mode == "max" else -1
        if target is not None and sign * float(self.best_score) >= sign * target:
            return f"{self.monitor} has reached the target of {target:g}"
        if self.wait_count >= self.patience:
            return f"{self.monitor} has not improved in {self.wait_count} validations"
        if min_lr is None:
            return None
        is_warm = trainer.global_step >= max([1, *(one.settings.warmup_steps for one in schedules_of(trainer))])
        is_low = trainer.optimizers[0].param_groups[0]["lr"] < min_lr
        return f"the learning rate is below {min_lr:g}" if is_warm and is_low else None

    def state_dict(self) -> dict[str, Any]:
        best = float(self.best_score)
        return {"monitor": self.monitor, "best": best if math.isfinite(best) else None, "misses": self.wait_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["monitor"] == self.monitor and state_dict["best"] is not None:
            self.best_score, self.wait_count = (
                torch.tensor(state_dict["best"], dtype=torch.float64),
                state_dict["misses"],
            )
