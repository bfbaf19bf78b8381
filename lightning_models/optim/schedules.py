"""Learning rate schedules, in closed form, so that a resumed, extended or imported run needs only its position."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_models.core.settings import check_choices, check_range, with_changes
from lightning_models.errors import InputError


@dataclass(frozen=True)
class ScheduleSettings:
    """How the learning rate moves. Steps are optimiser updates, and epochs count from 0.

    Args:
        name: What follows the warm-up. `linear` and `cosine` reach zero at the run's last step.
        warmup_steps: The length of the linear rise to the peak learning rate.
        warmup_init_lr: The learning rate of the first update of the warm-up.
        decay_fraction: For `linear` and `cosine`, the last part of the run over which the rate falls.
        decay_rate: For `inverse_time`, the rate is divided by 1 + `decay_rate` * step.
        epoch_lrs: For `fixed`, a rate for each epoch, the last one repeating. Empty means the peak rate.
        anneal_from_epoch: For `fixed`, the epoch from which each epoch multiplies the rate by `shrink`.
        shrink: The factor of `plateau`, and of annealing.
        patience: For `plateau`, how many validations in a row may fail to lower the loss before the rate shrinks.
    """

    name: Literal["fixed", "inverse_sqrt", "noam", "inverse_time", "plateau", "linear", "cosine"] = "fixed"
    warmup_steps: int = 0
    warmup_init_lr: float = 0.0
    decay_fraction: float = 1.0
    decay_rate: float = 1e-4
    epoch_lrs: list[float] = field(default_factory=list)
    anneal_from_epoch: int | None = None
    shrink: float = 0.1
    patience: int = 0

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "warmup_steps", "warmup_init_lr", "decay_rate", "anneal_from_epoch", "patience", low=0)
        for name in ("decay_fraction", "shrink"):
            if not 0 < getattr(self, name) <= 1:
                raise InputError(f"schedule.{name} must be above 0 and at most 1, but it is {getattr(self, name)}.")
        if self.name != "fixed" and (self.epoch_lrs or self.anneal_from_epoch is not None):
            raise InputError(f"epoch_lrs and anneal_from_epoch need schedule.name 'fixed', but it is {self.name!r}.")


@dataclass
class Plateau:
    """The only part of a schedule that depends on the past."""

    factor: float = 1.0
    best_loss: float = math.inf
    misses: int = 0

    def observe(self, loss: float, settings: ScheduleSettings) -> None:
        # An improvement must pass one part in 10,000, as in torch's ReduceLROnPlateau, which the originals use.
        if loss + abs(loss) * 1e-4 < self.best_loss:
            self.best_loss, self.misses = loss, 0
        elif self.misses < settings.patience:
            self.misses += 1
        else:
            self.factor, self.misses = self.factor * settings.shrink, 0


def learning_rate(
    settings: ScheduleSettings, peak: float, *, step: int, epoch: int, total_steps: float, plateau: Plateau
) -> float:
    """The rate of the update that follows `step` finished ones."""
    rate = peak
    if settings.name == "noam":  # The same curve as `inverse_sqrt`, with updates counted from 1.
        step += 1
    if settings.name == "fixed":
        rates = settings.epoch_lrs or [peak]
        rate = rates[min(epoch, len(rates) - 1)]
        if settings.anneal_from_epoch is not None and epoch >= settings.anneal_from_epoch:
            rate = rates[-1] * settings.shrink ** (epoch + 1 - settings.anneal_from_epoch)
    elif settings.name in ("inverse_sqrt", "noam"):
        rate *= math.sqrt(max(settings.warmup_steps, 1) / max(step, settings.warmup_steps, 1))
    elif settings.name == "inverse_time":
        rate /= 1 + settings.decay_rate * step
    elif settings.name == "plateau":
        rate *= plateau.factor
    elif not 0 < total_steps < math.inf:
        raise InputError(f"The {settings.name} schedule needs to know the run's length. Set --trainer.max_steps.")
    else:
        remaining = min(max((1 - step / total_steps) / settings.decay_fraction, 0), 1)
        rate *= remaining if settings.name == "linear" else (1 - math.cos(math.pi * remaining)) / 2
    if step < settings.warmup_steps:
        return settings.warmup_init_lr + (rate - settings.warmup_init_lr) * step / settings.warmup_steps
    return rate


class Schedule(LRScheduler):
    """The schedule that `settings` describe. Step it after every update.

    The optimiser's rates are the peaks. The first group follows the settings, and the others keep their ratio to it.

    Args:
        optimizer: The optimiser.
        settings: The schedule, or a dict of changes to the default one.
        total_steps: The run's length, which `linear` and `cosine` need. With None, the optimiser keeps its rates until
            `seek` gives the length, so that another scheduler can still be put in this one's place.
        peak_lr: The peak that the settings' own rates go with, if it is not the first group's.
        monitor: The logged validation score that `plateau` watches. Lower must be better.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        settings: ScheduleSettings | Mapping[str, Any],
        total_steps: float | None = math.inf,
        *,
        peak_lr: float | None = None,
        monitor: str = "val/loss",
    ) -> None:
        self.settings, self.total_steps = with_changes(ScheduleSettings(), settings), total_steps
        self.peak_lr, self.monitor, self.epoch, self.plateau = peak_lr, monitor, 0, Plateau()
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        added = [group["lr"] for group in self.optimizer.param_groups[len(self.base_lrs) :]]  # They keep their rates.
        if self.total_steps is None and self.last_epoch == 0:
            return self.base_lrs + added
        peak = float(self.base_lrs[0]) if self.peak_lr is None else self.peak_lr
        step, total = self.last_epoch, self.total_steps or math.inf  # Torch calls a scheduler's steps epochs.
        rate = learning_rate(self.settings, peak, step=step, epoch=self.epoch, total_steps=total, plateau=self.plateau)
        return [rate if base == peak or not peak else rate * base / peak for base in self.base_lrs] + added

    def seek(self, step: int, epoch: int, total_steps: float | None = None) -> None:
        """Set the rate of the update that follows `step` finished ones, and that falls in `epoch`."""
        self.last_epoch, self.epoch, self.total_steps = step, epoch, total_steps or self.total_steps
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def set_peak(self, lr: float) -> None:
        """Scale all groups' peaks so that the first becomes `lr`. They apply from the next `seek` or `step`."""
        first = float(self.base_lrs[0])
        self.base_lrs = [lr * (float(base) / first) if first else lr for base in self.base_lrs]
        self.peak_lr = None

    def observe(self, loss: float) -> None:
        """Give `plateau` a validation's loss."""
        if self.settings.name == "plateau":
            self.plateau.observe(loss, self.settings)
            self.seek(self.last_epoch, self.epoch)

    def state_dict(self) -> dict[str, Any]:
        """Without the settings, peaks and length, so that a resumed run follows its new ones."""
        return {"last_epoch": self.last_epoch, "epoch": self.epoch, "plateau": asdict(self.plateau)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch, self.epoch = state_dict["last_epoch"], state_dict.get("epoch", 0)
        self.plateau = Plateau(**state_dict.get("plateau", {}))
        if self.total_steps is not None:
            self.seek(self.last_epoch, self.epoch)
