"""BigGAN's CIFAR-10 configuration: a training iteration, and sampling."""

from functools import partial

import torch

from benchmarks.measure import Step
from benchmarks.plain import biggan as plain
from benchmarks.race import Workload
from benchmarks.runners import inference_runners, training_runners, update
from lightning_models import BigGAN, kernels, load_recipe
from lightning_models.biggan.batch import Images
from lightning_models.biggan.iteration import Iteration
from lightning_models.optim.optimizers import build_optimizer


def _model(device: torch.device) -> BigGAN:
    return BigGAN(classes=10, **load_recipe("biggan/cifar10")["model"]).to(device)


def training(tuned: bool, device: torch.device) -> Step:
    model, fused = _model(device), tuned and kernels.has_fused_optimizers(device)
    generator, discriminator = model.generator, model.discriminator
    real = Images(
        torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8).to(device), torch.randint(10, (64,)).to(device)
    )
    for_g, for_d = (build_optimizer(part, model.optimizer_settings, fused=fused) for part in (generator, discriminator))
    if not tuned:
        generator.forward = partial(plain.generate, generator)
        discriminator.forward = partial(plain.discriminate, discriminator)

    def step() -> torch.Tensor:
        iteration = Iteration(generator, discriminator, model.iteration_settings, real)
        discriminator.requires_grad_(True)
        results = [
            update(for_d, next(iteration.discriminator_losses(model.discriminator_loss, 0, model.lecam_anchors)))
            for _ in range(model.iteration_settings.d_steps)
        ]
        discriminator.requires_grad_(False)
        results.append(update(for_g, next(iteration.generator_losses(model.generator_loss))))
        model.update_average(model.ema_decay)
        return torch.cat(results)

    return step


def sampling(tuned: bool, device: torch.device) -> Step:
    model, z, labels = _model(device).eval().requires_grad_(False), torch.randn(50, 128), torch.arange(50) % 10
    if tuned:
        return partial(model.sample, labels, z=z)
    return partial(lambda *inputs: plain.generate(model.averaged, *inputs), z.to(device), labels.to(device))


_TRAINERS = training_runners(training, tolerance=1e-2)  # Five updates amplify rounding.
WORKLOADS = [
    Workload("BigGAN, an iteration at batch 16 with 4 D steps", 1274.4, (64, "images/s"), _TRAINERS, 3),
    Workload("BigGAN, sampling 50", 168.1, (50, "images/s"), inference_runners(sampling), 5),
]
