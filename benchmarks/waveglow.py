"""The default WaveGlow: a training step, vocoding, and the memory of training."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Step, in_new_process
from benchmarks.plain import waveglow as plain
from benchmarks.race import Workload
from benchmarks.runners import inference_runners, training_runners, training_step
from lightning_models import WaveGlow


def _mel(frames: int) -> Tensor:
    return torch.empty(1, 80, frames).uniform_(-11, 1)


def _loss(model: WaveGlow, tuned: bool, samples: int = 8000) -> Callable[[], Tensor]:
    audio = torch.randn(2, samples).to(model.device) / 10
    mel = model.mel(audio)
    return (lambda: model(audio, mel).loss()) if tuned else partial(plain.loss, model.network, audio, mel)


def _model(device: torch.device) -> WaveGlow:
    model = WaveGlow()
    for flow in model.network.each_flow():  # A new coupling does nothing, and so any code would agree with it.
        torch.nn.init.normal_(flow.wavenet.end.weight, std=0.01)
    return model.to(device)


def training(tuned: bool, device: torch.device) -> Step:
    model = _model(device)
    return training_step(model, _loss(model, tuned), tuned=tuned)


def vocoding(tuned: bool, device: torch.device) -> Step:
    model, mel, z = _model(device).requires_grad_(False), _mel(172).to(device), torch.randn(1, 8, 5504)
    if tuned:
        return partial(model.vocode, mel, noise=z.split([2, 2, 4], dim=1)[::-1])
    return partial(plain.vocoder(model.network), z.to(device), mel)


WORKLOADS = [
    Workload("WaveGlow, a step on 2 x 8,000 samples", 974.0, (16, "kHz"), training_runners(training), 3),
    Workload("WaveGlow, vocoding 172 frames", 894.2, (44.032, "kHz"), inference_runners(vocoding), 3),
]


def _kept_bytes(loss: Callable[[], Tensor]) -> int:
    """What autograd holds after the forward pass, each storage counted once."""
    storages = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss()
    return sum(storage.nbytes() for storage in storages.values())


def _activations(tuned: bool, recompute: bool) -> float:
    """Kilobytes for each further sample, so that weights do not count. A recomputed flow's own are added."""
    model = WaveGlow(recompute=recompute)
    short, long = (_kept_bytes(_loss(model, tuned, samples)) for samples in (512, 1536))
    return (long - short) / 2048 / 1000 + (_activations(True, False) / len(model.network.flows) if recompute else 0)


def activations() -> None:
    print("| WaveGlow's activations | kB a sample |\n|---|---|")
    for name, options in {"Plain": (False, False), "Ours": (True, False), "With `recompute`": (True, True)}.items():
        print(f"| {name} | {in_new_process(_activations, *options):.1f} |", flush=True)
