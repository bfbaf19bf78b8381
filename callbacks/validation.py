"""The validations that Lightning's schedule does not have, and leaving one at a stop signal."""

import math
from typing import Any

from lightning_models.callbacks.checkpoints import BestCheckpoint
from lightning_models.callbacks.resume import ExactResume
from lightning_models.callbacks.schedules import schedules_of
from lightning_models.callbacks.scores import Scores, monitor_of
from lightning_models.callbacks.signals import SafeStop
from lightning_models.callbacks.stopping import Stopping
from lightning_models.core import loops
from lightning_models.core.distributed import from_all_ranks, largest_over_ranks
from lightning_models.core.framework import (
    Callback,
    LightningModule,
    StochasticWeightAveraging,
    Trainer,
    WeightAveraging,
)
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


def _swap_averages(trainer: Trainer, module: LightningModule) -> None:
    """Ours swaps in the one of these hooks, and Lightning's in the other."""
    for averaging in loops.callbacks_of(trainer, WeightAveraging):
        averaging.on_validation_epoch_end(trainer, module)
        averaging.on_validation_end(trainer, module)


class ExtraValidations(Callback):
    """Validates as training starts, where a score is missing. It follows the other callbacks, so that they are ready.

    A module that `is_fine_tuned` is scored, so that its weights can stay the best. So is a run whose earlier scores no
    longer compare with those to come. A validation that a signal has cut short is made up for: between two of its
    batches the ranks agree on the signal, save the training weights, and exit.
    """

    def __init__(self, resume: ExactResume, stop: SafeStop) -> None:
        self._resume, self._stop, self._measure = resume, stop, dict[str, Any]()
        self._is_due = self._is_outdated = False
        self._shared_batches: list[float] = []
        resume.repays_validation = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        now = _measure(trainer, pl_module)
        changed = ["the training data"] * self._resume.has_new_data
        changed += [name for name, value in now.items() if self._measure.get(name, value) != value]
        self._measure |= now
        if changed:
            say(f"The best score is measured afresh, since this has changed: {', '.join(changed)}.")
            for keeper in loops.callbacks_of(trainer, (BestCheckpoint, Scores, Stopping)):
                keeper.forget(trainer)
        self._is_outdated = self._is_due = self._is_due or bool(changed)
        if self._is_due:
            self._resume.enter_loop(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for schedule in schedules_of(trainer) if self._is_outdated else ():
            schedule.plateau.best_loss, schedule.plateau.misses = math.inf, 0
        self._is_due |= trainer.global_step == 0 and getattr(pl_module, "is_fine_tuned", False)
        if self._is_due:
            loops.validate_now(trainer)
            self._is_due = False
        self._resume.repay_validation(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"measure": self._measure, "is_due": self._is_due}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._measure, self._is_due = state_dict["measure"], state_dict["is_due"]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._shared_batches = []
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        # SWA ends with its average in place, and half an update has moved batch norms' statistics.
        if not loops.callbacks_of(trainer, StochasticWeightAveraging) and self._resume.is_between_updates(trainer):
            counts = zip(*from_all_ranks(list(trainer.num_val_batches)), strict=True)
            # A rank must not wait at a batch that another lacks.
            self._shared_batches = [0 if len(own) > 1 and math.inf in own else min(own) for own in counts]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        is_shared = bool(self._shared_batches) and batch_idx < self._shared_batches[dataloader_idx]
        if is_shared and (number := self._stop.agree(trainer)[0]):
            _swap_averages(trainer, pl_module)
            # If a callback that we do not know has swapped the weights, the validation runs on.
            if not largest_over_ranks(not self._resume.has_training_weights(pl_module))[0]:
                if not self._is_due:  # That one comes again by itself.
                    self._resume.owe_validation()
                self._stop.stop(trainer, number)
            _swap_averages(trainer, pl_module)
            self._shared_batches = []
