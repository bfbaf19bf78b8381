"""WaveGlow's features, which are Tacotron 2's."""

from dataclasses import dataclass

from torch import Tensor

from lightning_models.audio.spectra import Features
from lightning_models.settings import check_range

_HIGHEST = 3.5  # A full-scale tone reaches 2.4.
_UNDERSHOOT = 2.0  # Predicted mels go a little below the floor.
_FRAMES_TO_JUDGE = 20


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
        # Speech always has a quiet band somewhere. Base-10 logarithms and normalised mels never get that low.
        is_never_quiet = mel.shape[-1] >= _FRAMES_TO_JUDGE and low > max(self.silence / 2, -6)
        if is_never_quiet or low < self.silence - _UNDERSHOOT or high > _HIGHEST:
            return f"its values run from {low:.3g} to {high:.3g}, and this model's from about {self.silence:.3g} to 2"
        return None
