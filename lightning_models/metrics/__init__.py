"""Scores as torchmetrics classes, which need no model of ours.

Their state stays on the host, in float64, and out of checkpoints. A rank may have no item; with none on any, a score
is NaN. Where `update` takes `ids`, an item that several ranks saw counts once.
"""

from lightning_models.metrics.images import Diversity, FrechetDistance, InceptionScore
from lightning_models.metrics.means import MelDistance, WeightedMean
from lightning_models.metrics.neighbours import KernelDistance, Precision, Recall
from lightning_models.metrics.speech import PESQ, STOI
from lightning_models.metrics.translation import BLEU, CHRF
from lightning_models.metrics.verification import EER, GaussianEER, MinDCF

__all__ = [
    "BLEU",
    "CHRF",
    "EER",
    "PESQ",
    "STOI",
    "Diversity",
    "FrechetDistance",
    "GaussianEER",
    "InceptionScore",
    "KernelDistance",
    "MelDistance",
    "MinDCF",
    "Precision",
    "Recall",
    "WeightedMean",
]
