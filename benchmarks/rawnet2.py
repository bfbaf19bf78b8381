"""The default RawNet2 with VoxCeleb2's 6,112 speakers: a training step, and embedding."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.measure import Step
from benchmarks.plain.rawnet2 import embeddings
from benchmarks.race import Workload
from benchmarks.runners import inference_runners, training_runners, training_step
from lightning_models import RawNet2
from lightning_models.checkpoints.loading import with_weights
from lightning_models.rawnet2 import RawNet2Network
from lightning_models.rawnet2.windows import cut_windows, mono


def training(tuned: bool, device: torch.device) -> Step:
    network, crops, labels = (
        x.to(device) for x in (RawNet2Network(speakers=6112), torch.randn(4, 59_049), torch.arange(4))
    )
    forward = network if tuned else partial(embeddings, network)
    return training_step(
        network, lambda: F.cross_entropy(network.logits(forward(crops)), labels), tuned=tuned, amsgrad=True
    )


def embedding(tuned: bool, device: torch.device) -> Step:
    weights = {f"network.{name}": value for name, value in RawNet2Network().state_dict().items()}
    model = with_weights(RawNet2, {}, {"speakers": [], "named": False}, weights, "new weights").to(device)
    clips = list(torch.randn(4, 150_000).numpy())
    if tuned:
        return partial(model.embed, clips)
    windows = [
        torch.from_numpy(np.stack(list(cut_windows([mono(clip)], *model.windowing[1:])))).to(device) for clip in clips
    ]
    network = model.network.eval().requires_grad_(False)
    return partial(lambda *parts: torch.stack([embeddings(network, part).mean(0) for part in parts]), *windows)


WORKLOADS = [
    Workload("RawNet2, a step on 4 crops", 136.6, (4, "crops/s"), training_runners(training), 5),
    Workload("RawNet2, embedding 4 x 150,000 samples", 136.5, (600, "kHz"), inference_runners(embedding), 5),
]
