"""What must be known before the options are: the configs, the run folder, the checkpoint, and so the classes."""

import argparse
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jsonargparse import Namespace

from lightning_models.checkpoints.format import (
    RECORD,
    RUN_SETTINGS,
    read_checkpoint,
)
from lightning_models.checkpoints.migrations import began_earlier, migrate_settings
from lightning_models.checkpoints.weights import only_weights
from lightning_models.cli.classes import BASES, check_class, find_class, is_shipped_model, model_for
from lightning_models.cli.runs import default_run_dir, find_checkpoint, same_path
from lightning_models.cli.stored import Stored
from lightning_models.core import catalog
from lightning_models.core.catalog import is_shipped
from lightning_models.core.framework import ArgsType
from lightning_models.core.reporting import say
from lightning_models.core.settings import flatten, local_path
from lightning_models.errors import InputError
from lightning_models.files.remote import Location, is_url, local_copy, locate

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
    variables = {name: (prefix + name.replace(".", "__")).upper() for name in ("config", *BASES, *_PEEKED)}
    from_environment = {name: sources.environment.get(variable) for name, variable in variables.items()}
    for name in ("config", *BASES):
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
    for section in BASES:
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
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    peek.add_argument("-c", "--config", action="append", default=[])
    for section in BASES:
        peek.add_argument(f"--{section}", f"--{section}.class_path", f"--{section}.help", dest=section)
    for name in _PEEKED:
        peek.add_argument(f"--{name}")
    try:
        known, rest = peek.parse_known_args([*map(_unnested, words)])
    except argparse.ArgumentError as error:
        raise InputError(f"{error}.") from None
    rest += [f"--{name}={value}" for name in _PEEKED if (value := getattr(known, name)) is not None]
    return vars(known), rest + ["--help"] * any(word.startswith(("--model.help", "--data.help")) for word in words)


def _unnested(word: str) -> str:
    """Lightning's manual writes `--model.init_args.dim` where the class is an option too."""
    parts = word.split(".", 2)
    is_nested = len(parts) == 3 and parts[0] in ("--model", "--data") and parts[1] in ("init_args", "dict_kwargs")
    return f"{parts[0]}.{parts[2]}" if is_nested else word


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
        sources.run_dir = default_run_dir(configs, found.get("ckpt_path"), name)
    checkpoint: dict[str, Any] = {}
    if sources.command is not None:
        is_foreign = model is not None and not is_shipped_model(model)
        sources.ckpt_path, checkpoint = find_checkpoint(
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
    sources.data_class = data = (
        catalog.datamodule_class(model.name) if data is None and is_shipped_model(model) else data
    )
    sources.stored = Stored.read(checkpoint, sources.trains, {"model": model, "data": data})
    if is_shipped_model(model) and (start := found.get("model.init_from")) not in (None, "null"):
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
    # Other files need not be saved as the stored ones were, and a wrong encoding can go unnoticed.
    named = sources.given.keys()
    if not sources.trains and named & {
        "input",
        "model.glossary",
        *(f"data.{x}" for x in getattr(data, "split_paths", ())),
    }:
        sources.outdated += ["encoding", *["columns"] * ("input" in named)]


def _as_data(settings: dict[str, Any], model: Any) -> dict[str, Any]:
    """Those of a checkpoint's model settings that choose no code."""
    stored = Stored.read({"hyper_parameters": settings}, False, {"model": model, "data": None})
    return dict(stored.settings["model"])
