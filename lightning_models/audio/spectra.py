"""Short-time spectra and mel bands, and the settings that every feature pipeline has."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models import kernels
from lightning_models.core.settings import check_choices, check_range
from lightning_models.errors import InputError

MelScale = Literal["slaney", "htk"]
_BLOCK_FRAMES = 2048  # Long recordings are analysed this many frames at a time.
# Slaney's scale is linear up to 1 kHz, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_LOG = 1000.0, 15.0, 27 / math.log(6.4)
_HTK_KNEE_HERTZ = 700.0


def _to_mels(hertz: float) -> float:
    if hertz < _KNEE_HERTZ:
        return hertz * _KNEE_MELS / _KNEE_HERTZ
    return _KNEE_MELS + _MELS_PER_LOG * math.log(hertz / _KNEE_HERTZ)


def _edges(bands: int, low: float, high: float, scale: MelScale) -> np.ndarray:
    """In hertz. A band rises from one to the next, and falls to the third."""
    if scale == "htk":
        return np.geomspace(low + _HTK_KNEE_HERTZ, high + _HTK_KNEE_HERTZ, bands + 2) - _HTK_KNEE_HERTZ
    mels = np.linspace(_to_mels(low), _to_mels(high), bands + 2)
    return _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))


@functools.lru_cache(maxsize=16)
def _triangles(sample_rate: int, n_fft: int, bands: int, low: float, high: float, scale: MelScale) -> np.ndarray:
    bins = np.fft.rfftfreq(n_fft, 1 / sample_rate)
    corners = np.lib.stride_tricks.sliding_window_view(_edges(bands, low, high, scale), 3)
    return np.array([np.interp(bins, at, [0, 2 / (at[2] - at[0]), 0]) for at in corners], dtype=np.float32)


def mirrored(audio: Tensor, margin: int) -> Tensor:
    length = audio.shape[-1]
    if length <= margin:  # It is mirrored several times.
        return audio[..., torch.from_numpy(np.pad(np.arange(length), margin, mode="reflect"))]
    return torch.cat([audio[..., 1 : margin + 1].flip(-1), audio, audio[..., -margin - 1 : -1].flip(-1)], dim=-1)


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
    mel_scale: MelScale = field(default="slaney", kw_only=True)
    power: Literal[1, 2] = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        check_choices(self)
        check_range(self, "sample_rate", "n_fft", "hop_length", "win_length", low=1, below=1 << 20)
        check_range(self, "n_mels", low=1, below=1 << 12)
        if self.n_fft % 2 or not self.hop_length < self.win_length <= self.n_fft:
            raise InputError(
                f"n_fft ({self.n_fft}) must be even and at least win_length ({self.win_length}), "
                f"which must be above hop_length ({self.hop_length})."
            )
        if not 0 <= self.fmin < self.top <= self.sample_rate / 2:
            raise InputError(
                f"fmin ({self.fmin}) and fmax ({self.fmax}) must rise, and lie between 0 and half the sample_rate "
                f"({self.sample_rate / 2:g})."
            )

    @property
    def top(self) -> float:
        """The highest band's upper edge, in hertz."""
        return self.sample_rate / 2 if self.fmax is None else self.fmax

    @property
    def bins(self) -> int:
        return self.n_fft // 2 + 1

    @property
    def silence(self) -> float:
        """The value of a band that holds nothing."""
        return float(self.scale(torch.zeros(())))

    @property
    def loudest(self) -> float:
        """An amplitude that no band of a recording reaches: four times that of a full-scale tone's bin."""
        return float(self.win_length * self.filters().sum(1).max() ** (1 / self.power))

    def scale(self, amplitudes: Tensor) -> Tensor:
        """Amplitudes as the values that the network sees."""
        raise NotImplementedError

    def unscale(self, values: Tensor) -> Tensor:
        """The amplitudes that `scale` took."""
        raise NotImplementedError

    def range_problem(self, mel: Tensor) -> str | None:
        """Why the values of [bands, frames] look as if other settings had made them, if they do."""
        raise NotImplementedError

    def emphasise(self, audio: Tensor) -> Tensor:
        """What is done to the audio before it is analysed."""
        return audio

    def deemphasise(self, audio: Tensor, previous: float = 0.0) -> Tensor:
        """Undoes `emphasise` on [samples], which follow a sample that came out as `previous`."""
        return audio

    def analysing_like(self, other: "Features") -> Self:
        """With our scale, but the frames and bands of `other`."""
        return replace(self, **{setting.name: getattr(other, setting.name) for setting in fields(Features)})

    def count_frames(self, samples: int) -> int:
        return 1 + samples // self.hop_length

    def filters(self) -> Tensor:
        """[bands, bins]: triangles of equal area."""
        sizes = self.sample_rate, self.n_fft, self.n_mels
        return torch.from_numpy(_triangles(*sizes, self.fmin, self.top, self.mel_scale))

    def band_widths(self) -> Tensor:
        """[bands], in hertz."""
        edges = _edges(self.n_mels, self.fmin, self.top, self.mel_scale)
        return torch.from_numpy(edges[2:] - edges[:-2]).float()

    def spreading(self) -> Tensor:
        """[bins, bands]: each bin as a mean of the bands that cover it, or else as the first or the last."""
        filters = self.filters()
        cover, used = filters.sum(0), filters.sum(1).nonzero()[:, 0]
        is_high = torch.arange(self.bins, device="cpu") > filters[used[-1]].argmax()
        nearest = F.one_hot(torch.where(is_high, used[-1], used[0]), self.n_mels)
        return torch.where(cover[:, None] > 0, filters.T / cover[:, None].clamp_min(1e-20), nearest).contiguous()

    def pseudo_inverse(self) -> Tensor:
        """[bins, bands]. Bands that are narrower than a bin repeat one another, and are not told apart."""
        inverse: Tensor = torch.linalg.pinv(self.filters().double(), rtol=1e-2).float()
        return inverse

    def _transform(self, padded: Tensor) -> Tensor:
        window = torch.hann_window(self.win_length, device="cpu")
        return torch.stft(padded, self.n_fft, self.hop_length, self.win_length, window, False, return_complex=True)

    def stft(self, audio: Tensor) -> Tensor:
        """Complex [..., bins, frames] of [samples] or [batch, samples]. Frame f is centred on sample f * hop."""
        return self._transform(self._padded(audio))

    def istft(self, spectrum: Tensor, samples: int) -> Tensor:
        window = torch.hann_window(self.win_length, device="cpu")
        return torch.istft(spectrum, self.n_fft, self.hop_length, self.win_length, window, length=samples)

    def _mel_of(self, amplitudes: Tensor) -> Tensor:
        filters = self.filters() if amplitudes.is_cpu else _constants(self, amplitudes.device)[1]
        with kernels.without_autocast(amplitudes):
            return self.scale(rootable(filters @ amplitudes**self.power) ** (1 / self.power))

    def _padded(self, audio: Tensor) -> Tensor:
        return mirrored(audio, self.n_fft // 2)

    def mel(self, audio: Tensor) -> Tensor:
        """[..., bands, frames] of [samples] or [batch, samples]."""
        padded = self._padded(self.emphasise(audio))
        step = _BLOCK_FRAMES * self.hop_length
        starts, span = range(0, padded.shape[-1] - self.n_fft + 1, step), step - self.hop_length + self.n_fft
        blocks = [self._mel_of(amplitude(self._transform(padded[..., start : start + span]))) for start in starts]
        return torch.cat(blocks, dim=-1)

    def mel_of_blocks(self, blocks: Iterable[Tensor]) -> tuple[Tensor, int]:
        """The mel and the length of a recording that comes in pieces of [samples], few of which are held at once."""
        hop, margin = self.hop_length, math.ceil(self.n_fft / self.hop_length)
        held, known, parts, samples = torch.zeros(0), 0, [], 0  # The first `known` frames of `held` are in `parts`.
        for block in blocks:
            held, samples = torch.cat([held, block]), samples + len(block)
            if (stop := len(held) // hop - margin) >= _BLOCK_FRAMES + margin:
                parts.append(self.mel(held)[:, known:stop])
                held, known = held[(stop - margin) * hop :], margin
        return torch.cat([*parts, self.mel(held if samples else torch.zeros(1))[:, known:]], dim=1), max(samples, 1)

    def for_frames(self, audio: Tensor, *, has_margins: bool = False) -> Tensor:
        """The samples that `spectra_of` takes.

        A crop that `has_margins` brings n_fft / 2 real samples on either side, in place of its mirror image.
        """
        return self.emphasise(audio) if has_margins else self._padded(self.emphasise(audio))

    def spectra_of(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        """[..., bands, frames] and [..., bins, frames], on the same scale and on any device."""
        if samples.is_cpu:
            amplitudes = amplitude(self._transform(samples))
        else:  # Not every device has complex numbers.
            frames = samples.unfold(-1, self.n_fft, self.hop_length) * _constants(self, samples.device)[0]
            amplitudes = kernels.power_spectrum(frames).sqrt().mT
        return self._mel_of(amplitudes), self.scale(amplitudes)

    def mel_and_magnitude(self, audio: Tensor, *, has_margins: bool = False) -> tuple[Tensor, Tensor]:
        """`spectra_of` [samples] or [batch, samples]. See `for_frames` for `has_margins`."""
        return self.spectra_of(self.for_frames(audio, has_margins=has_margins))


@functools.lru_cache(maxsize=8)
def _constants(features: Features, device: torch.device) -> tuple[Tensor, Tensor]:
    """The window, centred in n_fft, and the filters. Copying them for each batch would make the host wait."""
    spare = features.n_fft - features.win_length
    window = F.pad(torch.hann_window(features.win_length, device="cpu"), (spare // 2, spare - spare // 2))
    return window.to(device), features.filters().to(device)


def amplitude(spectrum: Tensor) -> Tensor:
    """`spectrum.abs()`, without its slow guard against an overflow that audio cannot reach."""
    return rootable(spectrum.real.square() + spectrum.imag.square()).sqrt()


def rootable(energies: Tensor) -> Tensor:
    """A root's gradient at zero is infinite, so silence would give NaN."""
    return energies.clamp_min(1e-30) if energies.requires_grad else energies
