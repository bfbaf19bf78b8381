"""The options of `fit`, `validate`, `test` and `predict`, derived from the classes' signatures."""

import re
from typing import Any, NoReturn

import yaml
from jsonargparse import Namespace
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser

from lightning_models.callbacks import AveragingSettings, CheckpointSettings, StoppingSettings
from lightning_models.cli.commands import add_sources_and_targets
from lightning_models.cli.sources import RUN_OPTIONS, Sources
from lightning_models.errors import InputError
from lightning_models.settings import flatten, suggest

DEFAULT_SEED = 1
_FIT_SECTIONS = {"checkpoint": CheckpointSettings, "averaging": AveragingSettings, "stopping": StoppingSettings}


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(_condensed(message))


def _condensed(message: str) -> str:
    """jsonargparse explains each type of a union in turn. Keep the option, the value and the types."""
    option = re.search(r'(?:Parser key "|argument --)([\w.]+)', message)
    value = re.search(r"(?:Given value|Got value): (.*)", message)
    types = re.search(r"Subtypes: \[(.*)\]|Expected an? (.*?)\. Got", message)
    if not (option and value and types):
        return message
    expected = re.sub(r"<class '([\w.]+)'>", r"\1", types[1] or types[2]).replace("typing.", "")
    return f"--{option[1]} cannot be {value[1]}. It takes: {expected.replace('NoneType', 'null')}."


def build_parser(command: str, sources: Sources) -> LightningArgumentParser:
    parser = _Parser(
        prog=f"lightning-models {command}",
        description="Flags beat configs, which beat the checkpoint. With a recipe or checkpoint, its options show too.",
        allow_abbrev=False,
    )
    add_sources_and_targets(parser, command)
    parser.add_argument("--seed_everything", type=int, default=DEFAULT_SEED, help="The seed of all randomness.")
    if command != "predict":
        parser.add_argument(
            "--save_predictions",
            type=bool,
            default=False,
            help="Keep every evaluation's predictions in the run folder.",
        )
    if sources.model_class is not None and sources.data_class is not None:
        parser.add_class_arguments(sources.model_class, "model", fail_untyped=False)
        parser.add_class_arguments(sources.data_class, "data", fail_untyped=False, skip={*sources.data_class.in_memory})
    if command == "fit":
        parser.add_argument("--loss_scale", type=float | None, help="On an NPU, a fixed loss scale for 16-mixed.")
        parser.add_argument("--original_batch", type=int | None, help="Warn unless the total batch is this size.")
        parser.add_argument("--compile", type=bool, default=False, help="Run training steps through torch.compile.")
        parser.add_argument("--tf32", type=bool, default=True, help="On a GPU, train float32 in TensorFloat-32.")
        parser.add_argument(
            "--profile",
            type=int | None,
            nargs="?",
            const=5,
            help="Trace this many steps (5 if none is given) after a warm-up, and stop. Nothing else is written.",
        )
        for name, settings in _FIT_SECTIONS.items():
            parser.add_class_arguments(settings, name)
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False)
    return parser


def parse(parser: LightningArgumentParser, command: str, sources: Sources) -> Namespace:
    known = {*parser.get_defaults().keys(), "help"}
    # A run's config serves the other commands too, which pass over what only training uses.
    unused = set(RUN_OPTIONS) - {name.partition(".")[0] for name in known}
    settings = {name: value for name, value in sources.settings.items() if name not in unused}
    names = [flag[2:].partition("=")[0] for flag in sources.flags if flag.startswith("--")]
    sections = {option[: dot.start()] for option in known for dot in re.finditer(r"\.", option)}
    # In place of a section, jsonargparse takes text for a class or a file that names one, and imports that.
    if planted := sections & flatten(sources.stored).keys():
        raise InputError(f"{sources.ckpt_path} is damaged: {min(planted)} holds no settings. Use another checkpoint.")
    for name in [*flatten(settings), *names]:
        parts = name.rstrip("+").split(".")
        if name not in sections and not any(".".join(parts[:end]) in known for end in range(1, len(parts) + 1)):
            raise InputError(f"`{command}` has no option {name}. {_advice(name, known)}")
    config: Namespace = parser.parse_args(sources.flags, parser.parse_object(settings))
    return config


def _advice(name: str, known: set[str]) -> str:
    section, _, last = name.rpartition(".")
    if namesakes := sorted(option for option in known if option.rpartition(".")[2] == last):
        return f"Did you mean {' or '.join(namesakes)}?"
    advice = suggest(name, [option for option in known if option.rpartition(".")[0] == section] or known)
    return advice if advice.startswith("Did") else "Add --help to see the options."


def as_plain(parser: LightningArgumentParser, config: Namespace) -> dict[str, Any]:
    """The settings as they would be written in a config."""
    settings: dict[str, Any] = yaml.safe_load(parser.dump(config, skip_unset=False))
    return {
        name: value
        for name, value in settings.items()
        if name not in ("config", "ckpt_path", "print_config", "profile")
    }


def as_yaml(settings: dict[str, Any], sources: Sources) -> str:
    """A config in LightningCLI's form, which names the classes."""
    sections = dict(settings)
    for section, kind in (("model", sources.model_class), ("data", sources.data_class)):
        assert kind is not None
        package = kind.__module__.split(".")
        is_shipped = package[0] == "lightning_models"
        module = (
            ("lightning_models" if section == "model" else ".".join(package[:2])) if is_shipped else kind.__module__
        )
        sections[section] = {"class_path": f"{module}.{kind.__name__}", "init_args": settings[section]}
    return yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
