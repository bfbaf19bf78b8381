"""The public surface, a line for each promise. `python -m tests.frozen.surface` adds new lines to `surface.txt`."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from lightning_models import catalog
from lightning_models.cli.commands import SUMMARIES, TRAINER_COMMANDS, command_parser
from lightning_models.settings import plain
from tests.commands import parser_of

PINNED = Path(__file__).with_name("surface.txt")
_PACKAGES = (
    "datamodules",
    "datamodules.rawnet2",
    "datamodules.transformer",
    "callbacks",
    "metrics",
    "optim",
    "accelerators",
    "cli",
)
_OF_EVERY_MODEL = (
    "load_from_checkpoint from_original save_checkpoint export training_step validation_step forward collate_fn"
    " from_pretrained"
)
_MEMBERS = {
    "Transformer": f"{_OF_EVERY_MODEL} translate translate_nbest generate score_pairs languages",
    "WaveGlow": f"{_OF_EVERY_MODEL} mel vocode stream sample_rate features",
    "PostNet": f"{_OF_EVERY_MODEL} mel vocode stream sample_rate features",
    "RawNet2": f"{_OF_EVERY_MODEL} embed embed_differentiable verify cluster calibrate threshold sample_rate",
    "BigGAN": f"{_OF_EVERY_MODEL} sample interpolate project score take_standing_statistics make_extractor class_names"
    " generator_loss discriminator_loss",
    "BaseModule": "mean_loss optimizer_for monitor monitor_mode score_modes adamw_parts learning_rate",
    "Schedule": "seek observe",
    **dict.fromkeys(("BLEU", "CHRF"), "update signature"),
    "EER": "update threshold",
    **dict.fromkeys(("STOI", "PESQ", "KernelDistance", "Precision", "Recall"), "update"),
    **dict.fromkeys(
        ["MinDCF", "GaussianEER", "FrechetDistance", "Diversity", "InceptionScore", "MelDistance", "WeightedMean"],
        "update",
    ),
    "BaseDataModule": "prepare training_batches loader prediction_writer",
    "Vocabulary": "encode decode",
    "Enrolments": "enrol remove identify save load names",
    "WaveGlowNetwork": "forward inverse",
    "RawNet2Network": "forward logits",
    **dict.fromkeys(("TransformerNetwork", "PostNetNetwork", "Generator", "Discriminator", "Extractor"), "forward"),
}


def _arguments(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            where = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({where}{parameter.name}{_default(parameter.default)})"


def _default(value):
    if value is inspect.Parameter.empty:
        return ""
    return "=..." if dataclasses.is_dataclass(value) else f"={json.dumps(plain(value), default=repr)}"


def _python():
    modules = ["lightning_models", *(f"lightning_models.{name}" for name in (*catalog.model_names(), *_PACKAGES))]
    seen = set()
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            value = getattr(module, name)
            label = f"{module.__name__.removeprefix('lightning_models').lstrip('.')}.{name}".lstrip(".")
            if name == "Pictures":  # The released name of `Images`.
                yield from _arguments(label, value)
            if value in seen or (isinstance(value, type) and issubclass(value, BaseException)):
                continue
            seen.add(value)
            yield from _arguments(label, value)
            for member in _MEMBERS.get(name, "").split():
                found = getattr(value, member)
                yield from _arguments(f"{label}.{member}", found) if callable(found) else [f"{label}.{member}"]


def _command_line():
    yield from (f"recipe {name}" for name in catalog.recipe_names())
    for command in SUMMARIES.keys() - TRAINER_COMMANDS:
        yield from (f"{command} {action.dest}" for action in command_parser(command)._actions)
    for command in TRAINER_COMMANDS:
        defaults = (parser := parser_of(command)).get_defaults()
        if "--print_config" in parser.format_help():
            yield f"{command} --print_config=false"
        yield from (f"{command} --{key}{_default(x)}" for key, x in defaults.items() if not key.startswith("trainer."))
    for name in catalog.model_names():
        for key, value in parser_of("fit", "--model", name).get_defaults().items():
            if key.startswith(("model.", "data.")) and key.count(".") > 1:  # The others are constructor arguments.
                yield f"{name} --{key}{_default(value)}"


def surface():
    return {*_python(), *_command_line()}


if __name__ == "__main__":
    PINNED.touch()
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*PINNED.read_text().splitlines(), *surface()})))
