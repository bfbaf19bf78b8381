"""Reading the weights folders of Brock's BigGAN-PyTorch."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_models.biggan.convert.original_weights import (
    convert,
    discriminator_sizes,
    generator_sizes,
    parameters_of,
)
from lightning_models.biggan.network.discriminator import Discriminator
from lightning_models.biggan.sampling import class_assets
from lightning_models.checkpoints.importing import OptimizerStates, adam_states, continuation, named_tensors, settle
from lightning_models.checkpoints.loading import Model, with_weights
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.core.loops import Position
from lightning_models.core.randomness import seeded_cpu
from lightning_models.core.reporting import say
from lightning_models.errors import InputError
from lightning_models.files.text import read_lines

_FILE_NAME = re.compile(r"(G_ema|G_optim|D_optim|G|D|state_dict)(?:_(.+))?\.(?i:pth|safetensors)")
_ASSUMED = {"g_activation": "relu", "d_activation": "relu", "norm_eps": 1e-5, "spectral_eps": 1e-6}
_CARRIED = {
    "BN_eps": "norm_eps",
    "SN_eps": "spectral_eps",
    "G_lr": "optimizer.lr",
    "D_lr": "d_lr",
    "adam_eps": "optimizer.eps",
    "num_D_steps": "d_steps",
    "num_D_accumulations": "d_accumulation",
    "num_G_accumulations": "g_accumulation",
    "G_ortho": "g_orthogonal",
    "D_ortho": "d_orthogonal",
    "ema_decay": "ema_decay",
    "ema_start": "ema_start",
}
_COMPUTED: dict[str, tuple[object, ...]] = {
    "norm_style": ("bn",),
    "bottom_width": (4,),
    "G_nl": ("relu", "inplace_relu", "ir"),
    "D_nl": ("relu", "inplace_relu", "ir"),
}


@dataclass
class Run:
    """An original's run in our terms. `weights` lacks the discriminator if the run does."""

    settings: dict[str, Any]
    classes: int
    weights: dict[str, Tensor]
    position: Position = field(default_factory=Position)
    optimizer_states: tuple[OptimizerStates, OptimizerStates] = field(default_factory=lambda: ({}, {}))


def _find(path: Path, suffix: str | None) -> dict[str, Path]:
    """The files of one save, by their names without suffix. A single file is a generator."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the original's weights folder, or a generator's file.")
    saves: dict[str, dict[str, Path]] = {}
    for file in sorted((path if path.is_dir() else path.parent).iterdir()):
        if match := _FILE_NAME.fullmatch(file.name):
            saves.setdefault(match[2] or "", {})[match[1]] = file
    if not path.is_dir():
        own = next((files for files in saves.values() if path in files.values()), {})
        return {"G": path} | {name: file for name, file in own.items() if name == "state_dict"}
    usable = [name for name, files in saves.items() if files.keys() & {"G", "G_ema"}]
    if not usable:
        raise InputError(f"{path} holds no G.pth, G_ema.pth or G.safetensors. Give the folder that does.")
    chosen = str(suffix).removeprefix("_") if suffix is not None else usable[0] if len(usable) == 1 else ""
    if chosen not in usable:
        raise InputError(f"{path} holds the saves {sorted(usable)}. Choose one with the setting `suffix`.")
    return saves[chosen]


def _read_state(files: Mapping[str, Path], folder: Path) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The run's counters and its config. Both may be empty."""
    state = read_inert(files["state_dict"]) if "state_dict" in files else {}
    state = state if isinstance(state, Mapping) else {}
    config = state.get("config")
    if config is None and (file := folder / "config.json").is_file():
        try:
            config = json.loads("\n".join(read_lines(file)))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{file} is not valid JSON ({error}). Correct it, or move it away.") from None
    return state, config if isinstance(config, Mapping) else {}


def _recorded_settings(config: Mapping[str, Any], origin: Path) -> dict[str, Any]:
    for name, computed in _COMPUTED.items():
        if config.get(name, computed[0]) not in computed:
            raise InputError(f"{origin} was trained with {name} {config[name]}, and we compute only {computed[0]}.")
    numbers = {name: value for name, value in config.items() if isinstance(value, int | float)}
    if texts := [name for name in _CARRIED if isinstance(config.get(name), str)]:
        raise InputError(f"The config of {origin} has {texts[0]} as text. Write the number without quotes.")
    settings: dict[str, Any] = {ours: numbers[theirs] for theirs, ours in _CARRIED.items() if theirs in numbers}
    if numbers.keys() >= {"G_B1", "G_B2"}:
        settings["optimizer.betas"] = [float(numbers["G_B1"]), float(numbers["G_B2"])]
    if numbers.get("G_batch_size", 0) > numbers.get("batch_size", 0):  # The original takes the larger.
        settings["g_batch_size"] = numbers["G_batch_size"]
    if config.get("ema") is False:
        settings["ema_decay"] = 0.0
    return settings | {f"{name}_activation": "relu" for name in "gd" if f"{name.upper()}_nl" in config}


def _whole_number(value: Any) -> int:
    return value if isinstance(value, int) and value > 0 else 0


def read(path: Path, given: Mapping[str, Any], suffix: str | None) -> Run:
    files = _find(path, suffix)
    state, config = _read_state(files, path if path.is_dir() else path.parent)
    networks = {name: named_tensors(read_inert(files[name])) for name in ("G", "G_ema", "D") if name in files}
    generator, discriminator = networks.get("G", networks.get("G_ema", {})), networks.get("D")
    recorded = _recorded_settings(config, path)
    try:
        sizes, classes = generator_sizes(generator, given.get("g_depth") or _whole_number(config.get("G_depth")) or 2)
        sizes |= {} if discriminator is None else discriminator_sizes(discriminator, sizes)
    except (LookupError, ArithmeticError, ValueError):
        raise InputError(
            f"{path} holds no whole BigGAN of Brock's BigGAN-PyTorch, whose weights are named linear, blocks and "
            "output_layer. (TF Hub's weights, and their ports, are of other networks.) Give other files."
        ) from None
    assumed: dict[str, Any] = {name: value for name, value in _ASSUMED.items() if name not in recorded}
    if discriminator is None:
        say(f"{path} has no discriminator, so that starts afresh. Sampling does not need it.")
        assumed["d_channels"] = sizes["g_channels"]
    settings = settle(path, determined=sizes, assumed=assumed, given=given, recorded=recorded)
    weights = convert(generator, "generator") | convert(networks.get("G_ema", generator), "averaged")
    if discriminator is None:
        return Run(settings, classes, weights)

    def states(name: str, tensors: dict[str, Tensor], ours: str) -> OptimizerStates:
        saved = read_inert(files[f"{name}_optim"]) if f"{name}_optim" in files else None
        return adam_states(saved, parameters_of(tensors), partial(convert, network=ours))[0]

    optimizers = states("G", generator, "generator"), states("D", discriminator, "discriminator")
    position = Position(_whole_number(state.get("itr")), _whole_number(state.get("epoch")))
    return Run(settings, classes, weights | convert(discriminator, "discriminator"), position, optimizers)


def read_model(kind: type[Model], path: Path, settings: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    """The setting `suffix` picks a save, such as `best0`. `classes` names the classes: a list, or a text file."""
    suffix, names = settings.pop("suffix", None), settings.pop("classes", None)
    run = read(path, settings, suffix)
    assets = class_assets(run.classes if names is None else names)
    if len(assets["classes"]) != run.classes:
        raise InputError(f"{path} has {run.classes:,} classes, but `classes` names {len(assets['classes']):,}.")
    weights = run.weights
    if "discriminator.output.weight" not in weights:
        with seeded_cpu(0):
            blank: Any = kind(**run.settings)
            weights = weights | Discriminator(blank.architecture, run.classes, blank.init).state_dict(
                prefix="discriminator."
            )
    model = with_weights(kind, run.settings, assets, weights, path)
    return model, continuation(model, run.position, *run.optimizer_states)
