"""WaveGlow's features, which are Tacotron 2's."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.spectra import Features
from lightning_models.core.settings import check_range

_UNDERSHOOT = 2.0  # Predicted mels go a little below the floor.
_FRAMES_TO_JUDGE = 20
_LOUD = -3.0
_LEAST_GRAIN = 0.75  # Of white noise's. Noisy recordings have 0.9 or more, and base-10 logarithms about 0.45.


@dataclass(frozen=True)
class WaveGlowFeatures(Features):
    """The natural logarithm of mel amplitudes.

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
        floor: The smallest amplitude.
    """

    sample_rate: int = 22_050
    n_fft: int = 1024
    hop_length: int = 256
    win_length: int = 1024
    n_mels: int = 80
    fmin: float = 0.0
    fmax: float | None = 8000.0
    floor: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "floor", low=1e-30)

    def scale(self, amplitudes: Tensor) -> Tensor:
        return amplitudes.clamp_min(self.floor).log()

    def unscale(self, values: Tensor) -> Tensor:
        return values.exp()

    def range_problem(self, mel: Tensor) -> str | None:
        low, high = map(float, mel.aminmax())
        # Base-10 logarithms and normalised mels have no quiet band anywhere. In a recording only noise does that.
        is_never_quiet = mel.shape[-1] >= _FRAMES_TO_JUDGE and low > max(self.silence / 2, -6) and high > _LOUD
        is_outside = low < self.silence - _UNDERSHOOT or high > math.log(self.loudest)
        if is_outside or (is_never_quiet and not self._may_be_noise(mel)):
            return f"its values run from {low:.3g} to {high:.3g}, and this model's from about {self.silence:.3g} to 2"
        return None

    def _may_be_noise(self, mel: Tensor) -> bool:
        """Whether it is as grainy as noise is on our scale, and no louder than noise that a file can hold."""
        white = np.random.default_rng(0).normal(0, 0.7, 100 * self.hop_length).astype(np.float32)
        noise = self.mel(torch.from_numpy(white))
        grain, usual = (one.diff(dim=0).diff(dim=1).abs().median() for one in (mel, noise))
        return bool(grain > _LEAST_GRAIN * usual and mel.mean() < noise.mean())
