"""The base of the vocoders' LightningModules: features, scores by resynthesis, and the checks of `vocode`."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.arrays import as_mel, as_waveform, check_mel
from lightning_models.audio.files import fitted, read_audio, resample
from lightning_models.audio.spectra import Features
from lightning_models.errors import InputError
from lightning_models.evaluation import Evaluation, Samples, SetResults, Sound
from lightning_models.metrics import MelDistance, WeightedMean
from lightning_models.reporting import warn_on_this_rank
from lightning_models.training.checks import check_batch
from lightning_models.training.persistent import PersistentModule
from lightning_models.vocoding.batch import Clip, Segments, Vocoded
from lightning_models.vocoding.plots import draw_spectrograms

_Architecture = TypeVar("_Architecture", bound=Any)
_PREVIEW_LINES = 5
OTHER_SETTINGS = (
    "It was probably made with other settings, which gives noise or silence. `lightning-models mels` makes ours."
)


def vocoder_evaluation() -> Evaluation:
    return Evaluation(loss=WeightedMean(), mel_distance=MelDistance())


class Vocoder(PersistentModule[_Architecture]):
    """A model adds its steps and `_resynthesise`. Its architecture has the field `features`."""

    score_modes = MappingProxyType({"val/loss": "min", "val/mel_distance": "min"})
    previews: int
    evaluation: Evaluation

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

    def mel(self, audio: Any, sample_rate: int | None = None) -> Tensor:
        """[batch, bands, frames] of [batch, samples], or [bands, frames] of [samples] or of a file.

        `sample_rate` is that of the samples, if it is not the model's. The result is on the model's device.
        """
        if isinstance(audio, str | os.PathLike):
            samples = read_audio(Path(audio), self.sample_rate)
        else:
            samples = as_waveform(audio)
            if samples.ndim == 2 and samples.shape[1] <= 8 < len(samples):
                raise InputError(
                    f"The audio looks like {samples.shape[1]} channels. Give one, or the file: audio[:, 0]."
                )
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

    def _clips(self, batch: Clip | Segments, dataloader_idx: int) -> list[Clip]:
        """The clips of either kind of batch, without their padding."""
        if isinstance(batch, Clip):
            return [batch]
        check_batch(batch, Segments)
        numbers, _ = self.evaluation[dataloader_idx].number_items(len(batch.mel))
        clips, hop = [], self.features.hop_length
        for number, mel, target, frames in zip(numbers, batch.mel, batch.target, batch.frames(), strict=True):
            clips.append(clip := Clip(number, f"item {number}", mel[:, :frames]))
            if target.dim() == 2:
                clip.magnitude = target[:frames]
            elif len(target):  # Only the last frame's samples may be padding.
                clip.audio = target[: max(frames - 1, 1) * hop].float().cpu().numpy()
                clip.mel = mel[:, : self.features.count_frames(len(clip.audio))]
            else:
                raise InputError("This batch has mels alone, and scoring needs their recordings. Give those too.")
        return clips

    def _score_clip(self, clip: Clip, loss: Tensor, count: int, results: SetResults) -> Tensor:
        """Updates the metrics with the clip's mean `loss` over `count` and with its resynthesis, which it returns."""
        # An untrained flow can give any number. What is scored is what a file could hold.
        audio = self._resynthesise(clip.mel).nan_to_num().clamp(-1, 1).cpu().numpy()
        if clip.audio is None:
            audio = fitted(audio, max((clip.mel.shape[1] - 1) * self.features.hop_length, 1))
            wanted, found = clip.mel.float().cpu(), self.features.mel(torch.from_numpy(audio))
        else:
            audio = fitted(audio, len(clip.audio))
            wanted, found = self.features.mel(torch.from_numpy(np.stack([clip.audio, audio])))
        results.metrics.loss.update([float(loss)], [count], [clip.number])
        results.metrics.mel_distance.update(found, wanted, [clip.number])
        samples = Samples(preview=f"{clip.name}\tloss {loss:.4f}\tmel distance {(wanted - found).abs().mean():.4f}")
        if clip.number < self.previews:
            if clip.audio is not None:
                samples.sounds["recording"] = Sound(clip.audio, self.sample_rate, is_fixed=True)
            samples.sounds["resynthesis"] = Sound(audio, self.sample_rate)
            samples.images["mels"] = partial(
                draw_spectrograms, {"recording": wanted.numpy(), "resynthesis": found.numpy()}
            )
        results.outputs[clip.number] = samples
        return torch.from_numpy(audio)

    def on_validation_epoch_end(self) -> None:
        for results in self.evaluation:
            clips = results.gather_outputs()
            lines = [clip.preview for clip in clips]
            results.samples = Samples(preview="\n".join(lines[:_PREVIEW_LINES]), predictions=lines)
            for number, clip in enumerate(clips):
                results.samples.sounds |= {f"{number}-{label}": sound for label, sound in clip.sounds.items()}
                results.samples.images |= {f"{number}-{label}": draw for label, draw in clip.images.items()}

    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Clip | Segments, batch_idx: int, dataloader_idx: int = 0) -> Vocoded | list[Tensor]:
        """For `Segments`, each item's waveform."""
        if not isinstance(batch, Clip):
            check_batch(batch, Segments)
            mels = (mel[:, :frames] for mel, frames in zip(batch.mel, batch.frames(), strict=True))
            return [self._finite_audio(mel, f"Item {row} of batch {batch_idx}") for row, mel in enumerate(mels)]
        audio = self._finite_audio(batch.mel, batch.name).numpy()
        return Vocoded(batch.number, fitted(audio, batch.samples or len(audio)))

    def _finite_audio(self, mel: Tensor, name: str) -> Tensor:
        if not (audio := self._resynthesise(mel).cpu()).isfinite().all():
            raise InputError(f"{name} gives audio that is not finite. {OTHER_SETTINGS}")
        return audio
