"""What each command adds to the Trainer's arguments."""

import os
import signal
import sys
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lightning_models.accelerators import NPUProfiler, TraceProfiler, with_npu
from lightning_models.accelerators.selection import uses_npu
from lightning_models.callbacks import PredictionWriter, trainer_arguments
from lightning_models.callbacks.arguments import progress_bar_unless, with_atomic_io
from lightning_models.callbacks.logs.report import ScoreReport
from lightning_models.callbacks.numerics import Numerics
from lightning_models.checkpoints.format import SHARED_WEIGHTS, class_path
from lightning_models.cli.process import exit_at_signals
from lightning_models.cli.sources import Sources
from lightning_models.cli.stored import RUN_OPTIONS
from lightning_models.core.framework import Callback, Checkpoint, LightningModule, Trainer
from lightning_models.core.settings import as_list, flatten, local_path, storable
from lightning_models.errors import InputError
from lightning_models.files.remote import require_local

_PROFILE_WARMUP = 3


class _ExitAtSignals(Callback):
    """Outside training, Lightning notes SIGTERM and carries on to the end."""

    def _arm(self, trainer: Trainer, *_: object) -> None:
        exit_at_signals()
        if trainer.received_sigterm:
            sys.exit(128 + signal.SIGTERM)

    on_validation_start = on_test_start = on_predict_start = _arm  # type: ignore[assignment]


def complete(
    trainer: dict[str, Any], options: Namespace, settings: dict[str, Any], model: LightningModule, sources: Sources
) -> dict[str, Any]:
    """`trainer` holds the user's Trainer arguments, `options` the command's own, and `settings` all as plain values."""
    folder = sources.run_dir
    if sources.trains and options.profile is None:
        trainer["default_root_dir"] = folder
        return trainer_arguments(model, **{name: options[name] for name in (*RUN_OPTIONS, "allow_new_data")}, **trainer)
    if sources.trains:
        if options.profile < 1:
            raise InputError(f"--profile takes a number of steps from 1 up, not {options.profile}.")
        require_local(folder, "The folder for --profile")
        assert isinstance(folder, Path)
        window, kind = (
            trainer["accumulate_grad_batches"],
            NPUProfiler if uses_npu(trainer["accelerator"]) else TraceProfiler,
        )
        trainer |= {"max_steps": _PROFILE_WARMUP + options.profile, "max_epochs": -1, "limit_val_batches": 0}
        trainer["profiler"] = kind(folder / "profile", _PROFILE_WARMUP * window, options.profile * window)
        return _bare(
            trainer | {"enable_model_summary": False},
            options,
            Numerics(compile=options.compile, tf32=options.tf32),
        )
    if sources.command == "predict":
        return _bare(trainer, options, *([] if options.output is None else [_writer(settings, sources)]))
    if folder is None and options.get("save_predictions"):
        raise InputError("--save_predictions needs a folder to write to. Give --trainer.default_root_dir.")
    return _bare(trainer, options, ScoreReport(folder, options.get("save_predictions")))


def _writer(settings: dict[str, Any], sources: Sources) -> PredictionWriter:
    job = flatten({name: settings.get(name) or {} for name in ("model", "data")})
    job = {name: value for name, value in job.items() if name not in ("data.num_workers", "data.cache_dir")}
    job |= {name: settings.get(name) for name in ("input", "ckpt_path", "seed_everything")}
    # Any setting may name a file, as a glossary's or an ensemble's does.
    words = [word for value in job.values() for word in (value if isinstance(value, list) else [value])]
    words += [*sources.config_names, f"{settings.get('ckpt_path')}/{SHARED_WEIGHTS}"]
    paths = (local_path(word).absolute() for word in words if isinstance(word, str))
    reads = list(filter(os.path.isfile, paths))  # Unlike Path's, this takes text that is too long for a name.
    job |= {
        "classes": [class_path(kind) for kind in (sources.model_class, sources.data_class) if isinstance(kind, type)]
    }
    job |= {"precision": settings["trainer"]["precision"], "position": sources.record.get("position")}
    is_repeatable = settings["input"] != "-"
    return PredictionWriter(settings["output"], settings["overwrite"], storable(job) if is_repeatable else None, reads)


def _bare(trainer: dict[str, Any], options: Namespace, *callbacks: Callback) -> dict[str, Any]:
    """For a Trainer that logs and saves nothing of its own accord."""
    trainer = with_npu(options.get("loss_scale"), **trainer)
    own = as_list(trainer["callbacks"])
    return trainer | {
        "callbacks": [_ExitAtSignals(), *own, *callbacks, *progress_bar_unless(own, trainer)],
        "logger": as_list(trainer["logger"]) or False,
        "plugins": with_atomic_io(trainer["plugins"]),
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in own),
    }
