"""Images for BigGAN."""

from lightning_models.datamodules.biggan.datamodule import BigGANDataModule

__all__ = ["BigGANDataModule"]
