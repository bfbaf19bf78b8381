"""Stopping on a target score, on patience, or at a minimum learning rate."""

from dataclasses import dataclass
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer

from lightning_models.reporting import say
from lightning_models.settings import check_range
from lightning_models.training.module import BaseModule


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


class Stopping(Callback):
    """Also has the last step validated, so that `best.ckpt` has seen the end of the run.

    Lightning's `EarlyStopping` trains on when a stopped run is resumed, and restores its old patience over a new one.
    """

    def __init__(self, settings: StoppingSettings) -> None:
        self.settings = settings
        self.reason: str | None = None
        self._monitor, self._misses = "", 0
        self._best: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.reason = None
        if (monitor := cast(BaseModule[Any], pl_module).monitor) != self._monitor:
            self._monitor, self._best, self._misses = monitor, None, 0
        self._decide(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        position, epochs = cast(BaseModule[Any], pl_module).position, trainer.max_epochs
        # Lightning validates before it heeds this flag, but not when it merely reaches a limit.
        trainer.should_stop |= 0 <= trainer.max_steps <= position.step or 0 <= (epochs or -1) <= position.epoch
        self._decide(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        model = cast(BaseModule[Any], pl_module)
        score = model.evaluations["val"].scores[model.monitor.removeprefix("val/")]
        if self._best is None or _sign(model) * score > _sign(model) * self._best:
            self._best, self._misses = score, 0
        else:
            self._misses += 1
        self._decide(trainer, model)

    def _decide(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.reason is None and (reason := self._find_reason(trainer, cast(BaseModule[Any], pl_module))):
            self.reason, trainer.should_stop = reason, True
            say(f"Stopping at step {trainer.global_step}: {reason}.")

    def _find_reason(self, trainer: Trainer, model: BaseModule[Any]) -> str | None:
        target, patience, min_lr = self.settings.target, self.settings.patience, self.settings.min_lr
        if target is not None and self._best is not None and _sign(model) * self._best >= _sign(model) * target:
            return f"{model.monitor} has reached the target of {target:g}"
        if patience is not None and self._misses >= patience:
            return f"{model.monitor} has not improved in {self._misses} validations"
        is_warm = trainer.global_step >= max(model.schedule_settings.warmup_steps, 1)
        if min_lr is not None and is_warm and model.current_learning_rate() < min_lr:
            return f"the learning rate is below {min_lr:g}"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitor, "best": self._best, "misses": self._misses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._monitor, self._best, self._misses = state_dict["monitor"], state_dict["best"], state_dict["misses"]


def _sign(model: BaseModule[Any]) -> int:
    return 1 if model.monitor_mode == "max" else -1
