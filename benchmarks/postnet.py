"""The default post-net: a training step, and magnitudes from a mel."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.measure import Step, Workload, training_step
from benchmarks.plain.postnet import magnitudes
from lightning_models.postnet import PostNetNetwork


def _training(tuned: bool) -> Step:
    network, mel, target = PostNetNetwork(), torch.rand(4, 400, 80), torch.rand(4, 400, 1025)
    forward = network if tuned else partial(magnitudes, network)
    return training_step(network, lambda: F.l1_loss(forward(mel), target), tuned=tuned)


def _inference(tuned: bool) -> Step:
    network = PostNetNetwork().eval().requires_grad_(False)
    return partial(network if tuned else partial(magnitudes, network), torch.rand(1, 800, 80))


WORKLOADS = [
    Workload("Post-net, a step on 4 x 400 frames", 131.1, _training, repeats=5),
    Workload("Post-net, 800 frames", 21.9, _inference, repeats=15),
]
