"""Parallel text for the Transformer."""

from lightning_models.datamodules.transformer.datamodule import TransformerDataModule
from lightning_models.datamodules.transformer.mixing import TrainingCorpus

__all__ = ["TrainingCorpus", "TransformerDataModule"]
