"""fairseq's weight names, and what their shapes say about the architecture."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_RENAMES = {
    "embed_tokens": "embedding.tokens",
    "embed_positions.weight": "embedding.positions",
    "self_attn_layer_norm": "self_attention_norm",
    "encoder_attn_layer_norm": "cross_attention_norm",
    "final_layer_norm": "feed_forward_norm",
    "layer_norm": "norm",
    "self_attn": "self_attention",
    "encoder_attn": "cross_attention",
    "out_proj": "out",
    "fc1": "feed_forward.expand",
    "fc2": "feed_forward.contract",
    "decoder.output_projection": "output",
}
_STACKED = [
    ("self_attention", "query_key_value", "qkv"),
    ("cross_attention", "query", "q"),
    ("cross_attention", "key_value", "kv"),
]
SOURCE_TABLE, TARGET_TABLE = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
OUTPUT_TABLE = "decoder.output_projection.weight"


def without_markers(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Drop the buffers that only record a version or a device."""
    return {name: value for name, value in weights.items() if not name.endswith((".version", "._float_tensor"))}


def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors under fairseq's names, weights or their moments alike, under ours."""
    converted = {}
    for name, tensor in tensors.items():
        for old, new in _RENAMES.items():
            name = re.sub(rf"\b{re.escape(old)}\b", new, name)
        converted[f"network.{name}"] = tensor.float()
    for block, stacked, letters in _STACKED:
        first = f"{block}.{letters[0]}_proj"
        for name in [name for name in converted if first in name]:
            parts = [name.replace(first, f"{block}.{letter}_proj") for letter in letters]
            if all(part in converted for part in parts):
                converted[name.replace(first, f"{block}.{stacked}")] = torch.cat([converted.pop(p) for p in parts])
    return converted


def architecture_settings(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The settings that the weights determine."""

    def depth(stack: str) -> int:
        return len({name.split(".")[2] for name in weights if name.startswith(f"{stack}.layers.")})

    source, target, output = weights[SOURCE_TABLE], weights[TARGET_TABLE], weights[OUTPUT_TABLE]
    settings = {
        "dim": source.shape[1],
        "ffn_dim": len(weights["encoder.layers.0.fc1.weight"]),
        "encoder_layers": depth("encoder"),
        "decoder_layers": depth("decoder"),
        "norm": "pre" if "encoder.layer_norm.weight" in weights else "post",
        "tie_embeddings": "none" if not target.equal(output) else "all" if source.equal(target) else "decoder",
        "attention_bias": "encoder.layers.0.self_attn.out_proj.bias" in weights,
        "positions": "sinusoidal",
    }
    if (positions := weights.get("encoder.embed_positions.weight")) is not None:
        settings |= {"positions": "learned", "max_positions": len(positions) - 2}
    return settings
