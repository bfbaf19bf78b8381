"""`last.ckpt`, its numbered copies, and `best.ckpt`."""

import shutil
import signal
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Callback, ModelCheckpoint

from lightning_models.callbacks.divergence import MAX_SKIPPED_UPDATES, DivergenceWatch
from lightning_models.errors import RunInterrupted, TrainingDivergedError
from lightning_models.kernels import to_device
from lightning_models.loops import Position, is_dry_run, starts_update
from lightning_models.reporting import say
from lightning_models.settings import check_range
from lightning_models.storage.atomic import atomic_write
from lightning_models.training.module import BaseModule


@dataclass(frozen=True)
class CheckpointSettings:
    """When `last.ckpt` is written, besides after each validation, at a signal and at the end.

    Args:
        every_minutes: The longest time between two saves. Null turns the timer off.
        every_n_steps: Save after every so many updates, and keep a numbered copy.
        every_n_epochs: Save after every so many epochs, and keep a numbered copy.
        keep_last: How many numbered copies are kept; -1 keeps all.
    """

    every_minutes: float | None = 5.0
    every_n_steps: int | None = None
    every_n_epochs: int | None = None
    keep_last: int = 3

    def __post_init__(self) -> None:
        check_range(self, "every_minutes", low=0)
        check_range(self, "every_n_steps", "every_n_epochs", low=1)
        check_range(self, "keep_last", low=-1)

    def wants_copy(self, position: Position) -> bool:
        by_step = self.every_n_steps and position.step % self.every_n_steps == 0
        by_epoch = self.every_n_epochs and position.batch == 0 and position.epoch % self.every_n_epochs == 0
        return bool(by_step or by_epoch)


class BestCheckpoint(ModelCheckpoint):
    """Keeps `best.ckpt`, also after the run folder has moved. Of equal scores, the later one wins."""

    def __init__(self, folder: Path, monitor: str, mode: Literal["min", "max"]) -> None:
        super().__init__(
            folder, "best", monitor, mode=mode, save_on_train_epoch_end=False, enable_version_counter=False
        )
        self.path = folder / "best.ckpt"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
            super().setup(trainer, pl_module, stage)

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        is_tie = current is not None and self.best_model_score is not None and bool(current == self.best_model_score)
        return is_tie or super().check_monitor_top_k(trainer, current)

    def state_dict(self) -> dict[str, Any]:
        return {"best_model_score": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A run continued in a new folder has no best model there yet.
        if (score := state_dict["best_model_score"]) is not None and self.path.exists():
            self.best_model_path = self.kth_best_model_path = str(self.path)
            self.best_model_score = self.kth_value = score
            self.best_k_models = {str(self.path): score}


class LastCheckpoint(Callback):
    """Writes `last.ckpt`, only between updates and after any validation due there, and only while training is sound.

    SIGTERM and Ctrl-C become a flag. The ranks agree on it before the next update, save, and exit.
    """

    def __init__(self, folder: Path, settings: CheckpointSettings) -> None:
        self.folder, self.settings = folder, settings
        self._watch: DivergenceWatch | None = None
        self._signal = 0
        self._saved_step, self._saved_at, self._validated = 0, 0.0, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch, self._signal = DivergenceWatch(trainer), 0
        self._saved_step, self._saved_at, self._validated = trainer.global_step, time.monotonic(), False
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):  # Lightning puts the earlier handlers back at the end.
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: object) -> None:
        if number == self._signal == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self._signal = number

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._watch is not None
        self._watch.observe(trainer, outputs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None:
            self._agree(trainer)
            self._validated = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if starts_update(trainer, batch_idx):
            self._between_updates(trainer, pl_module, is_end=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._between_updates(trainer, pl_module, is_end=True)
        self._close()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run that had no step left to take still ends with a `last.ckpt`."""
        if is_dry_run(trainer) or trainer.strategy.broadcast((self.folder / "last.ckpt").exists()):
            return
        if trainer.ckpt_path is None:
            self._save(trainer, wants_copy=False)
        elif trainer.is_global_zero:
            _copy(Path(trainer.ckpt_path), self.folder / "last.ckpt")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._watch is not None:
            self._watch.close()
            self._watch = None

    def _agree(self, trainer: Trainer) -> tuple[int, bool]:
        """Raise if any rank has diverged. Otherwise give any rank's signal, and whether any rank's timer is due."""
        assert self._watch is not None
        minutes = self.settings.every_minutes
        is_due = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        flags = torch.tensor([self._signal or trainer.received_sigterm * signal.SIGTERM, is_due], dtype=torch.float32)
        flags = torch.cat([to_device(flags, self._watch.bad_loss.device), self._watch.bad_loss[None].float()])
        number, is_due, bad_loss = trainer.strategy.reduce(flags, reduce_op="max").tolist()
        last = self.folder / "last.ckpt"
        kept = f"{last} is whole, at step {self._saved_step}." if last.exists() else "Nothing was saved."
        if bad_loss:
            raise TrainingDivergedError(
                f"The loss is not finite at step {trainer.global_step}, so training stopped. {kept} "
                "Lower --model.optimizer.lr or set --trainer.gradient_clip_val, and run the command again."
            )
        if self._watch.skipped >= MAX_SKIPPED_UPDATES:
            raise TrainingDivergedError(
                f"{self._watch.skipped} updates in a row overflowed in fp16, so training stopped at step "
                f"{trainer.global_step}. {kept} Use --trainer.precision bf16-mixed or 32, and run the command again."
            )
        return int(number), bool(is_due)

    def _between_updates(self, trainer: Trainer, model: LightningModule, is_end: bool) -> None:
        assert self._watch is not None
        number, is_due = self._agree(trainer)
        is_new = trainer.global_step > self._saved_step
        wants_copy = is_new and self.settings.wants_copy(cast(BaseModule[Any], model).position)
        # While updates are being skipped, routine saves wait to see whether the run recovers.
        is_routine = (wants_copy or self._validated or (is_due and is_new)) and not self._watch.skipped
        if (number or is_end or is_routine) and not is_dry_run(trainer):
            self._save(trainer, wants_copy)
        if number and not is_end:
            name = signal.Signals(number).name
            say(f"Stopped by {name} at step {trainer.global_step}, and saved. Run the same command to go on.")
            raise RunInterrupted(128 + number)

    def _save(self, trainer: Trainer, wants_copy: bool) -> None:
        for logger in trainer.loggers:
            logger.save()
        last = self.folder / "last.ckpt"
        trainer.save_checkpoint(last, weights_only=False)
        self._saved_step, self._saved_at, self._validated = trainer.global_step, time.monotonic(), False
        if not trainer.is_global_zero:
            return
        for best in trainer.checkpoint_callbacks:
            if isinstance(best, BestCheckpoint) and best.best_model_score is None:
                _copy(last, best.path)  # Until there is a score, the latest model is the one to use.
                best.best_model_path = str(best.path)
        if wants_copy and self.settings.keep_last != 0:
            _copy(last, self.folder / f"step-{trainer.global_step:08d}.ckpt")
            if self.settings.keep_last > 0:
                for old in sorted(self.folder.glob(f"step-{'[0-9]' * 8}.ckpt"))[: -self.settings.keep_last]:
                    old.unlink()


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as reading, atomic_write(target) as writing:
        shutil.copyfileobj(reading, writing)
