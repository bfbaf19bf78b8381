"""WaveGlow as an ONNX graph."""

import torch

from lightning_models.checkpoints.onnx_graphs import Graph, write_onnx
from lightning_models.core.settings import plain
from lightning_models.errors import InputError
from lightning_models.files.remote import Location
from lightning_models.waveglow.network.flows import WaveGlowNetwork
from lightning_models.waveglow.synthesis import FoldedNetwork


def write_graph(network: WaveGlowNetwork, path: Location) -> None:
    if not network.is_foldable():
        raise InputError(
            "The graph is of the stock network, and this one has hooks or parts of its own. Merge its adapters, make "
            "its pruning permanent, or export it as safetensors."
        )
    features, folded = network.architecture.features, FoldedNetwork(network)
    inputs = {
        "mel": (torch.zeros(2, features.n_mels, 9, device=folded.device), {0: "batch", 2: "frames"}),
        "noise": (torch.zeros(2, 9, features.hop_length, device=folded.device), {0: "batch", 1: "frames"}),
    }
    write_onnx(Graph(folded.at_once, inputs, "audio", {"features": plain(features)}), network, path)
