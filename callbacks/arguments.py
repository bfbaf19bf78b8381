"""The Trainer arguments that make a run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_models.accelerators import with_npu
from lightning_models.callbacks.averaging import AveragingSettings, ResumableWeightAveraging
from lightning_models.callbacks.checkpoints import BestCheckpoint, CheckpointSettings, LastCheckpoint
from lightning_models.callbacks.folder import RunFolder
from lightning_models.callbacks.logs.loggers import RunCSVLogger, RunTensorBoardLogger
from lightning_models.callbacks.logs.progress import StepProgressBar
from lightning_models.callbacks.logs.report import RunReport
from lightning_models.callbacks.logs.throughput import Throughput
from lightning_models.callbacks.numerics import Numerics
from lightning_models.callbacks.resume import ExactResume
from lightning_models.callbacks.schedules import ScheduleSync
from lightning_models.callbacks.scores import monitor_of
from lightning_models.callbacks.signals import SafeStop
from lightning_models.callbacks.stopping import Stopping, StoppingSettings
from lightning_models.callbacks.validation import ExtraValidations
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
    stock_averages = [one for one in own if isinstance(one, WeightAveraging | StochasticWeightAveraging)]
    if averaging.mode != "none" and stock_averages:
        raise InputError(f"{type(stock_averages[0]).__name__} averages the weights too. Set averaging.mode to none.")
    is_left_to_us = trainer.get("benchmark") is None and not trainer.get("deterministic")
    monitor, mode = monitor_of(model)
    resume, stopper = (
        ExactResume(allow_new_data),
        Stopping(with_changes(StoppingSettings(), stopping or {}), monitor, mode),
    )
    settings, saves = (
        with_changes(CheckpointSettings(), checkpoint or {}),
        trainer.get("enable_checkpointing") is not False,
    )
    stop = LastCheckpoint(folder / "checkpoints", settings) if saves else SafeStop()
    # Each group relies on the work of those before it.
    preparing: list[Callback] = [
        resume,
        ScheduleSync(),
        RunFolder(folder),
        Numerics(compile=compile, tf32=tf32, benchmark=is_left_to_us and getattr(model, "has_fixed_shapes", False)),
        *([] if averaging.mode == "none" else [ResumableWeightAveraging(averaging)]),
        *(stochastic := [one for one in own if isinstance(one, StochasticWeightAveraging)]),
    ]
    recording = [
        Throughput(),
        *progress_bar_unless(own, trainer),
        *[BestCheckpoint(folder / "checkpoints", monitor, mode)] * saves,
        stop,
        RunReport(folder, save_predictions, stopper, original_batch),
    ]
    deciding = [*(one for one in own if one not in stochastic), stopper, ExtraValidations(resume, stop)]
    loggers = trainer.pop("logger", None)
    return {
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,  # The data is checked while it is set up.
        **{name: value for name, value in trainer.items() if value is not None or name == "check_val_every_n_epoch"},
        "default_root_dir": folder if isinstance(folder, Path) else str(folder),
        "callbacks": [*preparing, *recording, *deciding],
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
