"""The Trainer arguments that make a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_models.accelerators import with_npu
from lightning_models.callbacks.averaging import AveragingSettings, ResumableWeightAveraging
from lightning_models.callbacks.checkpoints import BestCheckpoint, CheckpointSettings, LastCheckpoint
from lightning_models.callbacks.compilation import CompileAndTF32
from lightning_models.callbacks.divergence import OverflowRecovery
from lightning_models.callbacks.folder import RunFolder
from lightning_models.callbacks.loggers import RunCSVLogger, RunTensorBoardLogger
from lightning_models.callbacks.progress import StepProgressBar
from lightning_models.callbacks.report import RunReport
from lightning_models.callbacks.resume import ExactResume
from lightning_models.callbacks.samples import SampleWriter
from lightning_models.callbacks.schedules import ScheduleSync
from lightning_models.callbacks.scores import FinalScore, monitor_of
from lightning_models.callbacks.signals import SafeStop
from lightning_models.callbacks.starting import StartingScore
from lightning_models.callbacks.stopping import Stopping, StoppingSettings
from lightning_models.callbacks.throughput import Throughput
from lightning_models.callbacks.tracking import Tracking
from lightning_models.callbacks.validation import OwedValidation, StopWithinValidation
from lightning_models.checkpoints.format import AtomicCheckpointIO
from lightning_models.core.framework import (
    Callback,
    CheckpointIO,
    LightningModule,
    ProgressBar,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning_models.core.settings import as_list, with_changes
from lightning_models.errors import InputError
from lightning_models.files.remote import AnyLocation, locate


def trainer_arguments(
    model: LightningModule,
    default_root_dir: AnyLocation,
    *,
    checkpoint: CheckpointSettings | Mapping[str, Any] | None = None,
    averaging: AveragingSettings | Mapping[str, Any] | None = None,
    stopping: StoppingSettings | Mapping[str, Any] | None = None,
    save_predictions: bool = False,
    loss_scale: float | None = None,
    original_batch: int | None = None,
    compile: bool = False,
    tf32: bool = True,
    allow_new_data: bool = False,
    **trainer: Any,
) -> dict[str, Any]:
    """Keyword arguments for a stock `Trainer` that keeps `model`'s run in `default_root_dir`, a folder or a URL.

    `model` may be any LightningModule. Its attributes `monitor` and `monitor_mode`, if it has them, name the logged
    score that picks `best.ckpt`, and whether "min" or "max" is better.
    `trainer` holds further Trainer arguments. Its callbacks, loggers and plugins are added to ours.
    An NPU is found and set up by `with_npu`, which takes `loss_scale`. A run whose total batch is not `original_batch`
    gets a warning. `compile` runs training steps through `torch.compile`, and `tf32` lets a GPU round their products.
    Pass `ckpt_path="last"` to `fit`, and the same call starts the run or continues it. Other training data than
    the run's is refused, unless you `allow_new_data`.
    """
    trainer = with_npu(loss_scale, **trainer)
    folder = locate(default_root_dir).absolute()
    averaging = with_changes(AveragingSettings(), averaging or {})
    own = as_list(trainer.pop("callbacks", None))
    is_left_to_us = trainer.get("benchmark") is None and not trainer.get("deterministic")
    resume, checkpoints = ExactResume(allow_new_data), trainer.get("enable_checkpointing") is not False
    settings = with_changes(CheckpointSettings(), checkpoint or {})
    stop = LastCheckpoint(folder / "checkpoints", settings) if checkpoints else SafeStop()
    start = StartingScore(resume)
    callbacks: list[Callback] = [
        resume,
        StopWithinValidation(resume, stop, start),
        ScheduleSync(),
        OverflowRecovery(),
        RunFolder(folder),
        CompileAndTF32(
            compile=compile, tf32=tf32, benchmark=is_left_to_us and getattr(model, "has_fixed_shapes", False)
        ),
    ]
    if averaging.mode != "none":
        if stock := [one for one in own if isinstance(one, WeightAveraging | StochasticWeightAveraging)]:
            raise InputError(f"{type(stock[0]).__name__} averages the weights too. Set averaging.mode to none.")
        callbacks.append(ResumableWeightAveraging(averaging))
    monitor, mode = monitor_of(model)
    stopper = Stopping(with_changes(StoppingSettings(), stopping or {}), monitor, mode)
    callbacks += [Throughput(), *progress_bar_unless(own, trainer), SampleWriter(folder, save_predictions)]
    if stochastic := [one for one in own if isinstance(one, StochasticWeightAveraging)]:
        callbacks += [*stochastic, FinalScore()]  # Before the last save, so that the average is kept.
        own = [one for one in own if one not in stochastic]
    callbacks += [BestCheckpoint(folder / "checkpoints", monitor, mode), stop] if checkpoints else [stop]
    callbacks += [RunReport(folder, stopper, original_batch), Tracking(), *own, stopper]
    callbacks += [start, OwedValidation(resume)]
    loggers = trainer.pop("logger", None)
    return {
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,  # The data is checked while it is set up.
        **{name: value for name, value in trainer.items() if value is not None or name == "check_val_every_n_epoch"},
        "default_root_dir": folder if isinstance(folder, Path) else str(folder),
        "callbacks": callbacks,
        "logger": loggers is not False and [RunTensorBoardLogger(folder), RunCSVLogger(folder), *as_list(loggers)],
        "plugins": with_atomic_io(trainer.get("plugins")),
    }


def with_atomic_io(plugins: Any) -> list[Any]:
    """The user's plugins, and our checkpoint IO unless one is among them."""
    given = as_list(plugins)
    return given if any(isinstance(plugin, CheckpointIO) for plugin in given) else [AtomicCheckpointIO(), *given]


def progress_bar_unless(callbacks: list[Callback], trainer: Mapping[str, Any]) -> list[Callback]:
    """Our progress bar, unless the user turned bars off or brought one."""
    unwanted = trainer.get("enable_progress_bar") is False or any(isinstance(c, ProgressBar) for c in callbacks)
    return [] if unwanted else [StepProgressBar()]
