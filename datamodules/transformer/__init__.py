"""Parallel text for the Transformer."""

from lightning_models.datamodules.transformer.datamodule import TransformerDataModule

__all__ = ["TransformerDataModule"]
