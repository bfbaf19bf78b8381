"""WaveGlow's LightningDataModule."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models.datamodules.shuffled import ShuffledBatches
from lightning_models.datamodules.vocoding.clips import Clips
from lightning_models.datamodules.vocoding.datamodule import VocoderDataModule
from lightning_models.errors import InputError
from lightning_models.vocoding.batch import Segments
from lightning_models.waveglow import WaveGlowFeatures

_PCM_STEP = 2.0**-15


class _Crops(ShuffledBatches):
    def __init__(self, clips: Clips, batch_size: int, samples: int, dither: bool) -> None:
        super().__init__(len(clips), batch_size)
        self.clips, self.samples, self.dither = clips, samples, dither

    def load_raw(self, entry: np.ndarray, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The user's mels or the samples to take mels of, and the audio to learn."""
        clips, features = self.clips, self.clips.features
        grid = features.hop_length if clips.has_own_mels else 1  # The user's frames fix where a crop can start.
        places = random.integers((clips.lengths[entry] - self.samples).clip(0) // grid + 1)
        crops = list(zip(entry.tolist(), places.tolist(), strict=True))
        audio = torch.stack([clips.audio(index, place * grid, self.samples) for index, place in crops])
        if clips.has_own_mels:
            source = torch.stack([clips.own_mel(*crop, features.count_frames(self.samples)) for crop in crops])
        else:
            source = features.for_frames(audio)
        if self.dither:
            audio += _PCM_STEP * (torch.from_numpy(random.random(audio.shape, dtype=np.float32)) - 0.5)
        return source, audio

    def can_finish_on(self, device: torch.device) -> bool:
        return True

    def finish(self, raw: tuple[Tensor, Tensor]) -> Segments:
        source, audio = raw
        mel = source if self.clips.has_own_mels else self.clips.features.spectra_of(source)[0]
        return Segments(mel, audio, None, audio.numel())

    def load(self, entry: np.ndarray, random: np.random.Generator) -> Segments:
        return self.finish(self.load_raw(entry, random))


class WaveGlowDataModule(VocoderDataModule):
    """Random crops of recordings, with their mels.

    Args:
        data_dir: A folder of audio at any depth, an LJ Speech folder, or a table of recordings. In a folder, `train`,
            `val` and `test` (folders or tables) are the splits.
        segment_samples: The length of a training crop. Shorter clips are filled up with zeros.
        dither: Add half a 16-bit step of noise. Without it, digital silence has no lowest loss and can diverge.
        batch_size: The crops in a training batch on one device.
    """

    default_features = WaveGlowFeatures()

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        segment_samples: int = 16_000,
        dither: bool = True,
        batch_size: int = 12,
        **settings: Any,
    ) -> None:
        super().__init__(data_dir, batch_size=batch_size, **settings)
        self.segment_samples, self.dither = segment_samples, dither

    @property
    def evaluated_multiple(self) -> int:
        return self.features.hop_length

    def training_batches(self) -> _Crops:
        if self.segment_samples < (hop := self.features.hop_length):
            raise InputError(f"segment_samples must be at least one hop ({hop}), but it is {self.segment_samples}.")
        return _Crops(self.clips("train"), self.batch_size, self.segment_samples, self.dither)
