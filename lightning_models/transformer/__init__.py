"""Transformer translation."""

from lightning_models.transformer.architecture import Architecture
from lightning_models.transformer.batch import Lines, Pairs, collate
from lightning_models.transformer.decoding import Hypothesis
from lightning_models.transformer.module import Transformer
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.subwords import learn_vocabulary
from lightning_models.transformer.vocabulary import Vocabulary

__all__ = [
    "Architecture",
    "Hypothesis",
    "Lines",
    "Pairs",
    "Transformer",
    "TransformerNetwork",
    "Vocabulary",
    "collate",
    "learn_vocabulary",
]
