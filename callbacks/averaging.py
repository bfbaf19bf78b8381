"""Averaging the weights over training."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from lightning_models.checkpoints.format import TRAINING_WEIGHTS
from lightning_models.core.framework import LightningModule, Trainer, WeightAveraging
from lightning_models.core.settings import check_choices, check_range
from lightning_models.errors import InputError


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


class ResumableWeightAveraging(WeightAveraging):
    """Lightning's overwrites the trained weights before the last save, so that a run cannot go on.

    It also copies the model before a checkpoint has built the network, and swaps too briefly for the module's hooks.
    """

    def __init__(self, settings: AveragingSettings) -> None:
        super().__init__()
        self.settings = settings
        self._stored: dict[str, Any] = {}

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        since_start = -1 if step_idx is None else step_idx + 1 - self.settings.start_step
        return since_start >= 0 and since_start % self.settings.every_n_steps == 0

    @property
    def _snapshots(self) -> int:
        return 0 if self._average_model is None else int(self._average_model.n_averaged)

    @torch.no_grad()
    def _blend(self, averages: Any, weights: Any, _: Tensor | int) -> None:
        share = max(1 / (self._snapshots + 1), 1 - self.settings.decay if self.settings.mode == "ema" else 0)
        if averages[0].is_floating_point():
            torch._foreach_lerp_(averages, weights, share)
        else:
            torch._foreach_copy_(averages, weights)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._average_model, self._stored = None, {}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"Under {trainer.precision} an average soon stands still, since its steps round away. Use mixed "
                "precision, or set averaging.mode to none."
            )
        self._average_model = AveragedModel(pl_module, multi_avg_fn=self._blend, use_buffers=True)
        if self._stored:
            self._average_model.module.load_state_dict(self._stored.pop("state_dict"), strict=False)
            self._average_model.n_averaged.fill_(self._stored.pop("averaged_snapshots"))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._latest_update_step = trainer.global_step

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._snapshots:
            self._swap_models(pl_module)

    on_validation_end = on_validation_start

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._snapshots:
            self._copy_average_to_current(pl_module)
        self._average_model = None

    def _leave_weights(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The hooks above do the work of these."""

    on_validation_epoch_start = on_validation_epoch_end = on_train_end = _leave_weights

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average_model is not None and self._snapshots:
            checkpoint[TRAINING_WEIGHTS], checkpoint["averaged_snapshots"] = checkpoint["state_dict"], self._snapshots
            checkpoint["state_dict"] = self._average_model.module.state_dict()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if TRAINING_WEIGHTS in checkpoint and trainer.state.fn == "fit":
            self._stored = {name: checkpoint[name] for name in ("state_dict", "averaged_snapshots")}
