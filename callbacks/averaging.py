"""Averaging the weights over training."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_models.settings import check_choices, check_range
from lightning_models.training.module import AVERAGED_WEIGHTS, TRAINING_WEIGHTS


@dataclass(frozen=True)
class AveragingSettings:
    """The average is what validation scores, what checkpoints give, and what the model holds after `fit`.

    Args:
        mode: `ema` is an exponential average, and `mean` weighs all snapshots alike.
        decay: For `ema`, the old average's share at each snapshot. Until it is reached, the mean is taken.
        start_step: The number of updates before the first snapshot.
        every_n_steps: The number of updates between snapshots.
    """

    mode: Literal["none", "ema", "mean"] = "none"
    decay: float = 0.999
    start_step: int = 0
    every_n_steps: int = 1

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "decay", low=0, below=1)
        check_range(self, "start_step", low=0)
        check_range(self, "every_n_steps", low=1)


def _weights(model: LightningModule) -> dict[str, Tensor]:
    """The floating-point parameters and buffers, each tied one once."""
    first_names = {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    state = model.state_dict()
    return {name: state[name] for name in first_names.values() if state[name].is_floating_point()}


class WeightAverage(Callback):
    """Lightning's `WeightAveraging` overwrites the trained weights before the last save, so runs cannot go on."""

    def __init__(self, settings: AveragingSettings) -> None:
        self.settings = settings
        self._average: dict[str, Tensor] = {}
        self._snapshots = self._step = 0
        self._is_training = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_training = True
        self._average = {name: tensor.to(pl_module.device) for name, tensor in self._average.items()}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        is_update, self._step = trainer.global_step != self._step, trainer.global_step
        since_start = self._step - self.settings.start_step
        if not is_update or since_start < 0 or since_start % self.settings.every_n_steps:
            return
        weights = _weights(pl_module)
        self._snapshots += 1
        if not self._average:
            self._average = {name: tensor.clone() for name, tensor in weights.items()}
            return
        share = max(1 / self._snapshots, 1 - self.settings.decay if self.settings.mode == "ema" else 0)
        torch._foreach_lerp_([self._average[name] for name in weights], list(weights.values()), share)

    def _swap(self, model: LightningModule) -> None:
        if self._is_training and self._average:
            for name, tensor in _weights(model).items():
                held = tensor.clone()
                tensor.copy_(self._average[name])
                self._average[name] = held

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._average:
            for name, tensor in _weights(pl_module).items():
                tensor.copy_(self._average[name])
        self._is_training = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_training and self._average:
            live = pl_module.state_dict(keep_vars=True)
            averages = {id(live[name]): tensor for name, tensor in self._average.items()}
            checkpoint[TRAINING_WEIGHTS] = state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {name: averages.get(id(live[name]), tensor) for name, tensor in state.items()}
            checkpoint["averaged_snapshots"] = self._snapshots

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint.get(AVERAGED_WEIGHTS)
        self._average = {name: stored[name].clone() for name in _weights(pl_module)} if stored else {}
        self._snapshots = checkpoint["averaged_snapshots"] if stored else 0
