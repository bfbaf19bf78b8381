"""Transformer translation."""

from lightning_models.transformer.batch import Lines, Pairs, collate
from lightning_models.transformer.documents.protection import Documents
from lightning_models.transformer.module import Transformer
from lightning_models.transformer.network.architecture import Architecture, Variant
from lightning_models.transformer.network.encoder_decoder import TransformerNetwork
from lightning_models.transformer.network.layers import CrossAttention, SelfAttention
from lightning_models.transformer.search.decoding import BeamRules, Hypothesis
from lightning_models.transformer.search.searcher import Translation
from lightning_models.transformer.text.subwords import learn_vocabulary
from lightning_models.transformer.text.vocabulary import Vocabulary

__all__ = [
    "Architecture",
    "BeamRules",
    "CrossAttention",
    "Documents",
    "Hypothesis",
    "Lines",
    "Pairs",
    "SelfAttention",
    "Transformer",
    "TransformerNetwork",
    "Translation",
    "Variant",
    "Vocabulary",
    "collate",
    "learn_vocabulary",
]
