"""Transformer translation."""

from lightning_models.transformer.architecture import Architecture, Variant
from lightning_models.transformer.batch import Lines, Pairs, collate
from lightning_models.transformer.decoding import BeamRules, Hypothesis
from lightning_models.transformer.module import Transformer
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.protection import Documents
from lightning_models.transformer.subwords import learn_vocabulary
from lightning_models.transformer.translator import Translation
from lightning_models.transformer.vocabulary import Vocabulary

__all__ = [
    "Architecture",
    "BeamRules",
    "Documents",
    "Hypothesis",
    "Lines",
    "Pairs",
    "Transformer",
    "TransformerNetwork",
    "Translation",
    "Variant",
    "Vocabulary",
    "collate",
    "learn_vocabulary",
]
