"""Where a command's settings come from: a checkpoint, then configs, then flags, each beating the one before."""

import argparse
import pkgutil
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_models import catalog
from lightning_models.callbacks.folder import saved_checkpoints
from lightning_models.datamodules.base import BaseDataModule
from lightning_models.errors import InputError
from lightning_models.settings import accepted_by
from lightning_models.storage.checkpoint import RECORD, RUN_SETTINGS, read_checkpoint
from lightning_models.training.module import BaseModule

RUN_OPTIONS = (
    "checkpoint",
    "averaging",
    "stopping",
    "save_predictions",
    "loss_scale",
    "original_batch",
    "compile",
    "tf32",
)
"""The options of `fit` that go to `trainer_arguments`."""
# Only these are ever taken from a checkpoint. The others describe the machine, or name classes, which would run code.
_TRAINER_SETTINGS = (
    *("max_steps", "min_steps", "max_epochs", "min_epochs", "max_time", "precision", "accumulate_grad_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm", "val_check_interval", "check_val_every_n_epoch"),
    *("limit_train_batches", "limit_val_batches", "log_every_n_steps", "sync_batchnorm"),
)


def run_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a config, besides the model and the data, that travels with a run."""
    trainer = {name: value for name, value in config.get("trainer", {}).items() if name in _TRAINER_SETTINGS}
    return {name: config[name] for name in ("seed_everything", *RUN_OPTIONS) if name in config} | {"trainer": trainer}


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(lower)
    for name, value in upper.items():
        if isinstance(value, Mapping) and isinstance(result.get(name), Mapping):
            value = merged(result[name], value)
        result[name] = value
    return result


@dataclass
class Sources:
    """A command's arguments, sorted out far enough to know which classes they are for."""

    model_class: type[BaseModule[Any]] | None
    data_class: type[BaseDataModule] | None
    settings: dict[str, Any]
    """Those of the checkpoint and the configs."""
    flags: list[str]
    run_dir: Path | None
    ckpt_path: Path | None
    stored: dict[str, Any]
    """The checkpoint's settings alone."""
    record: dict[str, Any]


def gather(command: str, args: list[str]) -> Sources:
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    early.add_argument("-c", "--config", action="append", default=[])
    for option in ("ckpt_path", "model", "data", "trainer.default_root_dir", "data.data_dir"):
        early.add_argument(f"--{option}")
    early.add_argument("--print_config", action="store_true")
    flags = [re.sub(r"^--(model|data)\.(class_path|init_args\.)", _without_nesting, arg) for arg in args]
    try:
        known, flags = early.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise InputError(f"{error}.") from None

    config: dict[str, Any] = {"classes": {}, "model": {}, "data": {}, "trainer": {}}
    for name in known.config:
        config = merged(config, catalog.load_recipe(name))
    if (data_dir := getattr(known, "data.data_dir")) is not None:
        config["data"]["data_dir"] = None if data_dir == "null" else data_dir
    classes = config.pop("classes") | {name: vars(known)[name] for name in ("model", "data") if vars(known)[name]}
    given_path = known.ckpt_path or config.get("ckpt_path")
    config.pop("ckpt_path", None)
    folder = getattr(known, "trainer.default_root_dir") or config["trainer"].get("default_root_dir")
    config["trainer"].pop("default_root_dir", None)
    if "://" in str(folder):
        raise InputError(f"The run folder {folder} must be on a mounted file system, where renaming is atomic.")
    run_dir = None if folder is None else Path(str(folder)).expanduser().absolute()
    if command == "fit":
        run_dir = run_dir or _default_run_dir(known.config, given_path, classes.get("model"))
    ckpt_path, checkpoint = _find_checkpoint(command, args, given_path, run_dir)
    record = checkpoint.get(RECORD, {})

    # A checkpoint may name a shipped model only: importing a class path that it gives would run code.
    model_class = _find_class(classes.get("model"), BaseModule)
    if model_class is None and record:
        model_class = catalog.model_class(record["model"])
    if model_class is None:
        return Sources(None, None, config, flags, run_dir, ckpt_path, {}, record)
    if record and record["model"] != model_class.name:
        raise InputError(f"{ckpt_path} holds a {record['model']} model, not a {model_class.name}. Use another path.")
    data_class = _find_class(classes.get("data") or model_class.name, BaseDataModule)
    stored = _stored_settings(command, checkpoint, model_class, data_class)
    settings = merged(_without_old_data(stored, config["data"], data_class), config)
    return Sources(model_class, data_class, settings, flags, run_dir, ckpt_path, stored, record)


def _without_old_data(stored: dict[str, Any], data: dict[str, Any], kind: type[BaseDataModule]) -> dict[str, Any]:
    """Another `data_dir` brings its own splits."""
    if not stored or data.get("data_dir") is None or same_path(data["data_dir"], stored["data"].get("data_dir")):
        return stored
    outdated = (*kind.split_paths, *kind.data_dir_settings)
    return stored | {"data": {name: value for name, value in stored["data"].items() if name not in outdated}}


def _without_nesting(match: re.Match[str]) -> str:
    return f"--{match[1]}" if match[2] == "class_path" else f"--{match[1]}."


def same_path(one: object, other: object) -> bool:
    return one is not None and other is not None and Path(str(one)).resolve() == Path(str(other)).resolve()


def _default_run_dir(configs: list[str], ckpt_path: str | None, model: str | None) -> Path:
    if ckpt_path is not None and Path(ckpt_path).parent.name == "checkpoints":
        return Path(ckpt_path).absolute().parent.parent
    if configs and Path(configs[0]).name == "config.yaml" and saved_checkpoints(Path(configs[0]).parent):
        return Path(configs[0]).absolute().parent
    if configs and configs[0] in catalog.recipe_names():
        return Path("runs", configs[0]).absolute()
    return Path("runs", Path(configs[0] if configs else ckpt_path or model or "run").stem).absolute()


def _find_checkpoint(
    command: str, args: list[str], given: str | None, run_dir: Path | None
) -> tuple[Path | None, dict[str, Any]]:
    """The checkpoint to start from. A folder that holds a run is continued, and never started over."""
    if given in ("last", "best") and run_dir is not None:
        given = None if (command, given) == ("fit", "last") else str(run_dir / "checkpoints" / f"{given}.ckpt")
    saved = saved_checkpoints(run_dir) if command == "fit" and run_dir is not None else []
    if not saved:
        return (None, {}) if given is None else (Path(given), read_checkpoint(given))
    path = saved[0] if saved[0].name == "last.ckpt" else _newest_whole(saved) or saved[0]
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        if (whole := _newest_whole(saved)) is None:
            raise
        aside, again = shlex.join(["mv", str(path), f"{path}.damaged"]), shlex.join(["lightning-models", "fit", *args])
        raise InputError(f"{error} The newest whole one is {whole}. To go on from it:\n  {aside} && {again}") from None
    if given is None or same_path(given, path) or same_path(given, checkpoint[RECORD].get("started_from")):
        return path, checkpoint
    raise InputError(
        f"{run_dir} already holds a run, at step {checkpoint['global_step']}, which starting from {given} would "
        "overwrite. Leave out --ckpt_path to continue that run, or give a new --trainer.default_root_dir."
    )


def _newest_whole(paths: list[Path]) -> Path | None:
    """By step, since copying a folder changes its files' dates."""
    steps = {}
    for path in paths:
        with suppress(InputError):
            steps[path] = read_checkpoint(path)["global_step"]
    return max(steps, key=steps.__getitem__, default=None)


def _find_class(name: str | None, base: type) -> Any:
    """A shipped class by its model's name or its own, or any subclass of `base` by its import path."""
    if name is None:
        return None
    if "." not in name:
        model = catalog.model_class(name.lower().removesuffix("datamodule"))
        return model if base is BaseModule else catalog.datamodule_class(model.name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot import {name} ({error}). Check the class path.") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{name} is not a subclass of {base.__module__}.{base.__name__}. Check the class path.")
    return found


def _stored_settings(command: str, checkpoint: dict[str, Any], model_class: type, data_class: type) -> dict[str, Any]:
    if not checkpoint:
        return {}
    stored = run_settings(checkpoint[RECORD].get(RUN_SETTINGS, {})) if command == "fit" else {}
    return stored | {
        "model": accepted_by(model_class, checkpoint["hyper_parameters"]),
        "data": accepted_by(data_class, checkpoint.get("datamodule_hyper_parameters", {})),
    }
