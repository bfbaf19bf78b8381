"""The weights' names in fairseq, old and new, and in NVIDIA's fork; and what they say about the architecture."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_models.checkpoints.importing import count_numbered, renamed

SOURCE_TABLE, TARGET_TABLE = "network.encoder.embedding.tokens.weight", "network.decoder.embedding.tokens.weight"
OUTPUT_TABLE, OUTPUT_BIAS = "network.output.weight", "network.output.bias"
FIRST_FEED_FORWARD = "network.encoder.layers.0.feed_forward.expand.weight"
_MARKERS = (".version", "._float_tensor", ".positions_buffer", ".embed_positions.weights")
_RENAMES = {
    # NVIDIA's and fairseq's older names, to fairseq's present ones.
    r"\.ln\.": ".",
    r"\.([qkv]_proj)_weight$": r".\1.weight",
    r"\.(layer_norms\.0|maybe_ln1)\.": ".self_attn_layer_norm.",
    r"^(decoder\..*)\.layer_norms\.1\.": r"\1.encoder_attn_layer_norm.",
    r"\.(layer_norms\.[12]|maybe_ln2)\.": ".final_layer_norm.",
    r"^decoder\.embed_out$": "decoder.output_projection.weight",
    # And those to ours.
    r"\.embed_tokens\.": ".embedding.tokens.",
    r"\.embed_positions\.weight": ".embedding.positions.weight",
    r"\.self_attn_layer_norm\.": ".self_attention_norm.",
    r"\.encoder_attn_layer_norm\.": ".cross_attention_norm.",
    r"\.final_layer_norm\.": ".feed_forward_norm.",
    r"\.layer_norm\.": ".norm.",
    r"\.self_attn\.": ".self_attention.",
    r"\.encoder_attn\.": ".cross_attention.",
    r"\.out_proj\.": ".out.",
    r"\.fc1\.": ".feed_forward.expand.",
    r"\.fc2\.": ".feed_forward.contract.",
    r"^decoder\.output_projection\.": "output.",
}
_STACKED = [
    ("self_attention", "query_key_value", "qkv"),
    ("cross_attention", "query", "q"),
    ("cross_attention", "key_value", "kv"),
]


def without_markers(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the buffers that only record a version or a device, or that hold sinusoids."""
    return {name: value for name, value in weights.items() if not name.endswith(_MARKERS)}


def is_nvidias(weights: Mapping[str, Tensor]) -> bool:
    return any(name.endswith("in_proj_weight_q") for name in weights)


def our_name(name: str) -> str:
    """For a weight that is not one of the attention's input projections."""
    return next(iter(renamed({name: torch.empty(0)}, _RENAMES)))


def _with_separate_projections(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    separate = {}
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(.*)\.in_proj_(weight|bias)_([qkv])", name):  # NVIDIA multiplies from the right.
            separate[f"{match[1]}.{match[3]}_proj.{match[2]}"] = tensor.t()
        elif match := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):
            parts = zip("qkv", tensor.tensor_split(3), strict=True)
            separate |= {f"{match[1]}.{letter}_proj.{match[2]}": part for letter, part in parts}
        else:
            separate[name] = tensor
    return separate


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors under the originals' names, weights or their moments alike, under ours."""
    converted = renamed(_with_separate_projections(tensors), _RENAMES)
    for block, stacked, letters in _STACKED:
        first = f"{block}.{letters[0]}_proj"
        for name in [name for name in converted if first in name]:
            parts = [name.replace(first, f"{block}.{letter}_proj") for letter in letters]
            if all(part in converted and converted[part].shape == converted[name].shape for part in parts):
                converted[name.replace(first, f"{block}.{stacked}")] = torch.cat([converted.pop(p) for p in parts])
    return converted


def architecture_settings(weights: Mapping[str, Tensor], norms_first: bool | None) -> dict[str, Any]:
    """The settings that converted weights determine. Old pre-norm files have no final norms to show it by."""
    source, target, output = weights[SOURCE_TABLE], weights[TARGET_TABLE], weights[OUTPUT_TABLE]
    normed = [stack for stack in ("encoder", "decoder") if f"network.{stack}.norm.weight" in weights]
    dim, ffn_dim = source.shape[1], len(weights[FIRST_FEED_FORWARD])
    decoder_ffn_dim = len(weights[FIRST_FEED_FORWARD.replace("encoder", "decoder")])
    settings = {
        "dim": dim,
        "ffn_dim": ffn_dim,
        "variant.decoder_dim": None if target.shape[1] == dim else target.shape[1],
        "variant.decoder_ffn_dim": None if decoder_ffn_dim == ffn_dim else decoder_ffn_dim,
        "encoder_layers": count_numbered(weights, r"network\.encoder\.layers\.(\d+)"),
        "decoder_layers": count_numbered(weights, r"network\.decoder\.layers\.(\d+)"),
        "norm": "pre" if normed or norms_first else "post",
        "tie_embeddings": "none" if not target.equal(output) else "all" if source.equal(target) else "decoder",
        "attention_bias": "network.encoder.layers.0.self_attention.out.bias" in weights,
        "positions": "sinusoidal",
    }
    if settings["norm"] == "pre":
        settings["final_norm"] = ("none", *normed[:1], "both")[len(normed)]
    if (positions := weights.get("network.encoder.embedding.positions.weight")) is not None:
        settings |= {"positions": "learned", "max_positions": len(positions) - 2}
    return settings
