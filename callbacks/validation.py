"""Leaving a validation at a stop signal, and making up for it when the run goes on."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_models.callbacks.resume import ExactResume
from lightning_models.callbacks.signals import SafeStop
from lightning_models.callbacks.starting import StartingScore
from lightning_models.core import loops
from lightning_models.core.distributed import from_all_ranks, largest_over_ranks
from lightning_models.core.framework import (
    Callback,
    LightningModule,
    StochasticWeightAveraging,
    Trainer,
    WeightAveraging,
)


def _witness(module: LightningModule) -> Tensor:
    """It differs for other weights."""
    return torch.stack([weight.detach().sum().float() for weight in module.parameters()] or [torch.zeros(())])


def _swap_averages(trainer: Trainer, module: LightningModule) -> None:
    """Ours swaps in the one of these hooks, and Lightning's in the other."""
    for averaging in loops.callbacks_of(trainer, WeightAveraging):
        averaging.on_validation_epoch_end(trainer, module)
        averaging.on_validation_end(trainer, module)


class StopWithinValidation(Callback):
    """Between two batches of a validation, the ranks agree on a signal, save the training weights, and exit.

    It goes before the callbacks that swap weights. If one that it does not know has done so, the validation runs on.
    """

    def __init__(self, resume: ExactResume, stop: SafeStop, start: StartingScore) -> None:
        self._resume, self._stop, self._start, self._weights = resume, stop, start, torch.zeros(())
        self._shared_batches: list[float] = []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._shared_batches = []
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        # SWA ends with its average in place, and half an update has moved batch norms' statistics.
        if not loops.callbacks_of(trainer, StochasticWeightAveraging) and self._resume.is_between_updates(trainer):
            self._weights = _witness(pl_module)
            counts = zip(*from_all_ranks(list(trainer.num_val_batches)), strict=True)
            # A rank must not wait at a batch that another lacks.
            self._shared_batches = [0 if len(own) > 1 and math.inf in own else min(own) for own in counts]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        is_shared = bool(self._shared_batches) and batch_idx < self._shared_batches[dataloader_idx]
        if is_shared and (number := self._stop.agree(trainer)[0]):
            _swap_averages(trainer, pl_module)
            if not largest_over_ranks(not torch.equal(_witness(pl_module), self._weights))[0]:
                if not self._start.is_due:  # That one comes again by itself.
                    self._resume.owe_validation()
                self._stop.stop(trainer, number)
            _swap_averages(trainer, pl_module)
            self._shared_batches = []


class OwedValidation(Callback):
    """Runs the validation that a signal cut short. It goes last, so that the other callbacks have started."""

    def __init__(self, resume: ExactResume) -> None:
        self._resume = resume
        resume.repays_validation = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._resume.repay_validation(trainer)
