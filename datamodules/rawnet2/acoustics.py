"""Putting crops in a room and under noise: one by one on the host, or as a batch on a device."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio import degradations as degrade


class Noise(NamedTuple):
    samples: np.ndarray
    slope: float
    """That of `degradations.coloured`; 0 leaves the samples as they are."""
    snr_db: float


class Pending(NamedTuple):
    """A crop, and what is still to be done to it."""

    crop: np.ndarray
    response: np.ndarray | None
    noise: Noise | None

    def applied(self, rate: int) -> np.ndarray:
        crop = self.crop if self.response is None else degrade.in_room(self.crop, self.response)
        if self.noise is not None:
            samples, slope, snr_db = self.noise
            crop = degrade.with_noise(crop, degrade.coloured(samples, rate, slope) if slope else samples, snr_db)
        return crop.astype(np.float32, copy=False)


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
    """The rows that the rest are for."""
    noises: Tensor
    slopes: Tensor
    snr_db: Tensor

    @classmethod
    def of(cls, items: Sequence[Pending]) -> Self:
        window = len(items[0].crop)
        rooms = {row: item.response for row, item in enumerate(items) if item.response is not None}
        noises = {row: item.noise for row, item in enumerate(items) if item.noise is not None}
        return cls(
            _rows([item.crop for item in items], window),
            torch.tensor(list(rooms), dtype=torch.long),
            _rows(list(rooms.values()), max(map(len, rooms.values()), default=0)),
            torch.tensor([int(np.abs(response).argmax()) for response in rooms.values()], dtype=torch.long),
            torch.tensor(list(noises), dtype=torch.long),
            _rows([noise.samples for noise in noises.values()], window),
            torch.tensor([noise.slope for noise in noises.values()], dtype=torch.float32),
            torch.tensor([noise.snr_db for noise in noises.values()], dtype=torch.float32),
        )

    def applied(self, rate: int) -> Tensor:
        crops, window, device = self.crops, self.crops.shape[1], self.crops.device
        if len(self.in_rooms):
            dry, size = crops[self.in_rooms], 1 << (window + self.responses.shape[1]).bit_length()
            echoed = torch.fft.irfft(torch.fft.rfft(dry, size) * torch.fft.rfft(self.responses, size))
            echoed = echoed.gather(1, self.directs[:, None] + torch.arange(window, device=device))
            crops = crops.index_copy(0, self.in_rooms, echoed * (_rms(dry) / _rms(echoed)))
        if len(self.noisy):
            hertz = torch.fft.rfftfreq(window, 1 / rate, device=device).clamp_min(degrade.FLAT_BELOW_HERTZ)
            noises = torch.fft.irfft(torch.fft.rfft(self.noises) * hertz ** -self.slopes[:, None], window)
            clean = crops[self.noisy]
            gains = _rms(clean) / _rms(noises) * 10 ** (-self.snr_db[:, None] / 20)
            crops = crops.index_copy(0, self.noisy, clean + noises * gains)
        return crops
