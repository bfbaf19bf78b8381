"""`last.ckpt`, its numbered copies, and `best.ckpt`."""

import re
import time
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch

from lightning_models.callbacks.divergence import DivergenceWatch, check_finite
from lightning_models.callbacks.resume import ExactResume
from lightning_models.callbacks.signals import SafeStop
from lightning_models.core.framework import LightningModule, ModelCheckpoint, StochasticWeightAveraging, Trainer
from lightning_models.core.loops import Position, callbacks_of, is_dry_run, is_logged_step, resumed_from, validate_now
from lightning_models.core.reporting import first_few, say
from lightning_models.core.settings import check_range
from lightning_models.errors import InputError
from lightning_models.files.atomic import copy_file
from lightning_models.files.remote import Location, is_stored, locate, names_in, numbered_name
from lightning_models.kernels import runs_behind_host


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

    def __init__(self, folder: Location, monitor: str | None, mode: Literal["min", "max"]) -> None:
        super().__init__(
            str(folder), "best", monitor, mode=mode, save_on_train_epoch_end=False, enable_version_counter=False
        )
        self.path = folder / "best.ckpt"
        self._stored_score: torch.Tensor | None = None
        self._has_trained = False

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        """For `ckpt_path="last"`. Lightning's loses a URL's protocol, and so finds nothing."""
        folder = self.path.parent
        return {str(folder / name) for name in names_in(folder) if name.startswith("last") and name.endswith(".ckpt")}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_global_step_saved = -1  # Lightning would pass over the weights before a fine-tune, or after SWA.
        if self.monitor in trainer.callback_metrics:
            super().on_validation_end(trainer, pl_module)
        elif self.monitor and self.best_model_score is None and self._has_trained and not trainer.sanity_checking:
            logged = sorted(trainer.callback_metrics, key=lambda name: not name.startswith("val"))
            raise InputError(
                f"The monitor {self.monitor} was not logged, so it cannot pick best.ckpt. Log it, or set monitor to a "
                f"score that is logged: {first_few(logged) or 'there is none'}."
            )

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._has_trained = True  # The monitor may be a training score.

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._has_trained = False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
            super().setup(trainer, pl_module, stage)

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        """On the host, since a stored score may be in float64, which some devices lack."""
        if current is None or self.best_model_score is None:
            return current is not None
        score, best = float(current), float(self.best_model_score)
        return trainer.strategy.reduce_boolean_decision(score >= best if self.mode == "max" else score <= best)

    def forget(self, trainer: Trainer) -> None:
        """The next score wins. The model that was the best by the earlier ones is kept beside it."""
        has_score = self._stored_score is not None or self.best_model_score is not None
        if has_score and trainer.is_global_zero and is_stored(self.path):
            copy_file(self.path, kept := numbered_name(self.path))
            say(f"The best model until now is kept as {kept}.")
        self._stored_score, self.best_model_score, self.best_k_models = None, None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"best_model_score": self.best_model_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored_score = state_dict["best_model_score"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run continued in a new folder has no best model there yet. Only the first rank's disk tells."""
        score, self._stored_score = self._stored_score, None
        if trainer.strategy.broadcast(is_stored(self.path)) and score is not None:
            self.best_model_path = self.kth_best_model_path = str(self.path)
            self.best_model_score = self.kth_value = score
            self.best_k_models = {str(self.path): score}


class LastCheckpoint(SafeStop):
    """Also writes `last.ckpt` after validations, on a timer and at the end, but only while training is sound."""

    def __init__(self, folder: Location, settings: CheckpointSettings) -> None:
        super().__init__()
        self.folder, self.settings = folder, settings
        self._watch: DivergenceWatch | None = None
        self._saved_step, self._saved_at, self._validated = 0, 0.0, False
        self._has_saved = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_saved = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._watch = DivergenceWatch(trainer)
        self._saved_step, self._saved_at, self._validated = trainer.global_step, time.monotonic(), False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self._watch is not None
        self._watch.observe(trainer, outputs)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._watch is not None:
            self._check(trainer)
            self._validated = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if callbacks_of(trainer, StochasticWeightAveraging):  # It has just put its average in place.
            validate_now(trainer)
        self._check(trainer)
        self.save(trainer)
        self._has_saved = True
        self._close()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run that had no step left to take still ends with both files, which a full disk may have denied it."""
        if is_dry_run(trainer) or self._has_saved:
            return
        self._saved_step, last = trainer.global_step, self.folder / "last.ckpt"
        has_last, start = trainer.strategy.broadcast(is_stored(last)), resumed_from(trainer)
        if not has_last and start is None:
            self.save(trainer)
        elif trainer.is_global_zero:
            if not has_last:
                copy_file(locate(str(start)), last)
            self._make_copies(trainer, last, wants_copy=False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        check_finite(pl_module.parameters(), trainer.global_step)  # A buffer may be a mask of -inf.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._watch is not None:
            self._watch.skipped.close()
            self._watch = None

    def _check(self, trainer: Trainer) -> bool:
        assert self._watch is not None
        return self._watch.check(trainer.global_step, self.folder / "last.ckpt", self._saved_step)

    def between_updates(self, trainer: Trainer) -> None:
        minutes = self.settings.every_minutes
        is_late = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        number, is_due = self.agree(trainer, is_late and trainer.global_step > self._saved_step)
        is_routine = self._validated or is_due or self._wants_copy(trainer)
        # A device is asked only where the host waits for it anyway: for a save, or for the log.
        if number or is_routine or is_logged_step(trainer) or not runs_behind_host(trainer.strategy.root_device):
            is_updating = self._check(trainer)
            if number:
                self.stop(trainer, number)
            if is_routine and is_updating:  # While updates are skipped, see if the run recovers.
                self.save(trainer)

    def save_for_requeue(self, trainer: Trainer) -> None:
        self.save(trainer)

    def _wants_copy(self, trainer: Trainer) -> bool:
        is_new = trainer.global_step > self._saved_step
        return is_new and self.settings.wants_copy(callbacks_of(trainer, ExactResume)[0].position(trainer))

    def save(self, trainer: Trainer) -> str:
        if is_dry_run(trainer):
            return "A dry run saves nothing."
        for logger in trainer.loggers:
            logger.save()
        last, wants_copy = self.folder / "last.ckpt", self._wants_copy(trainer)
        trainer.save_checkpoint(str(last), weights_only=False)
        self._saved_step, self._saved_at, self._validated = trainer.global_step, time.monotonic(), False
        if trainer.is_global_zero:
            self._make_copies(trainer, last, wants_copy)
        return "It is saved: run the same command to go on."

    def _make_copies(self, trainer: Trainer, last: Location, wants_copy: bool) -> None:
        for best in trainer.checkpoint_callbacks:
            if isinstance(best, BestCheckpoint) and best.best_model_score is None:
                copy_file(last, best.path)  # Until there is a score, the latest model is the one to use.
                best.best_model_path = str(best.path)
        if wants_copy and self.settings.keep_last != 0:
            copy_file(last, self.folder / f"step-{trainer.global_step:08d}.ckpt")
            if self.settings.keep_last > 0:
                copies = [name for name in names_in(self.folder) if re.fullmatch(r"step-\d{8}\.ckpt", name)]
                for old in copies[: -self.settings.keep_last]:
                    (self.folder / old).unlink()
