"""Using a trained generator: sampling, interpolating and projecting."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models.biggan import projection, sampling
from lightning_models.biggan.batch import collate
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.sampling import Classes, Label, Labels
from lightning_models.core.modes import inference
from lightning_models.datamodules.readers.images.levels import as_bytes
from lightning_models.errors import InputError

_STANDING_BATCH, _BLOCK = 64, 500
Noise = Tensor | np.ndarray


@dataclass(frozen=True)
class Sampler:
    """A generator and its classes' names. `BigGAN` describes the methods."""

    generator: Generator
    class_names: list[str]

    @property
    def latent_size(self) -> int:
        return self.generator.architecture.latent_size

    def generate(self, z: Tensor, labels: Tensor) -> Tensor:
        with inference(self.generator):
            return sampling.generate(self.generator, z, labels)

    def draw(self, labels: np.ndarray, variants: np.ndarray, seed: int | str, truncation: float | None) -> Tensor:
        """As bytes. An image follows from its class, its variant and the seed."""
        z = sampling.noise(labels, variants, self.latent_size, seed, truncation)
        return as_bytes(self.generate(z, torch.from_numpy(labels)))

    def draw_in_turn(self, count: int, seed: int, truncation: float | None) -> Tensor:
        """Of all classes, on the CPU."""
        if count < 1:
            raise InputError(f"samples must be above 0, but it is {count}.")
        labels = np.resize(np.arange(len(self.class_names)), count)
        blocks = (np.array_split(x, range(_BLOCK, count, _BLOCK)) for x in (labels, sampling.count_variants(labels)))
        return torch.cat([self.draw(*block, seed, truncation).cpu() for block in zip(*blocks, strict=True)])  # type: ignore[call-arg]

    def sample(self, labels: Labels, z: Noise | None, truncation: float | None, seed: int | None) -> Tensor:
        numbers = Classes(self.class_names).numbers(labels)
        return self.generate(
            sampling.given_or_drawn(z, numbers, self.latent_size, truncation, seed),
            torch.from_numpy(numbers),
        )

    def interpolate(
        self, start: Label, end: Label, steps: int, z: Noise | None, truncation: float | None, seed: int | None
    ) -> Tensor:
        if steps < 2:
            raise InputError(f"steps counts both ends, so it must be at least 2, but it is {steps}.")
        numbers = Classes(self.class_names).numbers([start, end])
        ends = sampling.given_or_drawn(z, numbers, self.latent_size, truncation, seed).float().cpu()
        return self.generate(*sampling.between(ends, numbers, len(self.class_names), steps))

    def project(self, images: Any, labels: Labels | None, steps: int, seed: int) -> projection.Projection:
        each = [images] if hasattr(images, "convert") or getattr(images, "ndim", None) == 3 else list(images)
        numbers = np.array([projection.UNKNOWN]) if labels is None else Classes(self.class_names).numbers(labels)
        if not each or len(numbers) not in (1, len(each)):
            raise InputError(f"There are {len(each)} images and {len(numbers)} labels. Give one for each, or for all.")
        if steps < 0:
            raise InputError(f"steps must be 0 or more, but it is {steps}.")
        pixels = collate(
            [(image, 0) for image in each], self.class_names, self.generator.architecture.resolution
        ).pixels
        pixels = pixels.detach().float() if pixels.is_floating_point() else pixels / 127.5 - 1
        return self.project_pixels(pixels, np.resize(numbers, len(each)), steps, seed)

    def project_pixels(self, pixels: Tensor, labels: np.ndarray, steps: int, seed: int) -> projection.Projection:
        with inference(self.generator):
            return projection.project(self.generator, len(self.class_names), pixels, torch.tensor(labels), steps, seed)

    def take_standing_statistics(self, batches: int, batch_size: int | None) -> None:
        if batches < 1:
            raise InputError(f"Standing statistics need at least one batch, not {batches}.")
        count, size = batch_size or _STANDING_BATCH, self.latent_size
        random = torch.Generator().manual_seed(0)
        z = torch.randn(batches, count, size, generator=random).to(next(self.generator.parameters()))
        labels = torch.randint(len(self.class_names), (batches, count), generator=random).to(z.device)
        with inference(self.generator):
            self.generator.take_standing_statistics(zip(z, labels, strict=True))
