"""BigGAN and BigGAN-deep: class-conditional images."""

from lightning_models.biggan.batch import Draws, Images, collate
from lightning_models.biggan.module import BigGAN
from lightning_models.biggan.network.architecture import Architecture
from lightning_models.biggan.network.discriminator import Discriminator
from lightning_models.biggan.network.generator import Generator
from lightning_models.biggan.scores.extractors import Extractor
from lightning_models.biggan.scores.images import score_images

__all__ = [
    "Architecture",
    "BigGAN",
    "Discriminator",
    "Draws",
    "Extractor",
    "Generator",
    "Images",
    "collate",
    "score_images",
]
