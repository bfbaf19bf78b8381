"""The CBHG post-net, from mels to linear magnitudes, and Griffin-Lim from there to sound."""

from lightning_models.postnet.architecture import Architecture
from lightning_models.postnet.batch import collate
from lightning_models.postnet.features import PostNetFeatures
from lightning_models.postnet.module import PostNet
from lightning_models.postnet.network import PostNetNetwork
from lightning_models.vocoding.batch import Clip, Segments
from lightning_models.vocoding.formats import MelFormat

__all__ = ["Architecture", "Clip", "MelFormat", "PostNet", "PostNetFeatures", "PostNetNetwork", "Segments", "collate"]
