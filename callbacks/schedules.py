"""Telling our schedulers what torch's interface has no argument for."""

from typing import Any

from lightning_models.checkpoints.format import RECORD
from lightning_models.core.framework import Callback, LightningModule, Trainer
from lightning_models.core.loops import ends_epoch, rests_at_epoch_end, total_steps
from lightning_models.errors import InputError
from lightning_models.optim.schedules import Plateau, Schedule


def schedules_of(trainer: Trainer) -> list[Schedule]:
    return [config.scheduler for config in trainer.lr_scheduler_configs if isinstance(config.scheduler, Schedule)]


class ScheduleSync(Callback):
    """Gives each `Schedule` the run's position and length, the epoch and the validation loss."""

    def __init__(self) -> None:
        self._plateaus: list[Plateau] = []
        """For schedulers with no state to load: in a Trainer's second `fit`, or in an imported run."""

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint.get(RECORD, {}).get("plateau")
        self._plateaus = [Plateau(**stored) for _ in checkpoint.get("optimizer_states", ()) if stored]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedules = schedules_of(trainer)
        for schedule, plateau in zip(schedules, self._plateaus, strict=False):
            schedule.plateau = plateau
        self._plateaus = [schedule.plateau for schedule in schedules]
        for schedule in schedules:
            schedule.seek(
                trainer.global_step, trainer.current_epoch + rests_at_epoch_end(trainer), total_steps(trainer)
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for schedule in schedules_of(trainer) if ends_epoch(trainer, batch_idx) else ():
            schedule.seek(schedule.last_epoch, trainer.current_epoch + 1)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_trained = trainer.state.fn == "fit" and not trainer.sanity_checking and trainer.global_step
        for schedule in schedules_of(trainer) if has_trained else ():
            if (loss := trainer.callback_metrics.get(schedule.monitor)) is not None:
                schedule.observe(float(loss))
            elif schedule.settings.name == "plateau":
                raise InputError(
                    f"The plateau schedule watches {schedule.monitor}, which was not logged. Log it, name another loss "
                    "in the module's loss_name, or choose another schedule."
                )
