"""The peaks of symmetric filters' outputs, without ever holding those outputs whole."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models import kernels
from lightning_models.rawnet2.network.architecture import POOL

_PEAKS_AT_ONCE = 1024  # Their bands stay in the cache.


def band_peaks(waveform: Tensor, filters: Tensor) -> Tensor:
    """[batch, samples] through each of the symmetric [count, 1, taps], as [batch, time, count] of absolute maxima."""
    if not kernels.is_eager_float32_on_cpu(waveform):
        return kernels.max_pool(
            kernels.avoiding_bfloat16(F.conv1d, waveform[:, None], filters).mT.abs(), POOL, stride=POOL
        )
    # The two samples that meet one coefficient are added first, which halves the work. The centre meets itself.
    centre = filters.shape[2] // 2
    halves = torch.cat([filters[:, 0, :centre], filters[:, 0, centre, None] / 2], dim=1)
    differentiate = torch.is_grad_enabled() and (waveform.requires_grad or filters.requires_grad)
    return _Peaks.apply(waveform.contiguous(), halves, differentiate)  # type: ignore[no-any-return, no-untyped-call]


def _pieces(waveform: Tensor, half: int) -> Iterator[tuple[int, slice, slice, Tensor]]:
    """Each piece's clip, its peaks, its samples, and the sums [half, time] of the samples that the taps pair up."""
    peaks = (waveform.shape[1] - 2 * half + 2) // POOL
    for clip in range(len(waveform)):
        for first in range(0, peaks, _PEAKS_AT_ONCE):
            last = min(first + _PEAKS_AT_ONCE, peaks)
            samples = slice(POOL * first, POOL * last + 2 * half - 2)
            shifted = waveform[clip, samples].unfold(0, POOL * (last - first), 1)  # [taps, time]
            mirrored = shifted.index_select(0, torch.arange(2 * half - 2, half - 2, -1))
            yield clip, slice(first, last), samples, mirrored.add_(shifted[:half])


def _sum_shifted(rows: Tensor) -> Tensor:
    """The sum of [count, time] with row n delayed by n."""
    count, time = rows.shape
    return F.pad(rows, (0, count)).flatten()[: count * (time + count - 1)].view(count, -1).sum(0)


class _Peaks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waveform: Tensor, halves: Tensor, differentiate: bool) -> Tensor:
        count, half = halves.shape
        peaks = waveform.new_empty(len(waveform), (waveform.shape[1] - 2 * half + 2) // POOL, count)
        signs = torch.empty((*peaks.shape[:2], POOL, count) if differentiate else 0, dtype=torch.int8)
        for clip, times, _, folded in _pieces(waveform, half):
            bands = kernels.linear(folded.T, halves)[None]
            peaks[clip, times] = top = kernels.max_pool(
                bands.abs() if differentiate else bands.abs_(), POOL, stride=POOL
            )[0]
            if differentiate:  # Truncation leaves 1 or -1 where a band is at its peak, and 0 elsewhere.
                signs[clip, times] = bands.view(-1, POOL, count).div_(top.clamp_min(1e-30)[:, None])
        ctx.save_for_backward(waveform, halves, signs)
        return peaks

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        waveform, halves, signs = ctx.saved_tensors
        waveform_grad, halves_grad, half = torch.zeros_like(waveform), torch.zeros_like(halves), halves.shape[1]
        for clip, times, samples, folded in _pieces(waveform, half):
            chosen = signs[clip, times].float()
            shares = grad[clip, times] / chosen.abs().sum(1).clamp_min_(1)  # Equal peaks share their gradient.
            bands_grad = chosen.mul_(shares[:, None]).flatten(0, 1)
            kernels.add_product_(halves_grad, bands_grad.T, folded.T)
            folded_grad, total = kernels.linear(halves.T, bands_grad), waveform_grad[clip, samples]
            total[: len(total) - half + 1] += _sum_shifted(folded_grad)
            total[half - 1 :] += _sum_shifted(folded_grad.flip(0))
        return waveform_grad, halves_grad, None
