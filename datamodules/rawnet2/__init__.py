"""Speakers' recordings and trial lists."""

from lightning_models.datamodules.rawnet2.augmentation import AugmentationSettings
from lightning_models.datamodules.rawnet2.datamodule import RawNet2DataModule

__all__ = ["AugmentationSettings", "RawNet2DataModule"]
