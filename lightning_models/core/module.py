"""The public base class of the models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.callbacks import ExactResume, SafeStop
from lightning_models.callbacks.divergence import check_finite
from lightning_models.callbacks.numerics import Numerics
from lightning_models.callbacks.schedules import ScheduleSync, schedules_of
from lightning_models.callbacks.scores import Scores, is_tuning
from lightning_models.callbacks.steps import TrainingSteps, has_one_batch
from lightning_models.checkpoints.format import RECORD, record_in
from lightning_models.checkpoints.weights import only_weights
from lightning_models.core import loops
from lightning_models.core.catalog import is_shipped
from lightning_models.core.checks import check_resumable
from lightning_models.core.distributed import from_all_ranks
from lightning_models.core.evaluation import start_evaluations
from lightning_models.core.framework import Callback, LearningRateFinder, LightningModule, Trainer
from lightning_models.core.reporting import warn, warn_if_mixed
from lightning_models.core.settings import OrChanges, as_list, is_default, plain, storable, suggest, with_changes
from lightning_models.errors import InputError
from lightning_models.optim import OptimizerSettings, Schedule, ScheduleSettings
from lightning_models.optim.optimizers import build_optimizer

Mode = Literal["min", "max"]
_CALLBACKS = (ExactResume, ScheduleSync, Numerics, SafeStop, TrainingSteps, Scores)


def _with_our_callbacks(hook: Callable[[Any], Any]) -> Callable[[Any], list[Callback]]:
    """A subclass that returns callbacks of its own, as Lightning's manual shows it, must not lose ours."""

    @functools.wraps(hook)
    def configure_callbacks(self: "BaseModule") -> list[Callback]:
        own = as_list(hook(self))
        ours = BaseModule.configure_callbacks(self)
        return [*(one for one in ours if not any(isinstance(other, type(one)) for other in own)), *own]

    configure_callbacks.keeps_ours = True  # type: ignore[attr-defined]
    return configure_callbacks


class BaseModule(LightningModule):
    """A LightningModule that resumes exactly, logs its loss, and makes its optimiser and schedule from settings.

    Args:
        optimizer: The optimiser. Null means the subclass's own argument of this name, or else Adam.
        schedule: The learning rate schedule, likewise.
        monitor: The logged score that picks `best.ckpt` and stops training.
        monitor_mode: Whether less or more of it is better. Null looks it up in `score_modes`.
    """

    score_modes: Mapping[str, Mode] = {"val/loss": "min"}
    """The scores that the model logs, each with the way that is better."""
    loss_name = "val/loss"
    """The score that tells that training has diverged, or has reached a plateau."""
    loss_unit: ClassVar[float] = 1.0
    """What the training loss is divided by when it is logged."""
    nominal_count: ClassVar[float] = 4096
    """A usual `count` in `mean_loss`. It keeps fp16 gradients in their range until the update's own is known."""
    adamw_parts: ClassVar[tuple[str, ...]] = ()
    """Parts of the names of embeddings and output layers, which Muon leaves to AdamW."""
    monitor: str | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.configure_callbacks is not BaseModule.configure_callbacks and not hasattr(
            cls.configure_callbacks, "keeps_ours"
        ):
            cls.configure_callbacks = _with_our_callbacks(cls.configure_callbacks)  # type: ignore[method-assign, assignment]

    def __init__(
        self,
        optimizer: OrChanges[OptimizerSettings] | None = None,
        schedule: OrChanges[ScheduleSettings] | None = None,
        monitor: str | None = None,
        monitor_mode: Mode | None = None,
    ) -> None:
        super().__init__()
        warn_if_mixed()
        self.save_hyperparameters(ignore=["architecture", "keep_assets", "vocabulary"], logger=False)
        self.hparams.update(plain(self.hparams))
        self._pinned: dict[str, Any] = {}
        self.optimizer_settings = self._settings("optimizer", optimizer, OptimizerSettings())
        self.schedule_settings = self._settings("schedule", schedule, ScheduleSettings())
        self.optimizer_factory: Callable[..., torch.optim.Optimizer] | None = None
        self.scheduler_factory: Callable[[torch.optim.Optimizer], dict[str, Any]] | None = None
        self._tuned_lr: float | None = None
        self.seed = int(torch.randint(2**31, ()))
        self.loss_count: Tensor | None = None
        self.monitor, self._monitor_mode = monitor or self.monitor, monitor_mode
        if monitor_mode not in (None, "min", "max"):
            raise InputError(f"monitor_mode must be min or max, not {monitor_mode!r}.")
        if monitor is not None and self.monitor_mode is None and is_shipped(type(self)):
            cure = "For a score of your own, set monitor_mode to min or max."
            raise InputError(f"monitor cannot be {monitor!r}. {suggest(monitor, self.score_modes)} {cure}")

    def _settings(self, name: str, given: Any, default: Any) -> Any:
        given = given or self.hparams.get(name) or {}
        if not isinstance(given, Mapping | type(default)):  # The subclass means something else by that name.
            return default
        self.pin_hparams(**{name: (settings := with_changes(default, given))})
        return settings

    def pin_hparams(self, **values: Any) -> None:
        """Store these in place of the constructor's arguments, even if a subclass saves its hyperparameters again."""
        self._pinned |= plain(values)
        self.hparams.update(self._pinned)

    @property
    def monitor_mode(self) -> Mode | None:
        return self._monitor_mode or self.score_modes.get(self.monitor or "")

    @monitor_mode.setter
    def monitor_mode(self, mode: Mode) -> None:
        self._monitor_mode = mode

    @property
    def learning_rate(self) -> float:
        """The schedule's peak, which `Tuner.lr_find` sets."""
        return self.optimizer_settings.lr if self._tuned_lr is None else self._tuned_lr

    @learning_rate.setter
    def learning_rate(self, lr: float) -> None:
        self._tuned_lr, self.optimizer_settings = lr, self.optimizer_settings.at_lr(lr)
        self.pin_hparams(optimizer=self.optimizer_settings)
        if self._trainer is not None and loops.callbacks_of(self._trainer, LearningRateFinder):
            if self.schedule_settings.epoch_lrs:
                raise InputError(f"schedule.epoch_lrs would replace the learning rate {lr:g}. Set it to [].")
            for schedule in schedules_of(self._trainer):  # As a callback, the finder goes on with this optimiser.
                schedule.set_peak(lr)

    @property
    def attached_trainer(self) -> Trainer | None:
        return self._trainer

    @property
    def _is_being_fitted(self) -> bool:
        return loops.is_running(self._trainer) and self.trainer.state.fn == "fit"

    def mean_loss(self, summed_loss: Tensor, count: Tensor | int) -> Tensor:
        """`summed_loss / count`. Over accumulated batches and ranks, the step's loss then weighs as much as `count`."""
        count = count.float() if isinstance(count, Tensor) else summed_loss.new_full((), count, dtype=torch.float32)
        self.loss_count = count
        if self._trainer is None or has_one_batch(self._trainer):
            return summed_loss / count
        # In this form the weight cancels exactly in the backward pass, and adds no rounding.
        window = self._trainer.accumulate_grad_batches
        return summed_loss / self.nominal_count / window / (count / self.nominal_count / window)

    def configure_callbacks(self) -> Sequence[Callback]:
        trainer = self._trainer
        if trainer is not None and loops.start_method(trainer) == "fork":
            torch.set_num_threads(1)  # With more, GNU OpenMP would wait for ever for the threads of the parent.
        return [kind() for kind in _CALLBACKS if trainer is None or not loops.callbacks_of(trainer, kind)]

    def setup(self, stage: str) -> None:
        self.seed, device = from_all_ranks(self.seed)[0], self.trainer.strategy.root_device
        if "bf16" in self.trainer.precision and not kernels.has_bfloat16(device):
            warn(f"This {device.type} only emulates bfloat16, more slowly than float32. Use --trainer.precision 32.")
        if stage == "fit" and self.trainer.precision == "16-true":
            warn("16-true has no loss scale, so training is likely to overflow or stall. Use 16-mixed or bf16-true.")

    def on_validation_model_eval(self) -> None:
        super().on_validation_model_eval()
        if is_tuning(self.trainer):
            start_evaluations(self)

    def configure_optimizers(self) -> Any:
        return self.optimizer_for("")

    def optimizer_for(self, prefix: str | tuple[str, ...], lr: float | None = None) -> dict[str, Any]:
        """The optimiser and scheduler of the parameters whose names start with `prefix`, perhaps at another `lr`."""
        settings, peak_lr = self.optimizer_settings, None
        if self.optimizer_factory is None:
            fused, peak_lr = kernels.has_fused_optimizers(self.device), settings.lr
            optimizer = build_optimizer(
                self, settings.at_lr(lr), prefix=prefix, adamw_parts=self.adamw_parts, fused=fused
            )
        else:
            weights = [x for name, x in self.named_parameters() if x.requires_grad and name.startswith(prefix)]
            lr = self._tuned_lr if lr is None else lr
            optimizer = self.optimizer_factory(weights, **({} if lr is None else {"lr": lr}))
        loops.leave_unscaling_to_lightning(optimizer)
        optimizer.register_step_post_hook(lambda stepped, *_: loops.leave_unscaling_to_lightning(stepped))
        if self.scheduler_factory is not None:
            return {"optimizer": optimizer, "lr_scheduler": self.scheduler_factory(optimizer)}
        schedule = Schedule(optimizer, self.schedule_settings, None, peak_lr=peak_lr, monitor=self.loss_name)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        """This is the last hook before the step. By now the gradients are unscaled, and then they are clipped."""
        super().configure_gradient_clipping(optimizer, *args, **kwargs)
        if loops.has_loss_scaler(self.trainer):
            loops.skip_overflows_on_the_device(optimizer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_finite(only_weights(checkpoint["state_dict"]).values(), checkpoint.get("global_step", 0))
        given = {**self.hparams, **self._pinned}
        checkpoint["hyper_parameters"] = stored = storable(given)
        if data := checkpoint.get("datamodule_hyper_parameters"):
            checkpoint["datamodule_hyper_parameters"] = storable(data)
        for key in ("hparams_type", "datamodule_hparams_type"):  # OmegaConf's class, with which no file would open.
            checkpoint.pop(key, None)
        objects = [name for name in given if name not in stored and not is_default(type(self), name, given[name])]
        record_in(checkpoint, self).update(seed=self.seed, objects=objects)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.seed = checkpoint.get(RECORD, {}).get("seed", self.seed)
        if self._is_being_fitted:
            check_resumable(checkpoint, self.trainer.ckpt_path, self.optimizer_settings)
            checkpoint.setdefault("callbacks", {})  # An imported run has none, and Lightning would then skip ours.
