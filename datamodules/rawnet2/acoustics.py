"""Putting a batch of crops in rooms, under noise and through narrow lines, on the host or on a device."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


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


def _rows(arrays: Sequence[np.ndarray], width: int) -> Tensor:
    rows = np.zeros((len(arrays), width), np.float32)
    for row, values in zip(rows, arrays, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(rows)


def _rms(rows: Tensor) -> Tensor:
    return rows.square().mean(1, keepdim=True).sqrt().clamp_min(1e-9)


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

    @classmethod
    def of(cls, items: Sequence[Pending], random: np.random.Generator) -> Self:
        window = len(items[0].crop)
        rooms = {row: item.response for row, item in enumerate(items) if item.response is not None}
        noises = {row: item.noise for row, item in enumerate(items) if item.noise is not None}
        lines = {row: np.array(item.line) for row, item in enumerate(items) if item.line is not None}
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
        return crops
