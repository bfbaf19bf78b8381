"""Using a trained BigGAN: sampling, interpolating and projecting, all with the averaged generator."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_models.biggan import projection, sampling
from lightning_models.biggan.batch import collate
from lightning_models.biggan.iteration import IterationSettings
from lightning_models.biggan.network.architecture import Architecture
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.sampling import Classes, Label, Labels
from lightning_models.core.persistent import PersistentModule
from lightning_models.errors import InputError

_STANDING_BATCH = 64
_Noise = Tensor | np.ndarray


class BigGANInference(PersistentModule[Architecture]):
    averaged: Generator
    iteration_settings: IterationSettings

    def train(self, mode: bool = True) -> Self:
        """The averaged generator stays in eval mode, since in the other each call would move its statistics."""
        super().train(mode)
        if self.assets is not None:
            self.averaged.eval()
        return self

    @property
    def class_names(self) -> list[str]:
        self.require_network()
        assert self.assets is not None
        return list(self.assets["classes"])

    def _generate(self, z: Tensor, labels: Tensor) -> Tensor:
        with self.inference():
            return sampling.generate(self.averaged, z, labels)

    def sample(
        self, labels: Labels, *, z: _Noise | None = None, truncation: float | None = None, seed: int | None = None
    ) -> Tensor:
        """An image of the averaged generator for each label, as [count, 3, side, side] in [-1, 1].

        Args:
            labels: Classes, by name or number.
            z: The latents, in place of drawing them: a row for each label, or one for all.
            truncation: Draw z from within this many standard deviations. Less gives cleaner, more alike images.
            seed: With it, the n-th image of a class is always the same. Without, each call gives new ones.
        """
        numbers = Classes(self.class_names).numbers(labels)
        return self._generate(
            sampling.given_or_drawn(z, numbers, self.architecture.latent_size, truncation, seed),
            torch.from_numpy(numbers),
        )

    def interpolate(
        self,
        start: Label,
        end: Label,
        steps: int = 10,
        *,
        z: _Noise | None = None,
        truncation: float | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """`steps` images along the straight line between the two of `sample([start, end], ...)`.

        The same class twice moves z alone, and one row of `z` moves the class alone.
        """
        if steps < 2:
            raise InputError(f"steps counts both ends, so it must be at least 2, but it is {steps}.")
        numbers = Classes(self.class_names).numbers([start, end])
        ends = sampling.given_or_drawn(z, numbers, self.architecture.latent_size, truncation, seed).float().cpu()
        return self._generate(*sampling.between(ends, numbers, len(self.class_names), steps))

    def project(
        self, images: Any, labels: Labels | None = None, *, steps: int = 300, seed: int = 0
    ) -> projection.Projection:
        """The `z` and `labels` with which `sample` comes nearest to `images`, and each one's squared `error`.

        Args:
            images: One or several of the model's size: Pillow images, or arrays of bytes or of floats in [-1, 1].
            labels: Their classes, or one for all. Without them, they are searched for.
            steps: The steps of Adam on each latent.
            seed: That of the draws which the search starts from.
        """
        each = [images] if hasattr(images, "convert") or getattr(images, "ndim", None) == 3 else list(images)
        numbers = np.array([projection.UNKNOWN]) if labels is None else Classes(self.class_names).numbers(labels)
        if not each or len(numbers) not in (1, len(each)):
            raise InputError(f"There are {len(each)} images and {len(numbers)} labels. Give one for each, or for all.")
        if steps < 0:
            raise InputError(f"steps must be 0 or more, but it is {steps}.")
        pixels = collate([(image, 0) for image in each], self.class_names, self.architecture.resolution).pixels
        pixels = pixels.detach().float() if pixels.is_floating_point() else pixels / 127.5 - 1
        return self._project(pixels, np.resize(numbers, len(each)), steps, seed)

    def _project(self, pixels: Tensor, labels: np.ndarray, steps: int, seed: int) -> projection.Projection:
        with self.inference():
            return projection.project(self.averaged, len(self.class_names), pixels, torch.tensor(labels), steps, seed)

    def take_standing_statistics(self, batches: int = 16) -> None:
        """Give the averaged generator the batch-norm statistics of its own images, in place of averaged ones."""
        if batches < 1:
            raise InputError(f"Standing statistics need at least one batch, not {batches}.")
        count, size = self.iteration_settings.g_batch_size or _STANDING_BATCH, self.architecture.latent_size
        random = torch.Generator().manual_seed(0)
        z = torch.randn(batches, count, size, generator=random).to(self.averaged.output.weight)
        labels = torch.randint(len(self.class_names), (batches, count), generator=random).to(self.device)
        with self.inference():
            self.averaged.take_standing_statistics(zip(z, labels, strict=True))
