"""Short-time spectra and mel bands, and the settings that every feature pipeline has."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.errors import InputError
from lightning_models.settings import check_range

_BLOCK_FRAMES = 2048  # Long recordings are analysed this many frames at a time.
# Slaney's scale is linear up to 1 kHz, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_LOG = 1000.0, 15.0, 27 / math.log(6.4)


def _to_mels(hertz: float) -> float:
    if hertz < _KNEE_HERTZ:
        return hertz * _KNEE_MELS / _KNEE_HERTZ
    return _KNEE_MELS + _MELS_PER_LOG * math.log(hertz / _KNEE_HERTZ)


@functools.lru_cache(maxsize=8)
def _triangles(sample_rate: int, n_fft: int, bands: int, low: float, high: float) -> np.ndarray:
    mels = np.linspace(_to_mels(low), _to_mels(high), bands + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))
    bins = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], dtype=np.float32)


def _mirrored(audio: Tensor, margin: int) -> Tensor:
    length = audio.shape[-1]
    if length <= margin:  # Torch reflects only once.
        return audio[..., torch.from_numpy(np.pad(np.arange(length), margin, mode="reflect"))]
    return F.pad(audio.reshape(-1, length), (margin, margin), mode="reflect").view(*audio.shape[:-1], -1)


@dataclass(frozen=True)
class Features:
    """How audio becomes a mel spectrogram. A subclass gives the defaults, and the scale of the values."""

    sample_rate: int
    n_fft: int
    hop_length: int
    win_length: int
    n_mels: int
    fmin: float
    fmax: float | None

    def __post_init__(self) -> None:
        check_range(self, "sample_rate", "n_fft", "hop_length", "win_length", low=1, below=1 << 20)
        check_range(self, "n_mels", low=1, below=1 << 12)
        if self.n_fft % 2 or not self.hop_length < self.win_length <= self.n_fft:
            raise InputError(
                f"n_fft ({self.n_fft}) must be even and at least win_length ({self.win_length}), "
                f"which must be above hop_length ({self.hop_length})."
            )
        if not 0 <= self.fmin < self._top <= self.sample_rate / 2:
            raise InputError(
                f"fmin ({self.fmin}) and fmax ({self.fmax}) must rise, and lie between 0 and half the sample_rate "
                f"({self.sample_rate / 2:g})."
            )

    @property
    def _top(self) -> float:
        return self.sample_rate / 2 if self.fmax is None else self.fmax

    @property
    def bins(self) -> int:
        return self.n_fft // 2 + 1

    @property
    def silence(self) -> float:
        """The value of a band that holds nothing."""
        return float(self.scale(torch.zeros(())))

    def scale(self, amplitudes: Tensor) -> Tensor:
        """Amplitudes as the values that the network sees."""
        raise NotImplementedError

    def range_problem(self, mel: Tensor) -> str | None:
        """Why the values of [bands, frames] look as if other settings had made them, if they do."""
        raise NotImplementedError

    def emphasise(self, audio: Tensor) -> Tensor:
        """What is done to the audio before it is analysed."""
        return audio

    def count_frames(self, samples: int) -> int:
        return 1 + samples // self.hop_length

    def filters(self) -> Tensor:
        """[bands, bins]: triangles of equal area on Slaney's scale."""
        return torch.from_numpy(_triangles(self.sample_rate, self.n_fft, self.n_mels, self.fmin, self._top))

    def _transform(self, padded: Tensor) -> Tensor:
        window = torch.hann_window(self.win_length, device="cpu")
        return torch.stft(padded, self.n_fft, self.hop_length, self.win_length, window, False, return_complex=True)

    def stft(self, audio: Tensor) -> Tensor:
        """Complex [..., bins, frames] of [samples] or [batch, samples]. Frame f is centred on sample f * hop."""
        return self._transform(_mirrored(audio, self.n_fft // 2))

    def istft(self, spectrum: Tensor, samples: int) -> Tensor:
        window = torch.hann_window(self.win_length, device="cpu")
        return torch.istft(spectrum, self.n_fft, self.hop_length, self.win_length, window, length=samples)

    def _mel_of(self, amplitudes: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self.scale(self.filters() @ amplitudes)

    def mel(self, audio: Tensor) -> Tensor:
        """[..., bands, frames] of [samples] or [batch, samples]."""
        padded = _mirrored(self.emphasise(audio), self.n_fft // 2)
        step = _BLOCK_FRAMES * self.hop_length
        starts, span = range(0, audio.shape[-1] + 1, step), step - self.hop_length + self.n_fft
        blocks = [self._mel_of(amplitude(self._transform(padded[..., start : start + span]))) for start in starts]
        return torch.cat(blocks, dim=-1)

    def mel_and_magnitude(self, audio: Tensor, *, has_margins: bool = False) -> tuple[Tensor, Tensor]:
        """[..., bands, frames] and [..., bins, frames], on the same scale.

        A crop that `has_margins` brings n_fft / 2 real samples on either side, in place of its mirror image.
        """
        amplitudes = amplitude((self._transform if has_margins else self.stft)(self.emphasise(audio)))
        return self._mel_of(amplitudes), self.scale(amplitudes)


def amplitude(spectrum: Tensor) -> Tensor:
    """`spectrum.abs()`, without its slow guard against an overflow that audio cannot reach."""
    return (spectrum.real.square() + spectrum.imag.square()).sqrt()
