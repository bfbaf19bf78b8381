"""What goes into a vocoder and what comes out: the features, other programs' mels, and the checks of `vocode`."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.arrays import LARGEST_MEL, as_mel, as_waveform
from lightning_models.audio.files import check_level, read_audio, resample
from lightning_models.audio.spectra import Features
from lightning_models.core.checks import check_batch
from lightning_models.core.persistent import PersistentModule
from lightning_models.core.reporting import say
from lightning_models.core.settings import local_path, plain, with_changes
from lightning_models.errors import InputError
from lightning_models.vocoding.batch import Clip, Segments, Vocoded
from lightning_models.vocoding.formats import OWN_FORMAT, MelFormat, differences
from lightning_models.vocoding.inputs import OTHER_SETTINGS, LearntMels, MelInput

_Architecture = TypeVar("_Architecture", bound=Any)
_STREAMED_FRAMES, _JUDGED_FRAMES = 32, 200
_ANY_RANGE = {"low": -LARGEST_MEL, "high": LARGEST_MEL}


class VocoderInference(PersistentModule[_Architecture]):
    """A model adds `_pieces` and `_count_samples`. Its architecture has the field `features`."""

    def __init__(self, architecture: _Architecture, *, mel_format: MelFormat, **settings: Any) -> None:
        super().__init__(architecture, **settings)
        given = {"preset": mel_format} if isinstance(mel_format, str) else mel_format
        self.mel_format = with_changes(OWN_FORMAT, given).with_stats_read()
        self._convention = self.mel_format.convention()
        if self._convention is not None and (unlike := differences(self._convention, self.features)):
            if self._start is not None:
                say(f"mel_format changes {', '.join(f'{name} to {pair[0]}' for name, pair in unlike.items())}.")
                self._start.may_resize = True
            self.architecture = replace(self.architecture, features=self.features.analysing_like(self._convention))
        self.pin_hparams(features=self.features, mel_format=self.mel_format)

    def restore_network(self, record: Mapping[str, Any], origin: object) -> None:
        stored = with_changes(self.features, record["architecture"]["features"])
        if self._convention is not None and (unlike := differences(self._convention, stored)):
            listed = ", ".join(
                f"{name} is {theirs} in those and {ours} here" for name, (theirs, ours) in unlike.items()
            )
            given = plain(self.mel_format.given)
            flags = [f"--model.mel_format.{name} {x}" for name, x in given.items() if name not in ("mean", "std")]
            flags += ["--model.mel_format.stats STATS"] * ("mean" in given)
            start = shlex.quote(str(origin))
            raise InputError(
                f"This vocoder cannot take {self.mel_format.preset}'s mels, and no conversion is exact: {listed}. "
                f"Fine-tune it for them on your recordings:\n  lightning-models fit --config {self.name}/finetune "
                f"--model.init_from {start} {' '.join(flags)} --data.data_dir DIR --trainer.default_root_dir NEW"
            )
        super().restore_network(record, origin)

    @property
    def features(self) -> Features:
        """The settings that this model's mels are made with."""
        features: Features = self.architecture.features
        return features

    @property
    def sample_rate(self) -> int:
        return self.features.sample_rate

    @property
    def mel_input(self) -> MelInput:
        learnt = _ANY_RANGE if self.mel_format.preset == "raw" else self.calibration.get("mels")
        return MelInput(self.features, self._convention, LearntMels(**learnt) if learnt else None)

    def _count_samples(self, frames: int) -> int:
        raise NotImplementedError

    def _pieces(self, mel: Tensor) -> Iterable[Tensor]:
        """The consecutive [samples] for [bands, frames], with the model's own settings."""
        raise NotImplementedError

    def _resynthesise(self, mel: Tensor, samples: int | None = None) -> Tensor:
        """On the CPU, cut or filled up to `samples`."""
        length = self._count_samples(mel.shape[1]) if samples is None else samples
        return self._joined([mel], length, lambda _, clip: self._pieces(clip))[0].cpu()

    def mel(self, audio: Any, sample_rate: int | None = None) -> Tensor:
        """[batch, bands, frames] of [batch, samples], or [bands, frames] of [samples] or of a file.

        `sample_rate` is that of the samples, if it is not the model's. The result is on the model's device, and
        passes gradients back to a tensor.
        """
        if isinstance(audio, str | os.PathLike):
            samples = read_audio(local_path(audio), self.sample_rate)
        else:
            samples = as_waveform(audio)
            if samples.ndim == 2 and samples.shape[1] <= 8 < len(samples):
                raise InputError(
                    f"The audio looks like {samples.shape[1]} channels. Give one, or the file: audio[:, 0]."
                )
            samples = resample(samples.T, sample_rate or self.sample_rate, self.sample_rate).T
        check_level(np.abs(samples).max(), audio if isinstance(audio, str | os.PathLike) else "The audio")
        has_gradient = isinstance(audio, Tensor) and audio.requires_grad and torch.is_grad_enabled()
        if has_gradient and sample_rate not in (None, self.sample_rate):
            raise InputError(f"Resampling has no gradient. Give audio at {self.sample_rate:,} Hz, or detach it.")
        return self.mel_input.mel(audio.float().cpu() if has_gradient else torch.from_numpy(samples)).to(self.device)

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
        mel_input = self.mel_input
        for clip in clips:
            mel_input.check_scale(clip, "The mel")
        return list(map(mel_input.converted, clips)), frames, mels.dim() == 3

    def _checked_chunks(self, mel: Any) -> Iterator[Tensor]:
        """What `stream` was given, as the network takes it. A whole mel is checked at once."""
        if isinstance(mel, Tensor | np.ndarray):
            self._checked_clips(mel, None)
            return map(self.mel_input.converted, as_mel(mel, self.features.n_mels).split(_STREAMED_FRAMES, dim=-1))
        return self._each_chunk(mel, self.mel_input)

    def _each_chunk(self, chunks: Iterable[Any], mel_input: MelInput) -> Iterator[Tensor]:
        """Their scale is judged on their start, since a short chunk from the middle tells too little."""
        shape, start = None, torch.empty(0)
        for number, given in enumerate(chunks):
            chunk = as_mel(given, self.features.n_mels, f"Chunk {number}")
            if (shape := shape or chunk.shape[:-1]) != chunk.shape[:-1]:
                raise InputError(f"Chunk {number} is {list(chunk.shape)}, but the first began with {list(shape)}.")
            if chunk.numel():
                mel_input.check(chunk, f"Chunk {number}")
                if start.shape[-1] < _JUDGED_FRAMES:
                    start = torch.cat([start, chunk], dim=-1)
                    mel_input.check_scale(start[0] if start.dim() == 3 else start, "The mel")
                yield mel_input.converted(chunk)

    def _joined(self, clips: list[Tensor], samples: int, vocode: Callable[[int, Tensor], Iterable[Tensor]]) -> Tensor:
        """[batch, samples] of the clips vocoded alone, so that neither padding nor neighbours can reach one."""
        batch = torch.zeros(len(clips), samples, device=self.device)
        for row, clip in enumerate(clips):
            place = 0
            for piece in vocode(row, clip):
                batch[row, place : place + len(piece)] = piece[: max(samples - place, 0)]
                place += len(piece)
        return batch

    def predict_step(self, batch: Clip | Segments, batch_idx: int, dataloader_idx: int = 0) -> Vocoded | list[Tensor]:
        """For `Segments`, each item's waveform."""
        if not isinstance(batch, Clip):
            check_batch(batch, Segments)
            mels = (mel[:, :frames] for mel, frames in zip(batch.mel, batch.frames(), strict=True))
            return [self._finite_audio(mel, f"Item {row} of batch {batch_idx}") for row, mel in enumerate(mels)]
        return Vocoded(batch.number, self._finite_audio(batch.mel, batch.name, batch.samples).numpy())

    def _finite_audio(self, mel: Tensor, name: str, samples: int | None = None) -> Tensor:
        audio = self._resynthesise(mel, samples)
        if len(audio) and not torch.stack(audio.aminmax()).isfinite().all():
            raise InputError(f"{name} gives audio that is not finite. {OTHER_SETTINGS}")
        return audio
