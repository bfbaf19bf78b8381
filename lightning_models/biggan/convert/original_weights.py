"""The original's tensors under our names, and the architecture that their shapes show."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_models.biggan.network.architecture import (
    DISCRIMINATOR_WIDTHS,
    GENERATOR_WIDTHS,
    START_SIZE,
    Architecture,
)
from lightning_models.checkpoints.importing import renamed

_Tensors = Mapping[str, Tensor]
_PLACE = re.compile(r"blocks\.(\d+)\.(\d+)\.")
_BUFFER = re.compile(r"\.(u\d+|sv\d+|(stored|running)_(mean|var)|accumulation_counter|num_batches_tracked)$")
_UNUSED = re.compile(r"\.((u|sv)[1-9]\d*|accumulation_counter|num_batches_tracked)$")  # Only `u0` scales a weight.
_RENAMES = {
    r"\.bn\.": ".",
    r"\.stored_": ".running_",
    r"^output_layer\.0\.bias": "output_norm.shift",
    r"^output_layer\.0": "output_norm",
    r"^output_layer\.[12]": "output",  # The Ascend port has no batch norm before it.
    r"^(shared|embed)\.": "embedding.",
    r"^input_conv": "input",
    r"\.conv_sc\.": ".shortcut.",
    r"\.bias\.": ".shift.",
    r"\.theta\.": ".query.",
    r"\.phi\.": ".key.",
    r"\.g\.": ".value.",
    r"\.o\.": ".mix.",
    r"\.u0$": ".left",
    r"\.sv0$": ".sigma",
    **{rf"\.bn{number + 1}\.": f".norms.{number}." for number in range(4)},
    **{rf"\.conv{number + 1}\.": f".convs.{number}." for number in range(4)},
}


def parameters_of(tensors: _Tensors) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not _BUFFER.search(name)}


def _places(tensors: _Tensors, ending: str = "") -> list[tuple[int, int]]:
    """The two indices of each block that has a tensor with this ending, in order."""
    matches = (_PLACE.match(name) for name in tensors if name.endswith(ending))
    return sorted({(int(match[1]), int(match[2])) for match in matches if match})


def convert(tensors: _Tensors, network: str) -> dict[str, Tensor]:
    numbers, flat = {place: number for number, place in enumerate(_places(tensors))}, {}
    for name, tensor in tensors.items():
        if _UNUSED.search(name):
            continue
        # After standing statistics, the original's own batch norm holds sums.
        count = tensors.get(f"{name.rpartition('.')[0]}.accumulation_counter")
        if ".stored_" in name and count is not None and count.sum() > 0:
            tensor = tensor / count.sum()
        tensor = tensor.flatten() if name.endswith(".u0") else tensor.squeeze() if name.endswith(".sv0") else tensor
        flat[_PLACE.sub(lambda match: f"blocks.{numbers[int(match[1]), int(match[2])]}.", name)] = tensor
    return renamed(flat, _RENAMES | {r"^linear": "output" if network == "discriminator" else "input"}, network)


def generator_sizes(tensors: _Tensors, depth: int) -> tuple[dict[str, Any], int]:
    """Also gives the number of classes. Only `depth` tells a deep generator's stages apart."""
    deep, blocks = "blocks.0.0.conv4.weight" in tensors, len(_places(tensors, "conv1.weight"))
    depth = depth if deep else 1
    resolution = START_SIZE << blocks // depth
    inputs, gain = tensors["linear.weight"].shape[1], tensors["blocks.0.0.bn1.gain.weight"]
    has_norm = "output_layer.1.weight" not in tensors
    sizes = {
        "resolution": resolution,
        "deep": deep,
        "g_channels": tensors[f"output_layer.{1 + has_norm}.weight"].shape[1] // GENERATOR_WIDTHS[resolution][-1],
        "g_attention": [2 * START_SIZE << block // depth for block, _ in _places(tensors, "gamma")],
        "g_spectral_norm": "linear.u0" in tensors,
        "g_output_norm": has_norm,
    }
    if "shared.weight" not in tensors:
        return sizes | {"conditioning": "per_layer", "z_size": inputs}, len(gain)
    classes, embedding = tensors["shared.weight"].shape
    is_split = gain.shape[1] > embedding
    sizes |= {"conditioning": "hierarchical" if is_split else "shared", "embedding_size": embedding}
    if deep:
        return sizes | {"g_depth": depth, "z_size": inputs - embedding}, classes
    return sizes | {"z_size": inputs * (blocks + 1 if is_split else 1)}, classes


def discriminator_sizes(tensors: _Tensors, known: Mapping[str, Any]) -> dict[str, Any]:
    resolution, deep = known["resolution"], known["deep"]
    channels = tensors["linear.weight"].shape[1] // DISCRIMINATOR_WIDTHS[resolution][-1]
    stages = Architecture(resolution, deep).discriminator_stages
    attended = dict.fromkeys(stages[stage].size for stage, _ in _places(tensors, "gamma"))
    sizes = {"d_channels": channels, "d_attention": list(attended)}
    if deep:
        return sizes | {"d_depth": len(_places(tensors, "conv1.weight")) // len(stages)}
    return sizes | {"d_wide": len(tensors["blocks.0.0.conv1.weight"]) == len(tensors["blocks.0.0.conv2.weight"])}
