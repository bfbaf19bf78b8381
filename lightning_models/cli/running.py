"""The commands that run a stock Trainer: `fit`, `validate`, `test` and `predict`."""

import signal
import sys
import threading
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.callbacks import Checkpoint

from lightning_models.accelerators import NPUProfiler, TraceProfiler, with_npu
from lightning_models.accelerators.selection import uses_npu
from lightning_models.callbacks import PredictionWriter, trainer_arguments
from lightning_models.callbacks.arguments import progress_bar_unless, with_atomic_io
from lightning_models.callbacks.compilation import FastSteps
from lightning_models.callbacks.report import ScoreReport
from lightning_models.callbacks.samples import SampleWriter
from lightning_models.cli.parser import as_plain, as_yaml, build_parser, parse
from lightning_models.cli.resuming import RunConfig, check_changes, drop_fine_tuning_start
from lightning_models.cli.sources import RUN_OPTIONS, Sources, gather
from lightning_models.errors import InputError, LightningModelsError
from lightning_models.reporting import say
from lightning_models.settings import as_list

_PROFILE_WARMUP = 3


def run(command: str, args: list[str]) -> None:
    sources = gather(command, args)
    parser = build_parser(command, sources)
    if "--help" in args or "-h" in args:
        parser.print_help()
        return
    if command != "fit" and sources.ckpt_path is None and (sources.model_class is None or "--print_config" not in args):
        raise InputError(f"`{command}` needs a trained model. Give --ckpt_path RUN/checkpoints/best.ckpt.")
    if sources.model_class is None:
        raise InputError("Say what to train: give --config with a recipe from `lightning-models configs`.")
    config = parse(parser, command, sources)
    if "--print_config" in args:
        print(as_yaml(as_plain(parser, config), sources), end="")
        return
    text = as_yaml(as_plain(parser, config), sources)
    drop_fine_tuning_start(config, sources)
    settings = as_plain(parser, config)
    seed_everything(config.seed_everything, verbose=False)
    built = instantiate(parser, config, sources)
    if command == "fit" and built.profile is not None:
        _profile(built, sources)
    elif command == "fit":
        _fit(built, sources, RunConfig(text, settings, check_changes(settings, sources), sources))
    elif command == "predict":
        _predict(built, sources)
    else:
        _evaluate(command, built, sources)


def instantiate(parser: Any, config: Namespace, sources: Sources) -> Namespace:
    try:
        built: Namespace = parser.instantiate(config)
    except (ValueError, TypeError) as error:
        cause: BaseException | None = error  # jsonargparse wraps a constructor's error.
        while cause is not None and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise cause or InputError(str(error)) from None
    if sources.ckpt_path is not None:
        # With its network in place, the model's tokenizer and languages guide how the data is read.
        built.model.restore_network(sources.record, sources.ckpt_path)
    return built


def _trainer(arguments: dict[str, Any]) -> Trainer:
    try:
        return Trainer(**arguments)
    except LightningModelsError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The --trainer options do not work here: {error}") from None


def _fit(built: Namespace, sources: Sources, run_config: RunConfig) -> None:
    options = vars(built.trainer) | {"default_root_dir": sources.run_dir}
    options["callbacks"] = [*as_list(options["callbacks"]), run_config]
    sections = {name: built[name] for name in RUN_OPTIONS}
    trainer = _trainer(trainer_arguments(built.model, **sections, **options))
    trainer.fit(built.model, datamodule=built.data, ckpt_path=sources.ckpt_path)


class _ExitOnSigterm(Callback):
    """Outside training, Lightning notes SIGTERM and carries on to the end."""

    def _arm(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    on_train_start = on_validation_start = on_test_start = on_predict_start = _arm  # type: ignore[assignment]


def _bare_trainer(built: Namespace, callbacks: list[Callback], **changes: Any) -> Trainer:
    """A Trainer that logs and saves nothing of its own accord."""
    options = with_npu(built.get("loss_scale"), **vars(built.trainer) | changes)
    own = as_list(options["callbacks"])
    return _trainer(
        options
        | {
            "callbacks": [*own, *callbacks, _ExitOnSigterm(), *progress_bar_unless(own, options)],
            "logger": as_list(options["logger"]) or False,
            "plugins": with_atomic_io(options["plugins"]),
            "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in own),
        }
    )


def _evaluate(command: str, built: Namespace, sources: Sources) -> None:
    folder = sources.run_dir
    if built.save_predictions and folder is None:
        raise InputError("--save_predictions needs a folder to write to. Give --trainer.default_root_dir.")
    samples = [] if folder is None else [SampleWriter(folder, built.save_predictions)]
    trainer = _bare_trainer(built, [*samples, ScoreReport(folder)])
    getattr(trainer, command)(built.model, datamodule=built.data, ckpt_path=sources.ckpt_path, verbose=False)


def _profile(built: Namespace, sources: Sources) -> None:
    if built.profile < 1:
        raise InputError(f"--profile takes a number of steps from 1 up, not {built.profile}.")
    assert sources.run_dir is not None
    window = built.trainer.accumulate_grad_batches
    kind = NPUProfiler if uses_npu(built.trainer.accelerator) else TraceProfiler
    profiler = kind(sources.run_dir / "profile", _PROFILE_WARMUP * window, built.profile * window)
    limits = {"max_steps": _PROFILE_WARMUP + built.profile, "max_epochs": -1, "limit_val_batches": 0}
    steps = FastSteps(compile=built.compile, tf32=built.tf32)
    _bare_trainer(built, [steps], profiler=profiler, enable_model_summary=False, **limits).fit(built.model, built.data)
    say(f"Traced {built.profile} steps to {profiler.trace_path}. Open it in Perfetto or at chrome://tracing.")


def _predict(built: Namespace, sources: Sources) -> None:
    if built.output is None or (built.input is None and built.model.needs_input):
        raise InputError(f"`predict` needs {'--input and ' * built.model.needs_input}--output.")
    if built.output != "-":
        output = Path(built.output)
        for kept in filter(None, (built.input, str(sources.ckpt_path))):
            if output.is_file() and Path(kept).exists() and output.samefile(kept):
                raise InputError(f"--output {output} would overwrite {kept}. Give another path.")
    built.data.predict_input, built.data.predict_output = built.input, built.output
    trainer = _bare_trainer(built, [PredictionWriter(built.output)])
    if built.input == "-" and trainer.world_size > 1:
        raise InputError("Standard input cannot feed several devices. Give a file, or --trainer.devices 1.")
    trainer.predict(built.model, datamodule=built.data, ckpt_path=sources.ckpt_path, return_predictions=False)
