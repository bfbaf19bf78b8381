"""The default post-net: a training step, and magnitudes from a mel."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.measure import Step
from benchmarks.plain.postnet import magnitudes
from benchmarks.race import Workload
from benchmarks.runners import inference_runners, training_runners, training_step
from lightning_models.postnet import PostNetNetwork


def training(tuned: bool, device: torch.device) -> Step:
    network, mel, target = (x.to(device) for x in (PostNetNetwork(), torch.rand(4, 400, 80), torch.rand(4, 400, 1025)))
    forward = network if tuned else partial(magnitudes, network)
    return training_step(network, lambda: F.l1_loss(forward(mel), target), tuned=tuned)


def inference(tuned: bool, device: torch.device) -> Step:
    network = PostNetNetwork().eval().requires_grad_(False).to(device)
    return partial(network if tuned else lambda mel: magnitudes(network, mel), torch.rand(1, 800, 80).to(device))


WORKLOADS = [
    Workload("Post-net, a step on 4 x 400 frames", 131.1, (1600, "frames/s"), training_runners(training), 5),
    Workload("Post-net, 800 frames", 21.9, (800, "frames/s"), inference_runners(inference), 10),
]
