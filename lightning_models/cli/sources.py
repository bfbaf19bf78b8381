"""What must be known before the options are: the configs, the run folder, the checkpoint, and so the classes."""

import argparse
import os
import pkgutil
import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lightning_models.callbacks.folder import saved_checkpoints
from lightning_models.checkpoints.format import (
    RECORD,
    RUN_SETTINGS,
    check_record,
    read_checkpoint,
    read_tensors,
    stored_class,
)
from lightning_models.checkpoints.migrations import began_earlier, migrate_settings
from lightning_models.checkpoints.weights import only_weights
from lightning_models.cli.stored import Stored
from lightning_models.core import catalog
from lightning_models.core.framework import ArgsType, LightningDataModule, LightningModule, mixing_advice
from lightning_models.core.reporting import say
from lightning_models.core.settings import flatten, local_path
from lightning_models.core.shipped import ShippedModule
from lightning_models.errors import InputError
from lightning_models.files.remote import Location, full_name, is_url, local_copy, locate

_CLASSES = {"model": LightningModule, "data": LightningDataModule}
_PEEKED = ("ckpt_path", "trainer.default_root_dir", "data.data_dir", "model.init_from")


@dataclass
class Sources:
    """A command's settings by where they come from. Each source, from `stored` to `flags`, beats those before it."""

    commands: list[str]
    command: str | None = None
    stored: Stored = field(default_factory=Stored)
    recipes: list[dict[str, Any]] = field(default_factory=list)
    """The shipped ones that come before any other config."""
    environment: dict[str, str] = field(default_factory=dict)
    configs: list[dict[str, Any]] = field(default_factory=list)
    architecture: dict[str, Any] = field(default_factory=dict)
    """The model's settings that `init_from` fixes."""
    flags: list[str] = field(default_factory=list)
    config_names: list[str] = field(default_factory=list)
    model_class: Any = None
    data_class: Any = None
    run_dir: Location | None = None
    ckpt_path: Location | None = None
    record: dict[str, Any] = field(default_factory=dict)
    calibration: dict[str, Any] = field(default_factory=dict)
    """That part of the checkpoint's `state_dict`."""
    start: dict[str, Any] = field(default_factory=dict)
    """The hyperparameters and our record in the checkpoint that `init_from` names."""
    fine_tunes: bool = False
    """Whether a shipped recipe for fine-tuning is among the configs."""
    outdated: list[str] = field(default_factory=list)
    """The stored data settings that do not hold for the new `data_dir`."""
    environment_values: dict[str, Any] = field(default_factory=dict)
    """Once they are parsed, by dotted name."""

    @property
    def trains(self) -> bool:
        return self.command in ("fit", None)

    @property
    def typed(self) -> set[str]:
        """The names of the options that were given as flags or variables."""
        names = {flag[2:].partition("=")[0].rstrip("+") for flag in self.flags if flag.startswith("--")}
        return names | self.environment_values.keys()

    @property
    def given(self) -> dict[str, Any]:
        """The configs' values by dotted name. The names that were typed are there too, with no value."""
        values = {name: x for config in (*self.recipes, *self.configs) for name, x in flatten(config).items()}
        return values | dict.fromkeys(self.typed - values.keys())


def gather(args: ArgsType, commands: list[str], env_prefix: str | None, model_class: Any, data_class: Any) -> Sources:
    sources, words = Sources(commands), list(sys.argv[1:] if args is None else args if isinstance(args, list) else [])
    objects = [] if isinstance(args, list | None) else [args.as_dict() if isinstance(args, Namespace) else args]
    known, sources.flags = _take_options(words)
    named = [*sources.flags[:1], *(name for one in objects for name in (one.get("subcommand"), *one))]
    sources.command = next((name for name in named if name in commands), None)
    if commands and sources.command is None:
        return sources
    sources.flags = sources.flags[bool(commands) :]

    prefix = f"{env_prefix}_{sources.command}__" if commands else f"{env_prefix}_"
    sources.environment = {name: x for name, x in os.environ.items() if env_prefix and name.startswith(prefix.upper())}
    variables = {name: (prefix + name.replace(".", "__")).upper() for name in ("config", *_CLASSES, *_PEEKED)}
    from_environment = {name: sources.environment.get(variable) for name, variable in variables.items()}
    for name in ("config", *_CLASSES):
        sources.environment.pop(variables[name], None)
    names = sources.config_names = [*filter(None, [from_environment.pop("config")]), *known.pop("config")]
    sources.fine_tunes = any(name.endswith("/finetune") and name in catalog.recipe_names() for name in names)
    layers_by_name = []
    for name in names:
        is_lower = not sources.configs and (
            name in catalog.recipe_names() or name == os.environ.get(variables["config"])
        )
        layers_by_name.append((name, config := _config(name, sources.command)))
        (sources.recipes if is_lower else sources.configs).append(config)
    sources.configs += [_config(one, sources.command) for one in objects]
    outright = model_class is not None or bool(from_environment["model"] or known["model"])
    for section in _CLASSES:
        for layers, value in ((sources.recipes, from_environment.pop(section)), (sources.configs, known.pop(section))):
            if value is not None:  # A class's name, or the section as a file or as text.
                is_name = re.fullmatch(r"[\w.:]+", value) and not local_path(value).is_file()
                layers.append(catalog.in_sections({section: value if is_name else catalog.read_yaml(value)}, value))

    found: dict[str, Any] = {}
    for layer in (*map(flatten, sources.recipes), from_environment, *map(flatten, sources.configs), known):
        found |= {name: value for name, value in layer.items() if value is not None}
    for config in (*sources.recipes, *sources.configs):
        del config["classes"]
    _locate(sources, found, [name for name in names if not name.startswith("{")], words, model_class, data_class)
    if not outright and is_shipped(sources.model_class):  # A recipe names the shipped class, but the user has not.
        check_class(sources.record, sources.ckpt_path)
        check_class(sources.start.get(RECORD, {}), found.get("model.init_from"))
    if began_earlier(sources.record):
        _keep_to_stored(sources, layers_by_name)
    return sources


def _keep_to_stored(sources: Sources, configs: list[tuple[str, dict[str, Any]]]) -> None:
    """An earlier release's run goes on by its own settings. Of a shipped recipe, only the machine's are taken."""
    for name, config in configs:
        if name in catalog.recipe_names():
            say(f"An earlier release began this run, so its own settings stand in place of those of {name}.")
            stored = sources.record[RUN_SETTINGS]["trainer"]
            machine = {key: value for key, value in config["trainer"].items() if key not in stored}
            config.clear()
            config["trainer"] = machine
        else:
            migrate_settings(sources.record.get("model"), config["model"])


def _take_options(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The options that decide on the classes and files, and the flags that are left for the parser proper."""
    flags = [
        re.sub(r"^--(model|data)\.(?:class_path|(?:init_args|dict_kwargs)(\.))", r"--\1\2", word) for word in words
    ]
    taken, peeked = (argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False) for _ in range(2))
    taken.add_argument("-c", "--config", action="append", default=[])
    for section in _CLASSES:
        taken.add_argument(f"--{section}", f"--{section}.help", dest=section)
    for name in _PEEKED:
        peeked.add_argument(f"--{name}")
    try:
        known, rest = taken.parse_known_args(flags)
        wants_help = any(word.startswith(("--model.help", "--data.help")) for word in flags)
        return vars(known) | vars(peeked.parse_known_args(rest)[0]), rest + ["--help"] * wants_help
    except argparse.ArgumentError as error:
        raise InputError(f"{error}.") from None


def _config(source: str | dict[str, Any], command: str | None) -> dict[str, Any]:
    """In one form. Settings may also stand under the command's name, as in Lightning's manual."""
    if isinstance(source, str) and is_url(source) and not source.startswith("{"):
        with local_copy(locate(source)) as file:
            settings = catalog.read_yaml(file)
    else:
        settings = dict(source) if isinstance(source, dict) else catalog.read_yaml(source)
    settings.pop("subcommand", None)
    if isinstance(settings.get(command or ""), dict):
        settings = settings[command or ""]
    return catalog.in_sections(settings, "The settings" if isinstance(source, dict) else source)


def _locate(
    sources: Sources, found: Mapping[str, Any], configs: list[str], words: list[str], model: Any, data: Any
) -> None:
    model = find_class(found.get("classes.model"), "model", model)
    folder = found.get("trainer.default_root_dir")
    sources.run_dir = None if folder is None else locate(str(folder)).absolute()
    if sources.trains and sources.run_dir is None:
        name = found.get("classes.model") or getattr(model, "__name__", None)
        sources.run_dir = _default_run_dir(configs, found.get("ckpt_path"), name)
    checkpoint: dict[str, Any] = {}
    if sources.command is not None:
        is_foreign = model is not None and not _is_persistent(model)
        sources.ckpt_path, checkpoint = _find_checkpoint(
            sources.command, words, found.get("ckpt_path"), sources.run_dir, is_foreign
        )
    sources.record, state = checkpoint.get(RECORD, {}), checkpoint.get("state_dict", {})
    sources.calibration = {name: state[name] for name in state.keys() - only_weights(state).keys()}
    sources.model_class = model = model_for(checkpoint, sources.ckpt_path, model)
    if model is None and not {"-h", "--help"} & {*sources.flags}:
        if sources.trains:
            raise InputError(
                "Say what to train: give --config with a recipe from `lightning-models configs`, or --model."
            )
        raise InputError(f"`{sources.command}` needs a trained model. Give --ckpt_path RUN/checkpoints/best.ckpt.")
    data = find_class(found.get("classes.data"), "data", data)
    sources.data_class = data = catalog.datamodule_class(model.name) if data is None and _is_persistent(model) else data
    sources.stored = Stored.read(checkpoint, sources.trains, {"model": model, "data": data})
    if _is_persistent(model) and (start := found.get("model.init_from")) not in (None, "null"):
        sources.start = checkpoint or read_checkpoint(start, model.name)
        hparams = sources.start["hyper_parameters"]
        fixed = {name: x for name, x in sources.start[RECORD]["architecture"].items() if name not in model.adjustable}
        sources.architecture = _as_data(fixed, model)
        if sources.fine_tunes and not checkpoint:
            sources.stored.settings["model"] = _as_data(
                {x: hparams[x] for x in model.usage_settings if x in hparams}, model
            )
        sources.start = {name: x for name, x in sources.start.items() if name.endswith(("hyper_parameters", RECORD))}
    stored_data, data_dir = sources.stored.settings.get("data", {}), found.get("data.data_dir")
    if data_dir not in (None, "null") and not same_path(
        data_dir, stored_data.get("data_dir")
    ):  # It has its own splits.
        sources.outdated = [*getattr(data, "split_paths", ()), *getattr(data, "data_dir_settings", ())]


def _as_data(settings: dict[str, Any], model: Any) -> dict[str, Any]:
    """Those of a checkpoint's model settings that choose no code."""
    stored = Stored.read({"hyper_parameters": settings}, False, {"model": model, "data": None})
    return dict(stored.settings["model"])


def is_shipped(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).startswith("lightning_models.")


def _is_persistent(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, ShippedModule)


def check_class(record: dict[str, Any], origin: object) -> None:
    """A subclass may compute other things from the same weights."""
    if own := stored_class(record):
        raise InputError(
            f"{origin} was written by {own}, and a checkpoint never chooses code to run. Add --model {own} or, to use "
            f"its weights in the shipped class, --model {catalog.model_class(record['model']).__name__}."
        )


def model_for(checkpoint: dict[str, Any], path: object, named: Any) -> Any:
    """The class that the user has `named` or else, since importing one would run code, only a shipped one."""
    if RECORD not in checkpoint:
        return named
    if named is None and "model" not in checkpoint[RECORD]:
        own = stored_class(checkpoint[RECORD]) or "CLASS"
        raise InputError(f"{path} was written by {own}. Add the run's config.yaml as --config, or --model {own}.")
    named = named or catalog.model_class(checkpoint[RECORD]["model"])
    check_record(checkpoint, path, named.name if _is_persistent(named) else None)
    return named


def find_class(name: str | None, section: str, preset: Any = None) -> Any:
    """A class by its import path, or a shipped or imported one by its name. A `preset` one beats its own ancestors."""
    if name is None:
        return preset
    base = _CLASSES[section]
    if "." not in name and ":" not in name:
        kinds: list[Any] = [base]
        for kind in kinds:
            kinds += kind.__subclasses__()
        if own := [kind for kind in kinds if kind.__name__ == name and not is_shipped(kind)]:
            return own[-1]
        model = catalog.model_class(name.lower().removesuffix("datamodule"))
        found = model if section == "model" else catalog.datamodule_class(model.name)
    else:
        script = sys.modules["__main__"]
        module, _, last = name.rpartition(".")
        if module == Path(getattr(script, "__file__", None) or "").stem and hasattr(script, last):
            name = f"__main__.{last}"  # Importing the running script would run it again.
        if not name.startswith("lightning_models.") and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # As under `python -m`.
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Cannot import {name} ({error}). Check the class path.") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{name} is not a subclass of {base.__name__}. {mixing_advice() or 'Check the class path.'}")
    if isinstance(preset, type) and not issubclass(found, preset):
        if not issubclass(preset, found):
            raise InputError(f"This program's {section} is a {preset.__name__}, so it cannot be {name}.")
        return preset
    return found


def same_path(one: object, other: object) -> bool:
    return one is not None and other is not None and full_name(str(one)) == full_name(str(other))


def _default_run_dir(configs: list[str], ckpt_path: str | None, model: str | None) -> Location:
    if ckpt_path is not None and locate(ckpt_path).parent.name == "checkpoints":
        return locate(ckpt_path).absolute().parent.parent
    if configs and locate(configs[0]).name == "config.yaml" and saved_checkpoints(locate(configs[0]).parent):
        return locate(configs[0]).absolute().parent
    if configs and configs[0] in catalog.recipe_names():
        return Path("runs", configs[0]).absolute()
    return Path("runs", Path(configs[0] if configs else ckpt_path or model or "run").stem).absolute()


def _find_checkpoint(
    command: str, args: list[str], given: str | None, run_dir: Location | None, is_foreign: bool
) -> tuple[Location | None, dict[str, Any]]:
    """The checkpoint to start from. A folder that holds a run is continued, and never started over.

    A module that `is_foreign` may bring a checkpoint that plain Lightning wrote.
    """
    if given in ("last", "best") and run_dir is not None:
        given = None if (command, given) == ("fit", "last") else str(run_dir / "checkpoints" / f"{given}.ckpt")
    saved = saved_checkpoints(run_dir) if command == "fit" and run_dir is not None else []
    if not saved:
        return (
            (None, {}) if given is None else (locate(given), (read_tensors if is_foreign else read_checkpoint)(given))
        )
    path = saved[0] if saved[0].name == "last.ckpt" else _newest_whole(saved) or saved[0]
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        if (whole := _newest_whole(saved)) is None:
            raise
        if is_url(path):
            raise InputError(f"{error} The newest whole one is {whole}. To go on from it, delete {path}.") from None
        aside, again = shlex.join(["mv", str(path), f"{path}.damaged"]), shlex.join(["lightning-models", *args])
        raise InputError(f"{error} The newest whole one is {whole}. To go on from it:\n  {aside} && {again}") from None
    if given is None or same_path(given, path) or same_path(given, checkpoint[RECORD].get("started_from")):
        return path, checkpoint
    raise InputError(
        f"{run_dir} already holds a run, at step {checkpoint['global_step']}, which starting from {given} would "
        "overwrite. Leave out --ckpt_path to continue that run, or give a new --trainer.default_root_dir."
    )


def _newest_whole(paths: list[Location]) -> Location | None:
    """By step, since copying a folder changes its files' dates."""
    steps = {}
    for path in paths:
        with suppress(InputError):
            steps[path] = read_checkpoint(path)["global_step"]
    return max(steps, key=steps.__getitem__, default=None)
