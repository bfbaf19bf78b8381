"""The WaveGlow vocoder."""

from lightning_models.vocoding.batch import Clip, Segments
from lightning_models.vocoding.formats import MelFormat
from lightning_models.waveglow.batch import collate
from lightning_models.waveglow.features import WaveGlowFeatures
from lightning_models.waveglow.module import WaveGlow
from lightning_models.waveglow.network.architecture import Architecture
from lightning_models.waveglow.network.flows import WaveGlowNetwork

__all__ = [
    "Architecture",
    "Clip",
    "MelFormat",
    "Segments",
    "WaveGlow",
    "WaveGlowFeatures",
    "WaveGlowNetwork",
    "collate",
]
