"""The WaveGlow vocoder."""

from lightning_models.vocoding.batch import Segments
from lightning_models.waveglow.architecture import Architecture
from lightning_models.waveglow.features import WaveGlowFeatures
from lightning_models.waveglow.module import WaveGlow
from lightning_models.waveglow.network import WaveGlowNetwork

__all__ = ["Architecture", "Segments", "WaveGlow", "WaveGlowFeatures", "WaveGlowNetwork"]
