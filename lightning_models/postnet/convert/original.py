"""Reading the checkpoints of Transformer-TTS and of Parakeet."""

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
    only_parameters,
    renamed,
    settle,
)
from lightning_models.checkpoints.loading import Model, with_weights
from lightning_models.checkpoints.pickles import read_inert
from lightning_models.core.loops import Position
from lightning_models.core.settings import as_nested, plain
from lightning_models.errors import InputError
from lightning_models.postnet.features import PostNetFeatures

_TRANSFORMER_TTS = {
    r"^pre_projection\.conv": "input",
    r"^post_projection\.conv": "output",
    r"^cbhg\.": "",
    r"^convbank_list\.(\d+)": r"bank.\1.convolution",
    r"^batchnorm_list\.(\d+)": r"bank.\1.norm",
    r"^conv_projection_1": "merge.convolution",
    r"^batchnorm_proj_1": "merge.norm",
    r"^conv_projection_2": "projection.convolution",
    r"^batchnorm_proj_2": "projection.norm",
    r"linears\.(\d+)\.linear_layer": r"\1.transform",
    r"gates\.(\d+)\.linear_layer": r"\1.gate",
    r"^gru\.(\w+)_l(\d+)_reverse": r"grus.\2.back.\1_l0",
    r"^gru\.(\w+)_l(\d+)": r"grus.\2.ahead.\1_l0",
}
_PARAKEET = {
    r"^pre_proj(\.conv)?\b": "input",
    r"^post_proj(\.conv)?\b": "output",
    r"^cbhg\.": "",
    r"\.conv\.conv\.": ".",
    r"^conv_list_(\d+)": r"bank.\1.convolution",
    r"^batchnorm_list_(\d+)": r"bank.\1.norm",
    r"linears_(\d+)(\.linear)?": r"\1.transform",
    r"gates_(\d+)(\.linear)?": r"\1.gate",
    r"\._mean$": ".running_mean",
    r"\._variance$": ".running_var",
    **{old: new for old, new in _TRANSFORMER_TTS.items() if old[-1].isdigit()},
}
_OUTER = ("network.input.weight", "network.output.weight")


def _from_transformer_tts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.flatten(1) if name in _OUTER else x for name, x in renamed(tensors, _TRANSFORMER_TTS).items()}


def _from_parakeet(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for name, tensor in tensors.items():
        if re.search(r"\.(linears_|gates_|fc_).*\.weight$", name):  # Paddle's are [in, out].
            tensor = tensor.T
        if (gru := re.match(r"cbhg\.(fc|gru)_(forward|reverse)(\d+)\.(?:\w+\.)?(\w+)$", name)) is None:
            converted[name] = tensor.squeeze(2) if tensor.dim() == 4 else tensor
            continue
        ours, kind = f"grus.{int(gru[3]) - 1}.{'ahead' if gru[2] == 'forward' else 'back'}", gru[4]
        if gru[1] == "fc":
            converted[f"{ours}.projection.{kind}"] = tensor
            continue
        # The weight's shape misleads: in flat order it is the gates' [size, 2 * size] and the candidate's [size, size].
        parts = tensor.flatten().split([2 * tensor.numel() // 3, tensor.numel() // 3])
        for part, values in zip(("gates", "candidate"), parts, strict=True):
            converted[f"{ours}.{part}.{kind}"] = values.view(len(tensor), -1).T if kind == "weight" else values
    return {name: x.flatten(1) if name in _OUTER else x for name, x in renamed(converted, _PARAKEET).items()}


def read(path: Path, given: Mapping[str, Any]) -> Original:
    contents = read_inert(path)
    fields = contents if isinstance(contents, Mapping) else {}
    tensors = named_tensors(fields.get("model", fields))
    is_parakeet = not tensors.keys().isdisjoint(("pre_proj.conv.weight", "pre_proj.weight"))  # The last is v0.1.0's.
    try:
        weights = _from_parakeet(tensors) if is_parakeet else _from_transformer_tts(tensors)
        (width, bands), bins = weights[_OUTER[0]].shape, len(weights[_OUTER[1]])
    except (LookupError, ValueError, RuntimeError):
        raise InputError(
            f"{path} holds no post-net of Transformer-TTS or Parakeet, whose weights are named cbhg and so on. "
            "Give a checkpoint_postnet_*.pth.tar or a .pdparams file."
        ) from None
    for name in [name for name in weights if name.endswith("running_mean")]:
        weights.setdefault(name.replace("running_mean", "num_batches_tracked"), torch.tensor(0))
    determined = {
        "features.n_mels": bands,
        "features.n_fft": 2 * (bins - 1),
        "channels": width,
        "bank_size": count_numbered(weights, r"network\.bank\.(\d+)"),
        "highway_layers": count_numbered(weights, r"network\.highway\.(\d+)"),
        "gru_layers": count_numbered(weights, r"network\.grus\.(\d+)"),
        "gru_cell": "parakeet" if is_parakeet else "torch",
    }
    settings = settle(path, determined=determined, assumed={"features": plain(PostNetFeatures())}, given=given)
    if (sizes := settings["features"])["win_length"] > sizes["n_fft"]:
        raise InputError(
            f"{path} has {bins} bins, so n_fft is {sizes['n_fft']} and win_length cannot be {sizes['win_length']}. It "
            f"does not record its audio settings: {as_nested('features', 'sample_rate', 'win_length', 'hop_length')}."
        )
    states, step = adam_states(fields.get("optimizer"), only_parameters(tensors), _from_transformer_tts)
    named_step = re.fullmatch(r"(?:checkpoint_postnet_|step-)?(\d{1,9})\.(?:pdparams|pth\.tar)", path.name)
    return Original(settings, weights, Position(step or (int(named_step[1]) if named_step else 0)), states)


def read_model(kind: type[Model], path: Path, settings: dict[str, Any]) -> tuple[Model, dict[str, Any]]:
    original = read(path, settings)
    model = with_weights(kind, original.settings, {}, original.weights, path)
    return model, continuation(model, original.position, original.optimizer_states)
