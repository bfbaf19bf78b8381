"""A generator as an ONNX graph."""

import torch

from lightning_models.biggan.inference import Sampler
from lightning_models.biggan.network.spectral import fixed_weights
from lightning_models.checkpoints.onnx_graphs import Graph, write_onnx
from lightning_models.files.remote import Location


def write_graph(sampler: Sampler, path: Location) -> None:
    generator = sampler.generator
    z = torch.zeros(2, sampler.latent_size, device=next(generator.parameters()).device)
    inputs = {"z": (z, {0: "batch"}), "labels": (z[:, 0].long(), {0: "batch"})}
    with fixed_weights(generator):
        write_onnx(Graph(generator, inputs, "pictures", {"classes": sampler.class_names}), generator, path)
