"""BigGAN's CIFAR-10 configuration: a training iteration, and sampling."""

from functools import partial

import torch

from benchmarks.measure import Step, Workload
from benchmarks.plain import biggan as plain
from lightning_models import BigGAN, load_recipe
from lightning_models.biggan.batch import Pictures
from lightning_models.biggan.contest import Iteration
from lightning_models.optim.optimizers import build_optimizer


def _model() -> BigGAN:
    return BigGAN(classes=10, **load_recipe("biggan/cifar10")["model"])


def _training(tuned: bool) -> Step:
    model = _model()
    generator, discriminator = model.generator, model.discriminator
    real = Pictures(torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (64,)))
    for_g, for_d = (build_optimizer(part, model.optimizer_settings, fused=tuned) for part in (generator, discriminator))
    if not tuned:
        generator.forward, discriminator.forward = (
            partial(plain.generate, generator),
            partial(plain.judge, discriminator),
        )

    def step() -> None:
        iteration = Iteration(generator, discriminator, model.rules, real)
        for optimizer in [for_d] * model.rules.d_steps + [for_g]:
            discriminator.requires_grad_(optimizer is for_d)
            optimizer.zero_grad()
            is_d = optimizer is for_d
            next(
                iteration.discriminator_losses(0, model.lecam_anchors) if is_d else iteration.generator_losses()
            ).backward()
            optimizer.step()
        model.update_average(model.ema_decay)

    return step


def _sampling(tuned: bool) -> Step:
    model, labels = _model().eval(), torch.arange(50) % 10
    return (
        partial(model.sample, labels)
        if tuned
        else partial(plain.generate, model.averaged, torch.randn(50, 128), labels)
    )


WORKLOADS = [
    Workload("BigGAN, an iteration at batch 16 with 4 D steps", 1274.4, _training, repeats=4),
    Workload("BigGAN, sampling 50", 168.1, _sampling, repeats=6),
]
