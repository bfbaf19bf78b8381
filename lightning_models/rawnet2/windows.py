"""Cutting a recording into the windows whose embeddings are averaged."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.arrays import as_waveform
from lightning_models.audio.files import mixed
from lightning_models.errors import InputError

_MAX_CHANNELS = 8


def tiled(samples: np.ndarray, length: int) -> np.ndarray:
    """A short recording repeated end to end."""
    return samples[:length] if len(samples) >= length else np.resize(samples, length)


def cut_windows(blocks: Iterable[np.ndarray], window: int, overlap: int) -> Iterator[np.ndarray]:
    """Windows at every hop and then one at the very end, which repeats the one before if they coincide.

    The recording comes in `blocks`, and little more than one of them is held.
    """
    held, start, length = np.zeros(0, np.float32), 0, 0  # `start` is the next window's place in `held`.
    for block in blocks:
        held, length = np.concatenate([held, block]), length + len(block)
        while start + window <= len(held) and length > window:
            yield held[start : start + window]
            start += window - overlap
        dropped = max(len(held) - window, 0)
        held, start = held[dropped:], start - dropped
    yield tiled(held, window)


def mono(audio: Any) -> np.ndarray:
    """Samples with or without an axis of channels, mixed and scaled to a peak of one."""
    samples = as_waveform(audio)
    if samples.ndim == 2:
        if min(samples.shape) > _MAX_CHANNELS:
            raise InputError(
                f"Audio of the shape {list(samples.shape)} is no single recording. Give several as a list."
            )
        samples = mixed(samples if samples.shape[1] < len(samples) else samples.T)
    samples /= np.abs(samples).max() or 1
    return samples


def random_window(waveform: Tensor, window: int) -> Tensor:
    """Drawn by torch's generator. A short recording is repeated end to end."""
    start = int(torch.randint(max(len(waveform) - window, 0) + 1, ()))
    return waveform.repeat(-(-window // len(waveform)))[start : start + window]


def describe_windows(windowing: tuple[int, int, int]) -> str:
    return "{:,} Hz, in windows of {:,} samples that overlap by {:,}".format(*windowing)
