"""Progress bars that count updates over the whole run."""

import math
from typing import Any

from lightning_models.core.framework import LightningModule, TQDMProgressBar, Trainer
from lightning_models.core.loops import total_steps
from lightning_models.core.reporting import progress_bar


class StepProgressBar(TQDMProgressBar):
    """Lightning's bars count one epoch's batches, and are redrawn on standard output, where predictions may go."""

    def _bar(self, description: str, total: float | None = None, unit: str = "batches", **options: Any) -> Any:
        return progress_bar(description, total, unit, disable=self.is_disabled, **options)

    def init_train_tqdm(self) -> Any:
        total, done = total_steps(self.trainer), self.trainer.global_step
        return self._bar("Training", total if total < math.inf else None, "steps", initial=done, smoothing=0.05)

    def init_sanity_tqdm(self) -> Any:
        return self._bar("Validating", sum(self.trainer.num_sanity_val_batches))

    def init_validation_tqdm(self) -> Any:
        return self._bar("Validating", sum(self.trainer.num_val_batches))

    def init_test_tqdm(self) -> Any:
        return self._bar("Testing", sum(self.trainer.num_test_batches))

    def init_predict_tqdm(self) -> Any:
        total = sum(self.trainer.num_predict_batches)  # A stream has no end, and may be someone who is typing.
        return self._bar("Predicting", total) if total < math.inf else progress_bar("", None, "", disable=True)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {"epoch": trainer.current_epoch, **trainer.progress_bar_metrics}

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        bar = self.train_progress_bar
        if self.is_enabled and trainer.global_step > bar.n:
            bar.set_postfix(self.get_metrics(trainer, pl_module), refresh=False)
            bar.update(trainer.global_step - bar.n)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.val_progress_bar.update()

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self.test_progress_bar.update()

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        self.predict_progress_bar.update()

    def _keep_bar(self, *_: Any, **__: Any) -> None:
        """Lightning would start it afresh here, or redraw it."""

    on_train_epoch_start = on_train_epoch_end = _keep_bar
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _keep_bar

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.val_progress_bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        for bar in (
            self._val_progress_bar,
            self._train_progress_bar,
            self._test_progress_bar,
            self._predict_progress_bar,
        ):
            if bar is not None:
                bar.close()
