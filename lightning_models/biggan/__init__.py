"""BigGAN and BigGAN-deep: class-conditional images."""

from lightning_models.biggan.architecture import Architecture
from lightning_models.biggan.batch import Draws, Images, collate
from lightning_models.biggan.discriminator import Discriminator
from lightning_models.biggan.extractors import Extractor
from lightning_models.biggan.generator import Generator
from lightning_models.biggan.module import BigGAN
from lightning_models.biggan.scoring import score_images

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
