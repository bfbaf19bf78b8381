"""The base of the vocoders' LightningModules: features, scores by resynthesis, and the checks of `vocode`."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.arrays import as_mel, as_waveform, check_mel
from lightning_models.audio.files import fitted, read_audio, resample
from lightning_models.audio.spectra import Features
from lightning_models.errors import InputError
from lightning_models.reporting import warn_on_this_rank
from lightning_models.training.evaluation import Evaluation, Sound
from lightning_models.training.module import BaseModule
from lightning_models.vocoding.batch import Clip, Segments, Vocoded
from lightning_models.vocoding.pictures import draw_spectrograms

VOCODER_SCORES: dict[str, Literal["min", "max"]] = {"loss": "min", "mel_distance": "min"}
_Architecture = TypeVar("_Architecture", bound=Any)
_PREVIEW_LINES = 5
OTHER_SETTINGS = (
    "It was probably made with other settings, which gives noise or silence. `lightning-models mels` makes ours."
)


@dataclass(frozen=True)
class _Evaluated:
    name: str
    loss: float
    count: int
    distance: float
    frames: int
    sounds: dict[str, Sound]
    panels: dict[str, np.ndarray]


class Vocoder(BaseModule[_Architecture]):
    """A model adds `training_step`, `_resynthesise` and `_clip_loss`. Its architecture has the field `features`."""

    previews: int

    @property
    def features(self) -> Features:
        """The settings that this model's mels are made with."""
        features: Features = self.architecture.features
        return features

    @property
    def sample_rate(self) -> int:
        return self.features.sample_rate

    def _resynthesise(self, mel: Tensor) -> Tensor:
        """[samples] for [bands, frames], with the model's own settings."""
        raise NotImplementedError

    def _clip_loss(self, mel: Tensor, audio: Tensor) -> tuple[Tensor, int]:
        """A whole clip's mean loss, and how many samples or frames that is over. `audio` is on the CPU."""
        raise NotImplementedError

    def mel(self, audio: Any, sample_rate: int | None = None) -> Tensor:
        """[batch, bands, frames] of [batch, samples], or [bands, frames] of [samples] or of a file.

        `sample_rate` is that of the samples, if it is not the model's. The result is on the model's device.
        """
        if isinstance(audio, str | os.PathLike):
            samples = read_audio(Path(audio), self.sample_rate)
        else:
            samples = as_waveform(audio)
            if samples.ndim == 2 and samples.shape[1] <= 8 < len(samples):
                raise InputError(f"The audio looks like {samples.shape[1]} channels. Mix them: audio.mean(axis=1).")
            samples = resample(samples.T, sample_rate or self.sample_rate, self.sample_rate).T
        return self.features.mel(torch.from_numpy(samples)).to(self.device)

    def _checked_clips(self, mel: Any, lengths: Any) -> tuple[list[Tensor], int, bool]:
        """Each [bands, frames] without its padding, the padded length, and whether the input had a batch axis."""
        mels = as_mel(mel, self.features.n_mels)
        batch, frames = mels if mels.dim() == 3 else mels[None], mels.shape[-1]
        counts = [frames] * len(batch) if lengths is None else torch.as_tensor(lengths).flatten().tolist()
        if lengths is not None and not all(isinstance(count, int) and 1 <= count <= frames for count in counts):
            raise InputError(f"lengths must be whole numbers of frames from 1 to {frames}, but they are {counts}.")
        if len(counts) != len(batch) or not counts:
            raise InputError(f"There are {len(batch)} mels and {len(counts)} lengths. Give one of each for every clip.")
        clips = [one[:, :count] for one, count in zip(batch, counts, strict=True)]
        for clip in clips:
            check_mel(clip, "The mel")
        if problem := next(filter(None, map(self.features.range_problem, clips)), None):
            warn_on_this_rank(f"The mel is unusual: {problem}. {OTHER_SETTINGS}")
        return clips, frames, mels.dim() == 3

    def _joined(self, clips: list[Tensor], samples: int, vocode: Callable[[int, Tensor], Iterable[Tensor]]) -> Tensor:
        """[batch, samples] of the clips vocoded alone, so that neither padding nor neighbours can reach one."""
        batch = torch.zeros(len(clips), samples, device=self.device)
        for row, clip in enumerate(clips):
            place = 0
            for piece in vocode(row, clip):
                batch[row, place : place + len(piece)] = piece
                place += len(piece)
        return batch

    def batch_counts(self, batch: Segments) -> dict[str, int]:
        return {"items": len(batch.mel), "samples": batch.samples}

    def evaluate_batch(self, batch: Clip) -> dict[int, _Evaluated]:
        assert batch.audio is not None
        recording = torch.from_numpy(batch.audio)
        loss, count = self._clip_loss(batch.mel, recording)
        # An untrained flow can give any number. What is scored is what a file could hold.
        result = fitted(self._resynthesise(batch.mel).nan_to_num().clamp(-1, 1).cpu().numpy(), len(recording))
        wanted, found = self.features.mel(torch.stack([recording, torch.from_numpy(result)]))
        sounds, panels = {}, {}
        if batch.number < self.previews:
            sounds["recording"] = Sound(batch.audio, self.sample_rate, is_fixed=True)
            sounds["resynthesis"] = Sound(result, self.sample_rate)
            panels = {"recording": wanted.numpy(), "resynthesis": found.numpy()}
        distance = float((wanted - found).abs().mean())
        return {batch.number: _Evaluated(batch.name, float(loss), count, distance, wanted.shape[1], sounds, panels)}

    def score(self, records: list[_Evaluated]) -> Evaluation:
        scores = {
            "loss": sum(r.loss * r.count for r in records) / sum(r.count for r in records),
            "mel_distance": sum(r.distance * r.frames for r in records) / sum(r.frames for r in records),
        }
        lines = [f"{r.name}\tloss {r.loss:.4f}\tmel distance {r.distance:.4f}" for r in records]
        evaluation = Evaluation(scores, preview="\n".join(lines[:_PREVIEW_LINES]), predictions=lines)
        for number, record in enumerate(records[: self.previews]):
            evaluation.sounds |= {f"{number}-{label}": sound for label, sound in record.sounds.items()}
            evaluation.pictures[f"{number}-mels"] = partial(draw_spectrograms, record.panels)
        return evaluation

    def predict_step(self, batch: Clip, batch_idx: int) -> Vocoded:
        audio = self._resynthesise(batch.mel).cpu().numpy()
        if not np.isfinite(audio).all():
            raise InputError(f"{batch.name} gives audio that is not finite. {OTHER_SETTINGS}")
        return Vocoded(batch.number, fitted(audio, batch.samples or len(audio)))
