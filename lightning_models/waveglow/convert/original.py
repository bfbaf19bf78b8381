"""Reading NVIDIA's checkpoints: pickled modules of any age, and the plain dictionaries of torch.hub."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_models.checkpoints.importing import (
    Original,
    adam_states,
    continuation,
    count_numbered,
    named_tensors,
    renamed,
    settle,
)
from lightning_models.checkpoints.loading import Model, with_weights
from lightning_models.checkpoints.pickles import Inert, module_parameters, read_inert
from lightning_models.core.loops import Position
from lightning_models.core.settings import plain
from lightning_models.errors import InputError
from lightning_models.waveglow.features import WaveGlowFeatures

_RENAMES = {
    r"^upsample": "conditioner",
    r"^convinv\.(\d+)\.conv\.weight": r"flows.\1.mix",
    r"^WN\.(\d+)": r"flows.\1.wavenet",
    r"\.in_layers\.(\d+)": r".layers.\1.dilated",
    r"\.cond_layers\.(\d+)": r".layers.\1.conditioning",
    r"\.res_layers\.(\d+)": r".layers.\1.residual",
    r"\.skip_layers\.(\d+)": r".layers.\1.skip",
    "weight_v$": "direction",
    "weight_g$": "length",
}


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors in any of the original's layouts, under our names. Its later layouts stack several layers' rows."""
    layers, apart = count_numbered(tensors, r"WN\.0\.in_layers\.(\d+)"), dict[str, Tensor]()
    for name, tensor in tensors.items():
        if ".cond_layer." in name:
            parts = enumerate(tensor.chunk(layers))
            apart |= {name.replace(".cond_layer.", f".cond_layers.{index}."): part for index, part in parts}
        elif ".res_skip_layers." in name:
            kinds = ["skip"] if f"_layers.{layers - 1}." in name else ["res", "skip"]
            apart |= {
                name.replace("res_skip", kind): x for kind, x in zip(kinds, tensor.chunk(len(kinds)), strict=True)
            }
        else:
            apart[name] = tensor
    converted = renamed(apart, _RENAMES)
    for name, tensor in converted.items():
        if name.endswith((".mix", ".end.weight", ".length")):
            converted[name] = tensor.flatten() if name.endswith(".length") else tensor.flatten(1)
    return converted


def _with_weight_norm(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """People save models after `remove_weightnorm`. A weight is its own direction."""
    result = {}
    for name, tensor in weights.items():
        if not re.match(r"WN\.\d+\.(?!end\.).*\.weight$", name):
            result[name] = tensor
        elif f"{name}_v" not in weights:  # Otherwise it is a stale copy.
            result |= {f"{name}_v": tensor, f"{name}_g": torch.linalg.vector_norm(tensor, dim=(1, 2), keepdim=True)}
    return result


def _sizes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    flows = count_numbered(weights, r"convinv\.(\d+)")
    widths = [len(weights[f"convinv.{flow}.conv.weight"]) for flow in range(flows)]
    _, channels, kernel_size = weights["WN.0.in_layers.0.weight_v"].shape
    bands, _, upsample_kernel = weights["upsample.weight"].shape
    early_every = widths.count(widths[0])
    early = {"early_every": early_every, "early_size": widths[0] - widths[early_every] if early_every < flows else 0}
    layers = count_numbered(weights, r"WN\.0\.in_layers\.(\d+)")
    sizes = {"flows": flows, "layers": layers, "channels": channels, "kernel_size": kernel_size, "group": widths[0]}
    return sizes | early | {"upsample_kernel": upsample_kernel, "features.n_mels": bands}


def read(path: Path, given: Mapping[str, Any]) -> Original:
    contents = read_inert(path)
    fields = contents if isinstance(contents, Mapping) else {}
    model = fields.get("model", fields.get("state_dict", contents))
    determined = {}
    if isinstance(model, Inert):
        if model.kind.split(".")[-2:] == ["glow_old", "WaveGlow"]:
            raise InputError(
                f"{path} holds a glow_old.WaveGlow, which is another network under the same names: its odd flows "
                "swap their halves. We do not compute it. Use a checkpoint of glow.WaveGlow."
            )
        try:
            determined["features.hop_length"] = int(model.state["_modules"]["upsample"].state["stride"][0])
            model = module_parameters(model)
        except (AttributeError, LookupError, TypeError, ValueError):
            model = {}
    weights = _with_weight_norm(named_tensors(model))
    try:
        determined |= _sizes(weights)
        converted = convert(weights)
    except (LookupError, ValueError, RuntimeError):
        raise InputError(
            f"{path} holds no whole WaveGlow of NVIDIA's, whose weights are named upsample, WN and convinv. "
            "Give another file."
        ) from None
    settings = settle(path, determined=determined, assumed={"features": plain(WaveGlowFeatures())}, given=given)
    if isinstance(rate := fields.get("learning_rate"), float):
        settings.setdefault("optimizer", {}).setdefault("lr", rate)
    states, step = adam_states(fields.get("optimizer"), weights, convert)
    if isinstance(iteration := fields.get("iteration"), int):  # It is saved after its update, and counts from 0.
        step = iteration + 1
    return Original(settings, converted, Position(step), states)


def read_model(kind: type[Model], path: Path, settings: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    original = read(path, settings)
    model = with_weights(kind, original.settings, {}, original.weights, path)
    return model, continuation(model, original.position, original.optimizer_states)
