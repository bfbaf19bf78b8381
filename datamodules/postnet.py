"""The post-net's LightningDataModule."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_models.audio.files import rate_for_speed
from lightning_models.datamodules.shuffled import ShuffledBatches
from lightning_models.datamodules.vocoding.clips import Clips
from lightning_models.datamodules.vocoding.datamodule import VocoderDataModule
from lightning_models.errors import InputError
from lightning_models.postnet import PostNetFeatures
from lightning_models.settings import check_range
from lightning_models.vocoding.batch import Segments

_POOL_BATCHES = 20
_UNCHANGED_SHARE = 0.25
_RESAMPLED_BAND = 0.88  # A resampler's filter falls off above this share of the band.
_MIN_FRAMES = 2  # Batch norm needs two.


def _segments(clips: Clips, mel: Tensor, magnitude: Tensor, frames: list[int], bins: Tensor | None = None) -> Segments:
    """`magnitude` is [batch, frames, bins]; its padding is cleared here."""
    lengths = None if min(frames) == magnitude.shape[1] else np.array(frames)
    for row, count in enumerate(frames if lengths is not None else ()):
        magnitude[row, count:] = 0
    return Segments(mel, magnitude.contiguous(), lengths, sum(frames) * clips.features.hop_length, bins)


class _Buckets(ShuffledBatches):
    """Whole clips. Those of twenty random batches are sorted by length and dealt out again, so little is padding."""

    def __init__(self, clips: Clips, batch_size: int) -> None:
        super().__init__(len(clips), batch_size)
        self.clips = clips

    def plan(self, random: np.random.Generator) -> np.ndarray:
        order = super().plan(random).flatten()
        pools = np.arange(len(order)) // (_POOL_BATCHES * self.batch_size)
        return random.permutation(order[np.lexsort((self.clips.lengths[order], pools))].reshape(len(self), -1))

    def load(self, entry: np.ndarray, random: np.random.Generator) -> Segments:
        clips, mels, magnitudes = self.clips, [], []
        for index in entry.tolist():
            length = max(int(clips.lengths[index]), (_MIN_FRAMES - 1) * clips.features.hop_length)
            mel, magnitude = clips.features.mel_and_magnitude(clips.audio(index, 0, length))
            mels.append((clips.own_mel(index, 0, mel.shape[1]) if clips.has_own_mels else mel).T)
            magnitudes.append(magnitude.T)
        padded = pad_sequence(mels, batch_first=True).mT, pad_sequence(magnitudes, batch_first=True)
        return _segments(clips, *padded, list(map(len, mels)))


class _Crops(ShuffledBatches):
    """An epoch has as many random crops of a clip as would cover it."""

    def __init__(self, clips: Clips, batch_size: int, frames: int, speed_change: float) -> None:
        self.ends = (-(-clips.lengths // (frames * clips.features.hop_length))).cumsum()
        super().__init__(int(self.ends[-1]), batch_size)
        self.clips, self.frames, self.speed_change = clips, frames, speed_change

    def load(self, entry: np.ndarray, random: np.random.Generator) -> Segments:
        clips, features = self.clips, self.clips.features
        hop, span = features.hop_length, (self.frames - 1) * features.hop_length
        grid = hop if clips.has_own_mels else 1  # The user's frames fix where a crop can start.
        crops, own_mels, frames, bins = [], [], [], []
        for index in np.searchsorted(self.ends, entry, side="right").tolist():
            speed = 1 + random.uniform(-1, 1) * self.speed_change * (random.random() > _UNCHANGED_SHARE)
            rate = rate_for_speed(features.sample_rate, speed)
            length = int(clips.lengths[index]) * rate // features.sample_rate
            place = int(random.integers(max(length - span, 0) // grid + 1))
            crops.append(clips.audio(index, place * grid - features.n_fft // 2, span + features.n_fft, rate))
            own_mels += [clips.own_mel(index, place, self.frames)] if clips.has_own_mels else []
            frames.append(min(max(features.count_frames(length), _MIN_FRAMES), self.frames))
            bins.append(int(features.bins * (1 if rate == features.sample_rate else _RESAMPLED_BAND * min(speed, 1))))
        mel, magnitude = features.mel_and_magnitude(torch.stack(crops), has_margins=True)
        wanted = torch.tensor(bins) if self.speed_change else None
        return _segments(clips, torch.stack(own_mels) if own_mels else mel, magnitude.mT, frames, wanted)


class PostNetDataModule(VocoderDataModule):
    """Recordings as mels and magnitudes.

    Args:
        data_dir: A folder of audio at any depth, an LJ Speech folder, or a list of files. In a folder, `train`, `val`
            and `test` (folders or `.txt` lists) are the splits.
        segment_frames: Train on random crops of this many frames. Null means whole clips, as in the originals.
        speed_change: Play most crops faster or slower, by up to this share, so that a small data set has more pitches.
        batch_size: The clips or crops in a training batch on one device.
    """

    default_features = PostNetFeatures()

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        segment_frames: int | None = None,
        speed_change: float = 0.0,
        batch_size: int = 32,
        **settings: Any,
    ) -> None:
        super().__init__(data_dir, batch_size=batch_size, **settings)
        self.segment_frames, self.speed_change = segment_frames, speed_change
        check_range(self, "segment_frames", low=_MIN_FRAMES)
        check_range(self, "speed_change", low=0, below=0.5)
        if speed_change and (segment_frames is None or self.mel_dir is not None):
            raise InputError("speed_change needs segment_frames, and cannot change your own mels. Set it to 0.")

    def training_batches(self) -> _Buckets | _Crops:
        if self.segment_frames is None:
            return _Buckets(self.clips("train"), self.batch_size)
        return _Crops(self.clips("train"), self.batch_size, self.segment_frames, self.speed_change)
