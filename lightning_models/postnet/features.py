"""The post-net's features, and the way back from magnitudes to sound."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.audio.spectra import Features
from lightning_models.core.settings import check_range
from lightning_models.errors import InputError
from lightning_models.vocoding.griffin_lim import GriffinLim

_RANGE_SLACK = 0.25  # Predicted mels overshoot a little.


@dataclass(frozen=True)
class PostNetFeatures(Features):
    """Decibels scaled into [0, 1], of pre-emphasised audio.

    Args:
        sample_rate: Recordings are resampled to this rate.
        n_fft: The length of the Fourier transform.
        hop_length: The samples from one frame to the next.
        win_length: The length of the Hann window.
        n_mels: The number of mel bands.
        fmin: The lowest band's lower edge, in hertz.
        fmax: The highest band's upper edge. Null means half the sample rate.
        mel_scale: How the bands are spaced.
        power: Whether a band sums amplitudes (1) or energies (2). The root of the latter is taken.
        preemphasis: The share of the previous sample that is subtracted from each.
        ref_level_db: The level that becomes 1.
        min_level_db: The level, from `ref_level_db`, that becomes 0.
        floor: The smallest amplitude.
    """

    sample_rate: int = 22_050
    n_fft: int = 2048
    hop_length: int = 275
    win_length: int = 1102
    n_mels: int = 80
    fmin: float = 0.0
    fmax: float | None = None
    preemphasis: float = 0.97
    ref_level_db: float = 20.0
    min_level_db: float = -100.0
    floor: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "preemphasis", low=0, below=1)
        check_range(self, "floor", low=1e-30)
        if self.min_level_db >= 0:
            raise InputError(f"min_level_db must be below 0, but it is {self.min_level_db}.")

    def analysing_like(self, other: Features) -> Self:
        """Without pre-emphasis the low bins are far louder, so the scale then reaches up to a full-scale tone."""
        features = super().analysing_like(other)
        if not self.preemphasis:
            return features
        top, bottom = math.ceil(20 * math.log10(other.win_length / 4)), self.ref_level_db + self.min_level_db
        return replace(features, preemphasis=0.0, ref_level_db=float(top), min_level_db=bottom - top)

    def emphasise(self, audio: Tensor) -> Tensor:
        emphasised = audio.clone()
        emphasised[..., 1:] -= self.preemphasis * audio[..., :-1]
        return emphasised

    def scale(self, amplitudes: Tensor) -> Tensor:
        decibels = 20 * amplitudes.clamp_min(self.floor).log10() - self.ref_level_db
        return (1 - decibels / self.min_level_db).clamp(0, 1)

    def unscale(self, values: Tensor, power: float = 1.0) -> Tensor:
        """The amplitudes, raised to `power`."""
        decibels = (1 - values.clamp(0, 1)) * self.min_level_db + self.ref_level_db
        return 10 ** (decibels * (power / 20))

    def range_problem(self, mel: Tensor) -> str | None:
        low, high = map(float, mel.aminmax())
        if low < -_RANGE_SLACK or high > 1 + _RANGE_SLACK:
            return f"its values run from {low:.3g} to {high:.3g}, and this model's from 0 to 1"
        return None

    def griffin_lim(self, magnitude: Tensor, iterations: int, power: float) -> Tensor:
        """Audio of hop * (frames - 1) samples for a scaled [bins, frames], starting from zero phase."""
        return self.deemphasise(GriffinLim(self, iterations)(self.unscale(magnitude, power)))

    def deemphasise(self, audio: Tensor, previous: float = 0.0) -> Tensor:
        """The recursion y[n] = x[n] + a y[n - 1] as a scan: each pass doubles how far back a sample has seen."""
        audio, reach = torch.cat([audio[:1] + self.preemphasis * previous, audio[1:]]), 1
        while reach < len(audio) and (share := self.preemphasis**reach) > 1e-9:
            audio = audio + share * F.pad(audio[:-reach], (reach, 0))
            reach *= 2
        return audio
