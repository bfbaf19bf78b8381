"""Fourier transforms of short frames, for networks and losses. An NPU and an ONNX graph get them as products."""

import functools

import numpy as np
import torch
from torch import Tensor

from lightning_models.kernels.devices import is_traced, without_autocast


def has_fft(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and not is_traced()


@functools.lru_cache(maxsize=8)
def _waves(size: int) -> np.ndarray:
    """[size, 2 * bins]: the cosines, and then the sines."""
    basis = np.fft.rfft(np.eye(size))
    return np.concatenate([basis.real, basis.imag], axis=1).astype(np.float32)


@functools.lru_cache(maxsize=16)
def _kept_waves(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Training may use them later.
        return torch.from_numpy(_waves(size)).to(device)


def _waves_for(frames: Tensor) -> Tensor:
    size = frames.shape[-1]
    return (torch.from_numpy(_waves(size)) if is_traced() else _kept_waves(size, frames.device)).to(frames)


def power_spectrum(frames: Tensor) -> Tensor:
    """[..., size / 2 + 1] of [..., size]."""
    if has_fft(frames.device):
        spectrum = torch.view_as_real(torch.fft.rfft(frames)).square()
        return spectrum[..., 0] + spectrum[..., 1]
    with without_autocast(frames):
        real, imaginary = (frames @ _waves_for(frames)).square().chunk(2, dim=-1)
    return real + imaginary


def filter_frames(frames: Tensor, gains: Tensor) -> Tensor:
    """Each [..., size] with its spectrum multiplied by real [..., size / 2 + 1]."""
    size = frames.shape[-1]
    if has_fft(frames.device):
        filtered: Tensor = torch.fft.irfft(torch.fft.rfft(frames) * gains, size)
        return filtered
    waves = _waves_for(frames)
    # Each bin but the first and the last also stands for its mirror image.
    gains = torch.cat([gains[..., :1], 2 * gains[..., 1:-1], gains[..., -1:]], dim=-1) / size
    with without_autocast(frames):
        return (frames @ waves * torch.cat([gains, gains], dim=-1)) @ waves.T
