"""Putting a batch of crops in rooms, under noise, and through narrow lines and codecs, on the host or on a device."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_HOP, _BAND = 256, 9  # A codec's frames are two hops long, and its bands have so many bins.
_MASKED = 0.003  # Of a frame's mean power. A codec spends nothing on what is fainter.


class Line(NamedTuple):
    """A band with Butterworth's slopes, in hertz, that ends at `top`."""

    top: float
    low: float = 0.0
    high: float = 1e9
    order: int = 1
    distortion: float = 0.0
    """The size of an error that grows with the signal, as a telephone's coding makes it."""


class Pending(NamedTuple):
    """A crop, and what is still to be done to it."""

    crop: np.ndarray
    response: np.ndarray | None = None
    noise: np.ndarray | None = None
    """At its level beside a crop whose root mean square is one."""
    line: Line | None = None
    coarseness: float | None = None
    """A codec's step, beside the amplitude of a band."""


def _rows(arrays: Sequence[np.ndarray], width: int) -> Tensor:
    rows = np.zeros((len(arrays), width), np.float32)
    for row, values in zip(rows, arrays, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(rows)


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(1, keepdim=True).sqrt().clamp_min(1e-9)


def _coded(crops: Tensor, coarseness: Tensor) -> Tensor:
    """As MP3 and Opus do: each frame's spectrum is rounded, in steps that grow with the level of its bands."""
    length, taper = crops.shape[1], torch.hann_window(2 * _HOP, device=crops.device).sqrt()
    frames: Tensor = F.pad(crops, (_HOP, _HOP + -length % _HOP)).unfold(1, 2 * _HOP, _HOP) * taper
    spectra = torch.view_as_real(torch.fft.rfft(frames))  # [crops, frames, bins, 2]
    power = spectra.square().sum(3)
    levels = F.avg_pool1d(power, _BAND, 1, _BAND // 2) + _MASKED * power.mean(2, keepdim=True)
    steps = (levels.sqrt() * coarseness[:, None, None]).clamp_min(1e-12)[..., None]
    frames = torch.fft.irfft(torch.view_as_complex((spectra / steps).round() * steps)) * taper
    return (frames[:, 1:, :_HOP] + frames[:, :-1, _HOP:]).flatten(1)[:, :length]


class PendingBatch(NamedTuple):
    crops: Tensor
    """[batch, window]"""
    in_rooms: Tensor
    """The rows that `responses` and `directs` are for."""
    responses: Tensor
    directs: Tensor
    noisy: Tensor
    """The rows that `noises` are for."""
    noises: Tensor
    on_lines: Tensor
    """The rows that `lines` are for."""
    lines: Tensor
    errors: Tensor
    """[window] normal draws."""
    coded: Tensor
    """The rows that `coarseness` is for."""
    coarseness: Tensor

    @classmethod
    def of(cls, items: Sequence[Pending], random: np.random.Generator) -> Self:
        window = len(items[0].crop)
        rooms = {row: item.response for row, item in enumerate(items) if item.response is not None}
        noises = {row: item.noise for row, item in enumerate(items) if item.noise is not None}
        lines = {row: np.array(item.line) for row, item in enumerate(items) if item.line is not None}
        codecs = {row: item.coarseness for row, item in enumerate(items) if item.coarseness is not None}
        return cls(
            _rows([item.crop for item in items], window),
            torch.tensor(list(rooms), dtype=torch.long),
            _rows(list(rooms.values()), max(map(len, rooms.values()), default=0)),
            torch.tensor([int(np.abs(response).argmax()) for response in rooms.values()], dtype=torch.long),
            torch.tensor(list(noises), dtype=torch.long),
            _rows(list(noises.values()), window),
            torch.tensor(list(lines), dtype=torch.long),
            _rows(list(lines.values()), len(Line._fields)),
            torch.from_numpy(random.standard_normal(window if lines else 0, np.float32)),
            torch.tensor(list(codecs), dtype=torch.long),
            torch.tensor(list(codecs.values()), dtype=torch.float32),
        )

    def applied(self, rate: int) -> Tensor:
        crops, window, device = self.crops, self.crops.shape[1], self.crops.device
        if len(self.in_rooms):
            dry, size = crops[self.in_rooms], 1 << (window + self.responses.shape[1]).bit_length()
            echoed = torch.fft.irfft(torch.fft.rfft(dry, size) * torch.fft.rfft(self.responses, size))
            echoed = echoed.gather(1, self.directs[:, None] + torch.arange(window, device=device))
            crops = crops.index_copy(0, self.in_rooms, echoed * (_rms(dry) / _rms(echoed)))
        if len(self.noisy):
            clean = crops[self.noisy]
            crops = crops.index_copy(0, self.noisy, clean + self.noises * _rms(clean))
        if len(self.on_lines):
            size, (top, low, high, order, distortion) = 1 << (window - 1).bit_length(), self.lines.T[..., None]
            hertz = torch.fft.rfftfreq(size, 1 / rate, device=device).clamp_min(1)
            gains = ((1 + (low / hertz) ** (2 * order)) * (1 + (hertz / high) ** (4 * order))).rsqrt() * (hertz < top)
            narrow = torch.fft.irfft(torch.fft.rfft(crops[self.on_lines], size) * gains)[:, :window]
            errors = torch.fft.irfft(torch.fft.rfft(narrow * distortion * self.errors, size) * (hertz < top))
            crops = crops.index_copy(0, self.on_lines, narrow + errors[:, :window])
        if len(self.coded):
            crops = crops.index_copy(0, self.coded, _coded(crops[self.coded], self.coarseness))
        return crops
