"""The score that a run's later ones compete with."""

import math
from typing import Any

from lightning_models.callbacks.checkpoints import BestCheckpoint
from lightning_models.callbacks.resume import ExactResume
from lightning_models.callbacks.schedules import schedules_of
from lightning_models.callbacks.scores import ScoreHistory, monitor_of
from lightning_models.callbacks.stopping import Stopping
from lightning_models.core import loops
from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.core.reporting import say
from lightning_models.core.settings import flatten, storable


def _measure(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """What decides a validation's score, besides the weights."""
    if not trainer.enable_validation:
        return {}
    usage = {name: module.hparams.get(name) for name in getattr(module, "usage_settings", ())}
    return flatten(storable(usage), "model.") | {
        "the validation data": getattr(getattr(trainer, "datamodule", None), "validation_fingerprint", None),
        "the monitor": repr(monitor_of(module)),
        "limit_val_batches": repr(trainer.limit_val_batches),  # 1 is one batch, and 1.0 is all.
    }


class StartingScore(Callback):
    """Validates before the first step, so that the weights that a run has by then can stay the best.

    That is for a module that `is_fine_tuned`, and for a run whose earlier scores no longer compare with those to come.
    """

    def __init__(self, resume: ExactResume) -> None:
        self._resume, self._measure = resume, dict[str, Any]()
        self.is_due = self._is_outdated = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        now = _measure(trainer, pl_module)
        changed = ["the training data"] * self._resume.has_new_data
        changed += [name for name, value in now.items() if self._measure.get(name, value) != value]
        self._measure |= now
        if changed:
            say(f"The best score is measured afresh, since this has changed: {', '.join(changed)}.")
            for keeper in loops.callbacks_of(trainer, (BestCheckpoint, ScoreHistory, Stopping)):
                keeper.forget(trainer)
        self._is_outdated = self.is_due = self.is_due or bool(changed)
        if self.is_due:
            self._resume.enter_loop(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for schedule in schedules_of(trainer) if self._is_outdated else ():
            schedule.plateau.best_loss, schedule.plateau.misses = math.inf, 0
        self.is_due |= trainer.global_step == 0 and getattr(pl_module, "is_fine_tuned", False)
        if self.is_due:
            loops.validate_now(trainer)
            self.is_due = False

    def state_dict(self) -> dict[str, Any]:
        return {"measure": self._measure, "is_due": self.is_due}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._measure, self.is_due = state_dict["measure"], state_dict["is_due"]
