"""Reading a fairseq checkpoint."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_models.errors import InputError
from lightning_models.reporting import say, warn
from lightning_models.storage.checkpoint import RECORD, read_tensors
from lightning_models.training.position import Position
from lightning_models.transformer.architecture import Architecture
from lightning_models.transformer.fairseq_vocabulary import find_vocabulary
from lightning_models.transformer.fairseq_weights import (
    OUTPUT_TABLE,
    SOURCE_TABLE,
    TARGET_TABLE,
    architecture_settings,
    convert,
    without_markers,
)
from lightning_models.transformer.vocabulary import Vocabulary

# Options that leave no trace in the weights' names, with the only value that we compute.
_COMPUTED = {
    "activation_fn": "relu",
    "no_scale_embedding": False,
    "no_token_positional_embeddings": False,
    "cross_self_attention": False,
}
_STORED_SETTINGS = {
    "heads": "encoder_attention_heads",
    "max_positions": "max_target_positions",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
}
_FILE_OPTIONS = ("source_dict", "target_dict", "tokenizer")


@dataclass
class Original:
    """A fairseq model in our terms."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]
    vocabulary: Vocabulary
    languages: list[str] | None
    position: Position
    optimizer_states: dict[str, dict[str, Tensor]]


def read(path: Path, given: Mapping[str, Any]) -> Original:
    """Read a checkpoint, or safetensors under fairseq's names, with the vocabulary's files beside it."""
    contents = read_tensors(path)
    if RECORD in contents:
        raise InputError(f"{path} is already a lightning-models checkpoint. Use it as it is.")
    stored = contents.get("model", contents)
    needed = (SOURCE_TABLE, TARGET_TABLE, "encoder.layers.0.fc1.weight")
    if not isinstance(stored, dict) or not all(isinstance(stored.get(name), Tensor) for name in needed):
        raise InputError(f"{path} holds no fairseq Transformer. Give the checkpoint.pt that fairseq-train wrote.")
    weights = without_markers(stored)
    weights.setdefault(OUTPUT_TABLE, weights.pop("decoder.embed_out", weights[TARGET_TABLE]))
    options = _options(contents)

    given = dict(given)
    files = {name: Path(value) for name in _FILE_OPTIONS if (value := given.pop(name, None)) is not None}
    codes = [given.pop(name, None) or options.get(name) for name in ("source_lang", "target_lang")]
    languages = [str(code) for code in codes] if all(codes) else None
    rows = len(weights[SOURCE_TABLE]), len(weights[TARGET_TABLE])
    vocabulary = find_vocabulary(path.parent, languages, rows, files)

    settings = _architecture(path, weights, options, given) | _training(options, rows[1]) | given
    step = (contents.get("optimizer_history") or [{}])[-1].get("num_updates", 0)
    epoch = max(((contents.get("extra_state") or {}).get("train_iterator") or {}).get("epoch", 1) - 1, 0)
    states = _adam_states(contents, weights, settings["tie_embeddings"]) if options.get("optimizer") == "adam" else {}
    return Original(settings, convert(weights), vocabulary, languages, Position(step, epoch), states)


def _options(contents: Mapping[str, Any]) -> dict[str, Any]:
    """The training command's options, which lie in `args` or in the sections of `cfg`."""
    config = contents.get("cfg") or {}
    names = ("task", "criterion", "optimization", "optimizer", "lr_scheduler", "model")
    options: dict[str, Any] = {}
    for name, section in [("args", contents.get("args")), *((name, config.get(name)) for name in names)]:
        values = dict(vars(section) if isinstance(section, argparse.Namespace) else section or {})
        for stack in ("encoder", "decoder"):  # Hydra configs nest these.
            if isinstance(nested := values.get(stack), dict):
                values |= {f"{stack}_{key}": value for key, value in nested.items()}
        options |= {key: value for key, value in values.items() if value is not None}
        if "_name" in values:
            options[name] = values["_name"]
    return options


def _architecture(
    path: Path, weights: Mapping[str, Tensor], options: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    heads = options.get("encoder_attention_heads")
    for name, value in (_COMPUTED | {"decoder_attention_heads": heads}).items():
        if options.get(name, value) != value:
            raise InputError(f"{path} was trained with {name}={options[name]}, and only {value} is computed here.")
    determined = architecture_settings(weights) | ({"heads": heads} if heads else {})
    for name, value in determined.items():
        if given.get(name, value) != value and (name, given[name]) != ("tie_embeddings", "none"):
            raise InputError(f"{path} has {name} {value}, not {given[name]}. Leave that setting out.")
    settings = {ours: options[theirs] for ours, theirs in _STORED_SETTINGS.items() if theirs in options} | determined
    if assumed := [name for name in _STORED_SETTINGS if name not in settings and name not in given]:
        listed = ", ".join(f"{name}={getattr(Architecture, name)}" for name in assumed)
        say(f"{path} does not record every setting, so the original's defaults are used: {listed}.")
    return settings


def _training(options: Mapping[str, Any], ids: int) -> dict[str, Any]:
    """The loss, optimiser and schedule, as far as they are stored and are ours too."""
    settings: dict[str, Any] = {}
    if "criterion" in options:  # fairseq spreads the smoothing over the other ids, and we over all of them.
        settings["label_smoothing"] = options.get("label_smoothing", 0.0) * ids / (ids - 1)
    if options.get("optimizer") == "adam":
        betas = re.findall(r"[\d.]+(?:e-?\d+)?", str(options.get("adam_betas", "0.9, 0.999")))
        settings["optimizer"] = {
            "name": "adamw",  # fairseq's Adam decays weights as AdamW does.
            "lr": options["lr"][0],
            "betas": tuple(map(float, betas)),
            "eps": options.get("adam_eps", 1e-8),
            "weight_decay": options.get("weight_decay", 0.0),
        }
    warmup, start = options.get("warmup_updates", 0), options.get("warmup_init_lr", -1)
    if options.get("lr_scheduler") == "inverse_sqrt":
        start = start if start >= 0 else 0.0 if warmup else options["lr"][0]
        settings["schedule"] = {"name": "inverse_sqrt", "warmup_steps": warmup, "warmup_init_lr": start}
    elif "lr_scheduler" in options:
        warn(f"The schedule {options['lr_scheduler']} is not carried over. To train on, set --model.schedule.")
    return settings


def _adam_states(
    contents: Mapping[str, Any], weights: Mapping[str, Tensor], tying: str
) -> dict[str, dict[str, Tensor]]:
    """Adam's state by our parameter names; empty where it is absent or, as after fp16 training, flattened."""
    shared = {"all": (TARGET_TABLE, OUTPUT_TABLE), "decoder": (OUTPUT_TABLE,), "none": ()}[tying]
    names = [name for name in weights if name not in shared]  # The optimiser numbers them in this order.
    saved = contents.get("last_optimizer_state") or {}
    numbers = [number for group in saved.get("param_groups", []) for number in group["params"]]
    states = [saved["state"][number] for number in numbers if number in saved["state"]]
    if [state["exp_avg"].shape for state in states] != [weights[name].shape for name in names]:
        return {}
    first, second = (
        convert({name: state[moment] for name, state in zip(names, states, strict=True)})
        for moment in ("exp_avg", "exp_avg_sq")
    )
    step = float(states[0]["step"])
    return {name: {"step": torch.tensor(step), "exp_avg": first[name], "exp_avg_sq": second[name]} for name in first}
