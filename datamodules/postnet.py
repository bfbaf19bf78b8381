"""The post-net's LightningDataModule."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_models.audio.files import rate_for_speed
from lightning_models.core.settings import check_range
from lightning_models.datamodules.shuffled import ShuffledBatches
from lightning_models.datamodules.vocoding.clips import Clips
from lightning_models.datamodules.vocoding.datamodule import VocoderDataModule
from lightning_models.errors import InputError
from lightning_models.postnet import PostNetFeatures
from lightning_models.vocoding.batch import Segments

_POOL_BATCHES = 20
_UNCHANGED_SHARE = 0.25
_RESAMPLED_BAND = 0.88  # A resampler's filter falls off above this share of the band.
_MIN_FRAMES = 2  # Batch norm needs two.


class _Sound(NamedTuple):
    """A batch before its spectra are taken."""

    samples: Tensor
    """[batch, samples], as `Features.for_frames` gives them."""
    own_mel: Tensor | None
    frames: np.ndarray
    is_real: Tensor | None
    """[batch, frames], if there is padding."""
    bins: Tensor | None

    @classmethod
    def of(cls, samples: Tensor, own_mel: Tensor | None, frames: list[int], width: int, bins: Tensor | None) -> Self:
        is_real = torch.arange(width) < torch.tensor(frames)[:, None] if min(frames) < width else None
        return cls(samples, own_mel, np.array(frames), is_real, bins)


class _Spectra(ShuffledBatches):
    clips: Clips

    def load_raw(self, entry: np.ndarray, random: np.random.Generator) -> _Sound:
        raise NotImplementedError

    def can_finish_on(self, device: torch.device) -> bool:
        return True

    def _spectra(self, sound: _Sound) -> tuple[Tensor, Tensor]:
        """[batch, bands, frames] and [batch, frames, bins]."""
        mel, magnitude = self.clips.features.spectra_of(sound.samples)
        return mel, magnitude.mT

    def finish(self, sound: _Sound) -> Segments:
        mel, magnitude = self._spectra(sound)
        if sound.is_real is not None:
            magnitude *= sound.is_real[..., None]
        lengths, samples = None if sound.is_real is None else sound.frames, int(sound.frames.sum())
        mel = mel if sound.own_mel is None else sound.own_mel
        return Segments(mel, magnitude.contiguous(), lengths, samples * self.clips.features.hop_length, sound.bins)

    def load(self, entry: np.ndarray, random: np.random.Generator) -> Segments:
        return self.finish(self.load_raw(entry, random))


class _Buckets(_Spectra):
    """Whole clips. Those of twenty random batches are sorted by length and dealt out again, so little is padding."""

    def __init__(self, clips: Clips, batch_size: int) -> None:
        super().__init__(len(clips), batch_size)
        self.clips = clips

    def plan(self, random: np.random.Generator) -> np.ndarray:
        order = super().plan(random).flatten()
        pools = np.arange(len(order)) // (_POOL_BATCHES * self.batch_size)
        return random.permutation(order[np.lexsort((self.clips.lengths[order], pools))].reshape(len(self), -1))

    def load_raw(self, entry: np.ndarray, random: np.random.Generator) -> _Sound:
        clips, features = self.clips, self.clips.features
        lengths = clips.lengths[entry].clip((_MIN_FRAMES - 1) * features.hop_length).tolist()
        frames, items = list(map(features.count_frames, lengths)), entry.tolist()
        rows = [
            features.for_frames(clips.audio(index, 0, length)) for index, length in zip(items, lengths, strict=True)
        ]
        own = [clips.own_mel(index, 0, n).T for index, n in zip(items, frames, strict=True) if clips.has_own_mels]
        own_mel = pad_sequence(own, batch_first=True).mT if own else None
        return _Sound.of(pad_sequence(rows, batch_first=True), own_mel, frames, max(frames), None)

    def _spectra(self, sound: _Sound) -> tuple[Tensor, Tensor]:
        features = self.clips.features
        if not sound.samples.is_cpu:
            mel, magnitude = super()._spectra(sound)
            return mel if sound.is_real is None else mel * sound.is_real[:, None], magnitude
        ends = (sound.frames - 1) * features.hop_length + features.n_fft  # One clip's frames fit in the cache.
        spectra = [features.spectra_of(row[:end]) for row, end in zip(sound.samples, ends, strict=True)]
        mel, magnitude = (pad_sequence([x.T for x in part], batch_first=True) for part in zip(*spectra, strict=True))
        return mel.mT, magnitude


class _Crops(_Spectra):
    """An epoch has as many random crops of a clip as would cover it."""

    def __init__(self, clips: Clips, batch_size: int, frames: int, speed_change: float) -> None:
        self.ends = (-(-clips.lengths // (frames * clips.features.hop_length))).cumsum()
        super().__init__(int(self.ends[-1]), batch_size)
        self.clips, self.frames, self.speed_change = clips, frames, speed_change

    def load_raw(self, entry: np.ndarray, random: np.random.Generator) -> _Sound:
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
        samples = features.for_frames(torch.stack(crops), has_margins=True)
        wanted = torch.tensor(bins) if self.speed_change else None
        return _Sound.of(samples, torch.stack(own_mels) if own_mels else None, frames, self.frames, wanted)


class PostNetDataModule(VocoderDataModule):
    """Recordings as mels and magnitudes.

    Args:
        data_dir: A folder of audio at any depth, an LJ Speech folder, or a table of recordings. In a folder, `train`,
            `val` and `test` (folders or tables) are the splits.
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
