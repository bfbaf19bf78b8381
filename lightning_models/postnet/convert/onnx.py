"""The post-net as an ONNX graph."""

import torch

from lightning_models.checkpoints.onnx_graphs import Graph, write_onnx
from lightning_models.core.settings import plain
from lightning_models.files.remote import Location
from lightning_models.postnet.network import PostNetNetwork


def write_graph(network: PostNetNetwork, path: Location) -> None:
    features = network.architecture.features
    mel = torch.zeros(2, 20, features.n_mels, device=next(network.parameters()).device), {0: "batch", 1: "frames"}
    write_onnx(Graph(network, {"mel": mel}, "magnitude", {"features": plain(features)}), network, path)
