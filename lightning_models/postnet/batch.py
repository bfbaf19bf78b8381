"""Making the post-net's batches from a user's own items."""

from collections.abc import Sequence
from typing import Any

from lightning_models.postnet.features import PostNetFeatures
from lightning_models.vocoding.batch import Segments, padded, read_items
from lightning_models.vocoding.inputs import MelInput


def collate(items: Sequence[Any], features: PostNetFeatures) -> Segments:
    """A batch of paths, waveforms at the model's rate, or (mel, waveform) pairs. For prediction, mels will do."""
    return collate_given(items, MelInput(features))


def collate_given(items: Sequence[Any], mel_input: MelInput) -> Segments:
    """Likewise, for mels as the user has them."""
    features = mel_input.features
    mels, magnitudes = [], []
    for mel, audio in read_items(items, mel_input):
        computed, magnitude = (mel, None) if audio is None else features.mel_and_magnitude(audio)
        mels.append(computed if mel is None else mel)
        magnitudes.append(None if magnitude is None else magnitude.T)
    return padded([mel for mel in mels if mel is not None], magnitudes, features, 0.0)
