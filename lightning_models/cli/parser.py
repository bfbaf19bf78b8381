"""Our own options, and parsing the sources of settings that lie below the flags."""

import re
from typing import Any, Literal

import yaml
from jsonargparse import Namespace

from lightning_models.checkpoints.format import class_path
from lightning_models.cli.commands import OPTIMIZER_HELP, add_prediction_arguments
from lightning_models.cli.sources import Sources
from lightning_models.cli.stored import ONE_TIME_OPTIONS, OPTIMIZER_OPTIONS, RUN_OPTIONS, RUN_SECTIONS
from lightning_models.core.catalog import is_shipped
from lightning_models.core.framework import LightningArgumentParser
from lightning_models.core.settings import flatten, suggest
from lightning_models.errors import InputError

DEFAULT_SEED = 1


class Parser(LightningArgumentParser):
    """The model's and the data's options are those of one class each, which the configs that it writes name."""

    classes: dict[str, Any] | None = None

    def add_class_arguments(self, class_type: Any, *args: Any, **kwargs: Any) -> list[str]:
        kwargs["skip"] = {*(kwargs.get("skip") or ()), *getattr(class_type, "in_memory", ())}
        return list(super().add_class_arguments(class_type, *args, **kwargs))

    def dump(self, *args: Any, **kwargs: Any) -> str:
        text: str = super().dump(*args, **kwargs)
        if self.classes is None or kwargs.get("with_comments") or kwargs.get("format", "yaml").startswith("json"):
            return text
        settings = yaml.safe_load(text) or {}
        for section, kind in self.classes.items():
            if isinstance(kind, type):
                public = "lightning_models" + ".datamodules" * (section == "data")
                path = f"{public}.{kind.__name__}" if is_shipped(kind) else class_path(kind)
                settings[section] = {"class_path": path, "init_args": settings.get(section) or {}}
        first = {name: settings[name] for name in ("seed_everything", "model", "data") if name in settings}
        return yaml.safe_dump(first | settings, sort_keys=False, allow_unicode=True)


def add_run_arguments(parser: LightningArgumentParser, command: str) -> None:
    add = parser.add_argument
    if command == "predict":
        add_prediction_arguments(parser)
        return
    add("--save_predictions", type=bool, default=False, help="Keep every evaluation's predictions in the run folder.")
    if command != "fit":
        return
    parser.epilog = OPTIMIZER_HELP
    add("--lr_scheduler_interval", type=Literal["epoch", "step"], default="epoch", help="When an --lr_scheduler steps.")
    add("--loss_scale", type=float | None, help="On an NPU, a fixed loss scale for 16-mixed.")
    add("--original_batch", type=int | None, help="Warn unless the total batch is this size.")
    add("--compile", type=bool, default=False, help="Run training steps through torch.compile.")
    add("--tf32", type=bool, default=True, help="On a GPU, train float32 in TensorFloat-32.")
    new_data = "Continue the run although its training data has changed."
    add("--allow_new_data", type=bool, default=False, nargs="?", const=True, help=new_data)
    profile = "Trace this many steps (5 if none is given) after a warm-up, and stop. Nothing else is written."
    add("--profile", type=int | None, nargs="?", const=5, help=profile)
    for name, settings in RUN_SECTIONS.items():
        parser.add_class_arguments(settings, name)


def parse_layers(parser: LightningArgumentParser, sources: Sources) -> Namespace:
    """All that the flags override. It is checked with them, since they may bring what is required."""
    config, unchecked = parser.get_defaults(), {"_skip_validation": True}
    known = set(config.keys())
    # A run's config serves the other commands too, which pass over what only training uses.
    unused = {*RUN_OPTIONS, *OPTIMIZER_OPTIONS, *ONE_TIME_OPTIONS} - {name.partition(".")[0] for name in known}
    environment = parser._load_env_vars(sources.environment, defaults=False)  # `parse_env` would apply the links.
    sources.environment_values = flatten(environment.as_dict())
    _check_names([name for name in sources.given if name.partition(".")[0] not in unused], parser, known, sources)
    stored = dict(sources.stored.settings)
    stored["data"] = {name: value for name, value in stored.get("data", {}).items() if name not in sources.outdated}
    for section in ("model", "data"):  # A class and its subclasses need not agree on their arguments.
        names = {name.split(".")[1] for name in known if name.startswith(f"{section}.")}
        stored[section] = {name: value for name, value in stored.get(section, {}).items() if name in names}
    layers = (stored, *sources.recipes, environment.as_dict(), *sources.configs, {"model": sources.architecture})
    for layer in layers:
        if settings := {name: value for name, value in layer.items() if name not in unused and value != {}}:
            config = parser.parse_object(settings, config, env=False, defaults=False, **unchecked)
    return config


def _check_names(names: list[str], parser: LightningArgumentParser, known: set[str], sources: Sources) -> None:
    """The parser would refuse a misspelt name too, but suggest none."""
    sections = {option[: dot.start()] for option in known for dot in re.finditer(r"\.", option)}
    flags = {flag.lstrip("-") for flag in parser._option_string_actions}
    for name in names:
        section, _, last = name.rpartition(".")
        if name in sections | flags or any(f"{name.rstrip('+')}.".startswith(f"{option}.") for option in known):
            continue
        advice = suggest(name, [option for option in known if option.rpartition(".")[0] == section] or known)
        if namesakes := sorted(option for option in known if option.rpartition(".")[2] == last):
            advice = f"Did you mean {' or '.join(namesakes)}?"
        advice = advice if advice.startswith("Did") else "Add --help to see the options."
        raise InputError(f"`{sources.command or 'This program'}` has no option {name}. {advice}")


def as_plain(parser: LightningArgumentParser, config: Namespace) -> dict[str, Any]:
    """The settings as built-in values, with the model's and the data's directly under their sections."""
    settings: dict[str, Any] = yaml.safe_load(LightningArgumentParser.dump(parser, config, skip_unset=False))
    return {"model": {}} | settings
