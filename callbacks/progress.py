"""Progress bars that count updates over the whole run."""

import math
from typing import Any, cast

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from tqdm import tqdm

from lightning_models.reporting import progress_bar
from lightning_models.training.module import BaseModule


class StepProgressBar(ProgressBar):
    """Lightning's bars count one epoch's batches and write to standard output, where predictions may be going."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._loss: dict[str, float] = {}
        self._bars: list[tqdm[Any]] = []  # Training's, and above it that of a validation.

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def _open(self, description: str, total: float, unit: str, **options: Any) -> None:
        shown = total if 0 <= total < math.inf else None
        self._bars.append(progress_bar(description, shown, unit, disable=not self._enabled, **options))

    def _close(self, *_: Any, **__: Any) -> None:
        self._bars.pop().close()

    def _advance(self, *_: Any, **__: Any) -> None:
        self._bars[-1].update()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = cast(BaseModule[Any], pl_module).accumulation.total_steps(trainer)
        self._open("Training", total, "steps", initial=trainer.global_step, smoothing=0.05)

    def fetch_loss(self, trainer: Trainer) -> dict[str, float]:
        """Anew only at logged steps, since that waits for the device."""
        interval, loss = trainer.log_every_n_steps, trainer.callback_metrics.get("train/loss")  # type: ignore[attr-defined]
        if loss is not None and (not self._loss or (interval and trainer.global_step % interval == 0)):
            self._loss = {"train/loss": float(loss)}
        return self._loss

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        bar = self._bars[-1]
        if self._enabled and trainer.global_step > bar.n:
            shown = {"epoch": trainer.current_epoch, **self.fetch_loss(trainer), **trainer.progress_bar_metrics}
            bar.set_postfix(shown, refresh=False)
            bar.update(trainer.global_step - bar.n)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._open("Validating", sum(batches), "batches")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("Testing", sum(trainer.num_test_batches), "batches")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("Predicting", sum(trainer.num_predict_batches), "batches")

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _advance
    on_train_end = on_validation_end = on_test_end = on_predict_end = _close

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        while self._bars:
            self._close()
