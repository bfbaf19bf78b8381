"""RawNet2 as an ONNX graph, whitening included."""

import torch
from torch import Tensor

from lightning_models.checkpoints.onnx_graphs import Graph, write_onnx
from lightning_models.files.remote import Location
from lightning_models.rawnet2.inference import Verifier


def write_graph(verifier: Verifier, path: Location) -> None:
    network, (rate, window, overlap) = verifier.network, verifier.windowing
    parts = [torch.from_numpy(part).to(verifier.device) for part in verifier.scorer().whitening() or ()]

    def embed(waveform: Tensor) -> Tensor:
        embeddings: Tensor = network(waveform)
        return (embeddings - parts[0]) @ parts[1] if parts else embeddings

    axes = {0: "batch", 1: "samples"} if network.architecture.energy_hop else {0: "batch"}
    threshold = (
        None if verifier.scoring.as_norm else verifier.thresholds.cleanest
    )  # Under AS-norm it is not one of cosines.
    facts = {"sample_rate": rate, "window": window, "overlap": overlap, "threshold": threshold}
    facts |= {"trim_silence": True} if verifier.trim_silence else {}
    graph = Graph(embed, {"waveform": (torch.zeros(2, window, device=verifier.device), axes)}, "embedding", facts)
    write_onnx(graph, network, path)
