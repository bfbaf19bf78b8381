"""Finding the latents and classes whose images lie nearest to given ones."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.biggan import sampling
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.network.spectral import fixed_weights
from lightning_models.core.reporting import progress_bar

UNKNOWN = -1
"""The label of an image whose class is to be found."""
_DRAWS, _DRAWS_OF_A_CLASS = 512, 64
_STARTS = 8
_HALVINGS = (0.1, 0.2, 0.35)  # At these shares of the steps, the worse half of an image's starts is dropped.
_RATE = 0.25
# A pull towards zero keeps z among the latents that the generator knows, so that the images between two look right.
_PRIOR, _EARLY_PRIOR = 2e-3, 0.09
_EARLY_ABSOLUTE = 0.3  # With the strong early pull, the absolute error leads past most of the squared one's minima.


class Projection(NamedTuple):
    """`model.sample(labels, z=z)` gives the images."""

    z: Tensor
    labels: Tensor
    error: Tensor
    """Each image's mean squared error, for levels in [-1, 1]."""


def _starts(generator: Generator, classes: int, images: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """z [images, starts, size] and labels [images, starts]: the nearest of many draws, of all classes if it may."""
    size, starts = generator.architecture.latent_size, {}
    for label in labels.unique().tolist():
        drawn = np.arange(max(_DRAWS, classes)) % classes if label == UNKNOWN else np.full(_DRAWS_OF_A_CLASS, label)
        z, of_z = sampling.noise(drawn, sampling.count_variants(drawn), size, seed), torch.from_numpy(drawn)
        parts = zip(z.split(_DRAWS_OF_A_CLASS), of_z.split(_DRAWS_OF_A_CLASS), strict=True)
        small = torch.cat([_thumbnails(sampling.generate(generator, *part)) for part in parts])
        for row in (labels == label).nonzero()[:, 0].tolist():
            order = (small - _thumbnails(images[row, None])).square().sum(1).argsort()
            best = order[np.argsort(sampling.count_variants(drawn[order.numpy()]), kind="stable")[:_STARTS]]
            is_repeat = torch.from_numpy(sampling.count_variants(drawn[best.numpy()]) > 0)
            starts[row] = z[best] * is_repeat[:, None], of_z[best]  # A class's first start is its centre.
    z, found = (torch.stack([starts[row][part] for row in range(len(images))]) for part in range(2))
    return z, found


def _thumbnails(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, images.shape[2] // 16).flatten(1).cpu()


def _descend(generator: Generator, images: Tensor, z: Tensor, labels: Tensor, steps: int) -> Projection:
    weight, rows = next(generator.parameters()), torch.arange(len(images), device=images.device)[:, None]

    def differences(z: Tensor, labels: Tensor) -> Tensor:
        """[images, starts, pixels]."""
        drawn: Tensor = generator(z.flatten(0, 1).to(weight), labels.flatten()).float()
        return (torch.unflatten(drawn, 0, labels.shape) - images[:, None]).flatten(2)

    ends = [round(share * steps) for share in (0, *_HALVINGS, 1)]
    for first, stop in pairwise(ends):
        optimizer = torch.optim.Adam([z := z.clone().requires_grad_()], betas=(0.9, 0.99))
        for step in range(first, stop):
            optimizer.param_groups[0]["lr"] = _RATE * math.cos(math.pi / 2 * step / steps) ** 2
            optimizer.zero_grad()
            early, difference = max(1 - 1.5 * step / steps, 0), differences(z, labels)
            loss = torch.lerp(difference.square().mean(2), _EARLY_ABSOLUTE * difference.abs().mean(2), early)
            (loss + (_PRIOR + _EARLY_PRIOR * early**3) * z.square().mean(2)).sum().backward()
            optimizer.step()
        error = differences(z := z.detach(), labels).square().mean(2)
        kept = error.argsort(1)[:, : max(labels.shape[1] // 2, 1)]
        z, labels, error = z[rows, kept], labels[rows, kept], error[rows, kept]
    return Projection(z[:, 0].cpu(), labels[:, 0].cpu(), error[:, 0].cpu())


def project(generator: Generator, classes: int, images: Tensor, labels: Tensor, steps: int, seed: int) -> Projection:
    """For [count, 3, side, side] in [-1, 1]. The generator is in eval mode, and no image sways another's result."""
    device, found = next(generator.parameters()).device, []
    count = max(sampling.images_at_once(generator) // _STARTS, 1)
    with torch.inference_mode(False), torch.enable_grad():  # A Trainer predicts in inference mode.
        images = images.to(device, torch.float32, copy=True)
        parts = (x.to(device).split(count) for x in (images, *_starts(generator, classes, images, labels.cpu(), seed)))
        with fixed_weights(generator), progress_bar("Projecting", len(images), "images") as bar:
            for some, z, of_z in zip(*parts, strict=True):
                found.append(_descend(generator, some, z, of_z, steps))
                bar.update(len(some))
    return Projection(*(torch.cat(parts) for parts in zip(*found, strict=True)))
