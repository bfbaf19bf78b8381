"""One iteration of training: some updates of the discriminator, and then one of the generator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Literal

import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.biggan.augment import AUGMENTATIONS, Augmentation, augmented
from lightning_models.biggan.batch import Images
from lightning_models.biggan.loss import CLASS_WEIGHT, class_losses, held_fixed, lecam_penalty
from lightning_models.biggan.network.discriminator import Discriminator
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.vision_aid import VisionAid
from lightning_models.core.settings import check_choices, check_range, suggest
from lightning_models.errors import InputError

LabelPrior = Literal["uniform", "data"]


@dataclass(frozen=True)
class IterationSettings:
    """See `BigGAN` for what each field means."""

    d_steps: int
    d_accumulation: int
    g_accumulation: int
    g_batch_size: int | None
    label_prior: LabelPrior
    diff_augment: tuple[Augmentation, ...]
    patch_logits: bool = False

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "d_steps", "d_accumulation", "g_accumulation", "g_batch_size", low=1)
        if unknown := [name for name in self.diff_augment if name not in AUGMENTATIONS]:
            raise InputError(f"diff_augment cannot hold {unknown[0]!r}. {suggest(unknown[0], AUGMENTATIONS)}")

    @property
    def real_batches(self) -> int:
        return self.d_steps * self.d_accumulation


class Iteration:
    """Gives each update's losses, one for each micro-batch, and keeps their means for the log.

    Noise and labels come from the CPU's generator, which is seeded by the rank and the place in the run.
    """

    def __init__(
        self,
        generator: Generator,
        discriminator: Discriminator,
        settings: IterationSettings,
        real: Images,
        augment_probability: Tensor | None = None,
        aid: VisionAid | None = None,
    ) -> None:
        self.augment_probability, self.aid = augment_probability, aid
        self.generator, self.discriminator, self.settings = generator, discriminator, settings
        side, (pixels, self.labels) = generator.architecture.resolution, real
        self.batch_size, rest = divmod(len(pixels), settings.real_batches)
        if rest or not self.batch_size or pixels.shape[1:] != (3, side, side):
            raise InputError(
                f"An iteration takes images as [count, 3, {side}, {side}], with a count that d_steps times "
                f"d_accumulation ({settings.real_batches}) divides. This batch is {list(pixels.shape)}."
            )
        self._dtype = next(generator.parameters()).dtype
        images = pixels.to(self._dtype) / 127.5 - 1 if pixels.dtype == torch.uint8 else pixels.to(self._dtype)
        batches = kernels.in_image_layout(images).split(self.batch_size), self.labels.split(self.batch_size)
        self._real = cycle(zip(*batches, strict=True))
        self.losses = torch.zeros(3, device=pixels.device)
        """The generator's, and the discriminator's on real and on generated images."""
        self.logits = torch.zeros(2, device=pixels.device)
        """The means for real and for generated images in the discriminator's latest update."""
        self.confidence = torch.zeros((), device=pixels.device)
        """The mean sign of all logits for real images."""

    def _generate(self, count: int, real_labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        device = self.labels.device
        z = kernels.to_device(torch.randn(count, self.generator.architecture.latent_size), device, self._dtype)
        if self.settings.label_prior == "uniform":
            labels = kernels.to_device(torch.randint(self.generator.classes, (count,)), device)
        elif real_labels is None:
            labels = self.labels[kernels.to_device(torch.randint(len(self.labels), (count,)), device)]
        else:  # With equal labels on both sides, what all images share cancels in the class embeddings' gradient.
            labels = real_labels
        return self.generator(z, labels).to(self._dtype), labels

    def _augmented(self, images: Tensor) -> Tensor:
        return augmented(images, self.settings.diff_augment, self.augment_probability)

    def _discriminate(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the weighted `class_losses`."""
        images = self._augmented(images)
        options = {"patches": True} if self.settings.patch_logits else {}  # A user's own D may not know of these.
        if not self.generator.architecture.d_classifier:
            return self.discriminator(images, labels, **options).flatten().float(), images.new_zeros(len(images), 2)
        logits, classes = self.discriminator(images, labels, classes=True, **options)
        return logits.flatten().float(), CLASS_WEIGHT * class_losses(classes.float(), labels)

    def discriminator_losses(
        self, loss: Callable[[Tensor, Tensor], Tensor], lecam: float, anchors: Tensor
    ) -> Iterator[Tensor]:
        parts, self.logits = self.settings.d_accumulation, torch.zeros_like(self.logits)
        for _ in range(parts):
            images, labels = next(self._real)
            with torch.no_grad():
                generated, generated_labels = self._generate(len(images), labels)
            both = torch.cat([generated, images])
            logits, as_classes = self._discriminate(both, torch.cat([generated_labels, labels]))
            fake, real = logits.chunk(2)
            losses = loss(real, fake)
            total = losses.sum() + (as_classes[: len(images), 1] + as_classes[len(images) :, 0]).mean() / 2
            self.losses[1:] += losses.detach() / self.settings.real_batches
            self.logits += torch.stack([real, fake]).detach().mean(1) / parts
            self.confidence += real.detach().sign().mean() / self.settings.real_batches
            yield (total + lecam * lecam_penalty(real, fake, anchors) if lecam else total) / parts

    def generator_losses(self, loss: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        for _ in range(parts := self.settings.g_accumulation):
            images, labels = self._generate(self.settings.g_batch_size or self.batch_size)
            fake, as_classes = self._discriminate(images, labels)
            own = total = loss(fake) + (as_classes[:, 0] - as_classes[:, 1]).mean()
            if self.aid is not None:
                real, real_labels = next(self._real)
                aided, of_heads = self.aid.losses(self._augmented(real), real_labels, self._augmented(images), labels)
                own, total = own + aided, own + aided + of_heads
            self.losses[0] += own.detach() / parts
            yield total / parts

    def joint_loss(self, d_losses: Callable[[], Iterator[Tensor]], g_loss: Callable[[Tensor], Tensor]) -> Tensor:
        """For one backward pass through both networks. The generator's loss does not reach the discriminator."""
        losses = [loss / self.settings.d_steps for _ in range(self.settings.d_steps) for loss in d_losses()]
        with held_fixed(self.discriminator):
            return torch.stack([*losses, *self.generator_losses(g_loss)]).sum()
