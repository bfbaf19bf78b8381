"""RawNet2 speaker verification."""

from lightning_models.rawnet2.batch import Crops, Utterances, collate
from lightning_models.rawnet2.enrolment import Enrolments, Identification
from lightning_models.rawnet2.inference import NoSpeechError, Verification
from lightning_models.rawnet2.module import RawNet2
from lightning_models.rawnet2.network.architecture import Architecture
from lightning_models.rawnet2.network.embedder import RawNet2Network
from lightning_models.rawnet2.scoring.deciding import UncalibratedError

__all__ = [
    "Architecture",
    "Crops",
    "Enrolments",
    "Identification",
    "NoSpeechError",
    "RawNet2",
    "RawNet2Network",
    "UncalibratedError",
    "Utterances",
    "Verification",
    "collate",
]
