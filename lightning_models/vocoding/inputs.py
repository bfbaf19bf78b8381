"""Between the mels that a user has and those that a network takes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.audio.arrays import LARGEST_MEL, as_mel, as_waveform, check_mel, read_mel
from lightning_models.audio.files import check_level, read_audio, resample
from lightning_models.audio.spectra import Features
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.vocoding.formats import Convention

OTHER_SETTINGS = (
    "Other settings have made it, which gives noise or silence. Name them with --model.mel_format.preset, or "
    "fine-tune on such mels with --data.mel_dir. For a model that was trained on this very scale, the preset is raw."
)
_LARGEST_ENERGY = 1e12
_RANGE_SLACK = 0.25
_STREAMED_FRAMES, _JUDGED_FRAMES = 32, 200
_CLEAR_ERROR, _CLEAR_GAIN = 0.2, 0.5  # Of our mels' deviation; and of the error that is there without rescaling.


@dataclass(frozen=True)
class LearntMels:
    """What training has seen of the user's own mels. Ours are `gain` times theirs plus `offset`, band by band."""

    low: float
    high: float
    gain: list[float] | None = None
    offset: list[float] | None = None

    @classmethod
    def of(cls, given: Tensor, computed: Tensor, may_rescale: bool) -> Self:
        """From the same [bands, frames] in both forms. Rescaling undoes another base, level or normalisation."""
        gain = (computed.std(1, correction=0) + 1e-6) / (given.std(1, correction=0) + 1e-6)
        offset = computed.mean(1) - gain * given.mean(1)
        before, after = ((mel - computed).abs().mean() for mel in (given, given * gain[:, None] + offset[:, None]))
        is_rescaled = may_rescale and before > _CLEAR_ERROR * computed.std() and after < _CLEAR_GAIN * before
        return cls(float(given.min()), float(given.max()), *((gain.tolist(), offset.tolist()) if is_rescaled else ()))

    @classmethod
    def read(cls, measured: Mapping[str, Tensor]) -> Self | None:
        return cls(**{name: values.tolist() for name, values in measured.items()}) if measured else None  # type: ignore[arg-type]

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(x, dtype=torch.float64) for name, x in vars(self).items() if x is not None}

    def covers(self, mel: Tensor) -> bool:
        slack = _RANGE_SLACK * (self.high - self.low)
        return bool(self.low - slack <= mel.min() and mel.max() <= self.high + slack)


@dataclass(frozen=True)
class MelInput:
    """Mels are [..., bands, frames]. The user's follow a `convention`, or what was `learnt`, or else `features`."""

    features: Features
    convention: Convention | None = None
    learnt: LearntMels | None = None

    @property
    def lead(self) -> int:
        """The sample that a given mel's first frame is centred on."""
        return self.convention.lead if self.convention else 0

    @property
    def _largest(self) -> float:
        return _LARGEST_ENERGY if self.convention and self.convention.encoding == "linear" else LARGEST_MEL

    def _rescaling(self) -> tuple[Tensor, Tensor] | None:
        if self.learnt is None or self.learnt.gain is None:
            return None
        return torch.tensor(self.learnt.gain)[:, None], torch.tensor(self.learnt.offset)[:, None]

    def check(self, mel: Tensor, origin: Any) -> None:
        check_mel(mel, origin, self._largest)

    def read(self, path: Path) -> Tensor:
        """A file's mel as the user has it."""
        return read_mel(path, self.features.n_mels, self._largest)

    def check_scale(self, mel: Tensor, origin: Any) -> None:
        """Refuse one of the user's [bands, frames] that other settings have made."""
        self.check(mel, origin)
        if problem := self._problem(mel):
            raise InputError(f"{origin} is on another scale: {problem}. {OTHER_SETTINGS}")

    def _problem(self, mel: Tensor) -> str | None:
        if self.convention is not None:
            return self.convention.range_problem(mel)
        if self.learnt is None or not (self.learnt.covers(mel) or self._rescaling()):
            return self.features.range_problem(mel)
        if self.learnt.covers(mel):
            return None
        trained = f"those that it was trained on from {self.learnt.low:.3g} to {self.learnt.high:.3g}"
        return f"its values run from {mel.min():.3g} to {mel.max():.3g}, and {trained}"

    def converted(self, mel: Tensor) -> Tensor:
        """The user's mel as the network takes it."""
        if self.convention is not None:
            return self.features.scale(self.convention.unscale(mel))
        return mel if (terms := self._rescaling()) is None else mel * terms[0] + terms[1]

    def mel(self, audio: Tensor) -> Tensor:
        """Of [..., samples], as the user would make it."""
        mel = (self.convention or self.features).mel(audio)
        return mel if self.convention or (terms := self._rescaling()) is None else (mel - terms[1]) / terms[0]

    def mel_of_given(self, audio: Any, sample_rate: int | None) -> Tensor:
        """See `Vocoder.mel`."""
        rate, is_file = self.features.sample_rate, isinstance(audio, str | os.PathLike)
        if is_file:
            samples = read_audio(local_path(audio), rate)
        else:
            samples = as_waveform(audio)
            if samples.ndim == 2 and samples.shape[1] <= 8 < len(samples):
                raise InputError(
                    f"The audio looks like {samples.shape[1]} channels. Give one, or the file: audio[:, 0]."
                )
            samples = resample(samples.T, sample_rate or rate, rate).T
        check_level(np.abs(samples).max(), audio if is_file else "The audio")
        has_gradient = isinstance(audio, Tensor) and audio.requires_grad and torch.is_grad_enabled()
        if has_gradient and sample_rate not in (None, rate):
            raise InputError(f"Resampling has no gradient. Give audio at {rate:,} Hz, or detach it.")
        return self.mel(audio.float().cpu() if has_gradient else torch.from_numpy(samples))

    def clips(self, mel: Any, lengths: Any) -> tuple[list[Tensor], int, bool]:
        """Each converted [bands, frames] without its padding, the padded length, and whether there was a batch axis."""
        mels = as_mel(mel, self.features.n_mels)
        batch, frames = mels if mels.dim() == 3 else mels[None], mels.shape[-1]
        counts = [frames] * len(batch) if lengths is None else torch.as_tensor(lengths).flatten().tolist()
        if lengths is not None and not all(isinstance(count, int) and 1 <= count <= frames for count in counts):
            raise InputError(f"lengths must be whole numbers of frames from 1 to {frames}, but they are {counts}.")
        if len(counts) != len(batch) or not counts:
            raise InputError(f"There are {len(batch)} mels and {len(counts)} lengths. Give one of each for every clip.")
        clips = [one[:, :count] for one, count in zip(batch, counts, strict=True)]
        for clip in clips:
            self.check_scale(clip, "The mel")
        return list(map(self.converted, clips)), frames, mels.dim() == 3

    def with_gradient(self, mel: Tensor) -> Tensor:
        """Converted, as [batch, bands, frames]. Its scale is not judged, since a model in training may have made it."""
        if not isinstance(mel, Tensor) or not mel.is_floating_point():
            raise InputError("vocode_differentiable takes a tensor of floats. For others, use `vocode`.")
        self.check(checked := as_mel(mel, self.features.n_mels), "The mel")
        mel = kernels.at_least_float32(mel if mel.shape == checked.shape else mel.mT)
        return self.converted(mel.cpu()).reshape(-1, *mel.shape[-2:])

    def chunks(self, mel: Any) -> Iterator[Tensor]:
        """What `stream` was given, converted. A whole mel is checked at once."""
        if isinstance(mel, Tensor | np.ndarray):
            self.clips(mel, None)
            return map(self.converted, as_mel(mel, self.features.n_mels).split(_STREAMED_FRAMES, dim=-1))
        return self._each_chunk(mel)

    def _each_chunk(self, chunks: Iterable[Any]) -> Iterator[Tensor]:
        """Their scale is judged on their start, since a short chunk from the middle tells too little."""
        shape, start = None, torch.empty(0)
        for number, given in enumerate(chunks):
            chunk = as_mel(given, self.features.n_mels, f"Chunk {number}")
            if (shape := shape or chunk.shape[:-1]) != chunk.shape[:-1]:
                raise InputError(f"Chunk {number} is {list(chunk.shape)}, but the first began with {list(shape)}.")
            if chunk.numel():
                self.check(chunk, f"Chunk {number}")
                if start.shape[-1] < _JUDGED_FRAMES:
                    start = torch.cat([start, chunk], dim=-1)
                    self.check_scale(start[0] if start.dim() == 3 else start, "The mel")
                yield self.converted(chunk)
