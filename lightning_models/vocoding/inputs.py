"""Between the mels that a user has and those that a network takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lightning_models.audio.arrays import LARGEST_MEL, check_mel, read_mel
from lightning_models.audio.spectra import Features
from lightning_models.errors import InputError
from lightning_models.vocoding.formats import Convention

OTHER_SETTINGS = (
    "Other settings have made it, which gives noise or silence. Name them with --model.mel_format.preset, or "
    "fine-tune on such mels with --data.mel_dir. For a model that was trained on this very scale, the preset is raw."
)
_LARGEST_ENERGY = 1e12
_RANGE_SLACK = 0.25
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
