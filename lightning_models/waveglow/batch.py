"""Making WaveGlow's batches from a user's own items."""

from collections.abc import Sequence
from typing import Any

from lightning_models.vocoding.batch import Segments, padded, read_items
from lightning_models.vocoding.inputs import MelInput
from lightning_models.waveglow.features import WaveGlowFeatures


def collate(items: Sequence[Any], features: WaveGlowFeatures) -> Segments:
    """A batch of paths, waveforms at the model's rate, or (mel, waveform) pairs. For prediction, mels will do.

    Shorter ones are filled up with silence. Nothing is cropped, so a data set for training gives short pieces.
    """
    return collate_given(items, MelInput(features))


def collate_given(items: Sequence[Any], mel_input: MelInput) -> Segments:
    """Likewise, for mels as the user has them."""
    features = mel_input.features
    read = read_items(items, mel_input)
    mels = [features.mel(audio) if mel is None and audio is not None else mel for mel, audio in read]
    return padded([mel for mel in mels if mel is not None], [audio for _, audio in read], features, features.silence)
