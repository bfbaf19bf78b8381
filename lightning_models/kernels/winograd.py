"""Wide convolutions on a CPU with a half to a quarter of the multiplications, after Lavin and Gray (2016).

The input is cut into overlapping tiles. Tiles and kernels are evaluated as polynomials at a few points, where the
convolution is one matrix product a point, and the outputs are interpolated from those. Values are [batch, *space,
channels]. Rounding errors are about ten times a direct convolution's.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.kernels.devices import scratch_elements
from lightning_models.kernels.matmul import is_mkl_slow

_POINTS = (1, 0, -1, 1 / 2, -2, 2, -1 / 2)  # And infinity. More would cost accuracy.
_TILE = 4  # The outputs along an axis of an image, and the taps in each piece of a long kernel.
_MIN_CHANNELS, _MIN_TILES = 192, 64  # With fewer, the transforms cost more than the products save.
_MAX_SHARE_OF_MULTIPLIES = 0.7
_LONG, _STRETCH = 512, 512  # Tiles.
_MIN_CHANNELS_IF_LONG = 128


class _Matrices(NamedTuple):
    of_inputs: Tensor  # [points, points]
    of_kernel: Tensor  # [pieces * points, taps]
    to_outputs: Tensor  # [outputs, points]


@functools.cache
def _matrices(outputs: int, taps: int, pieces: int, axes: int) -> _Matrices:
    piece = taps if pieces == 1 else outputs
    count = outputs + piece - 1

    def powers(columns: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: count - 1], columns, increasing=True), np.eye(columns)[-1]])

    parts = np.linalg.inv(powers(count)).T, np.kron(np.eye(pieces), powers(piece))[:, :taps], powers(outputs).T
    with torch.inference_mode(False):
        return _Matrices(
            *(torch.from_numpy(functools.reduce(np.kron, [part] * axes)).float().contiguous() for part in parts)
        )


@dataclass(frozen=True)
class _Tiling:
    """A dilated convolution is tiled as so many interleaved sequences. Only sequences have dilation or pieces."""

    space: tuple[int, ...]
    taps: int
    padding: int
    dilation: int
    step: int
    """The outputs of a tile along each axis."""
    pieces: int
    """A long kernel is cut into pieces of `step` taps, each of which meets the next tile."""

    @classmethod
    @functools.lru_cache(1024)
    def best(cls, space: tuple[int, ...], taps: int, padding: int, dilation: int) -> "_Tiling":
        longest = len(_POINTS) + 2 - taps
        if len(space) > 1 or longest < _TILE:
            return cls(space, taps, padding, dilation, _TILE, math.ceil(taps / _TILE))
        choices = (cls(space, taps, padding, dilation, step, 1) for step in range(2, longest + 1))
        return min(choices, key=lambda tiling: tiling.multiplies)

    @functools.cached_property
    def matrices(self) -> _Matrices:
        return _matrices(self.step, self.taps, self.pieces, len(self.space))

    @functools.cached_property
    def width(self) -> int:
        """The inputs of a tile along each axis."""
        return self.step - 1 + (self.taps if self.pieces == 1 else self.step)

    @functools.cached_property
    def outputs(self) -> list[int]:
        return [size + 2 * self.padding - self.dilation * (self.taps - 1) for size in self.space]

    @functools.cached_property
    def counts(self) -> list[int]:
        """The tiles along each axis."""
        return [math.ceil(size / self.dilation / self.step) + self.pieces - 1 for size in self.outputs]

    @functools.cached_property
    def tiles(self) -> int:
        return self.dilation * math.prod(self.counts)

    @functools.cached_property
    def multiplies(self) -> int:
        """For one item and one pair of channels."""
        return self.tiles * self.pieces * int(self.width ** len(self.space))

    @property
    def is_long(self) -> bool:
        return len(self.space) == self.pieces == 1 and self.tiles >= _LONG

    def cut(self, values: Tensor, width: int, padding: int) -> Tensor:
        """[batch, dilation, *counts, *tile, channels], which is a view unless zeros must be added."""
        ends = [(count - 1) * self.step + width for count in self.counts]
        after = [end * self.dilation - padding - size for end, size in zip(ends, values.shape[1:-1], strict=True)]
        if padding or any(after):
            values = F.pad(values, [0, 0, *(side for last in reversed(after) for side in (padding, last))])
        values = values.unflatten(1, (-1, self.dilation)).movedim(2, 1)
        for axis in range(len(ends)):
            values = values.unfold(2 + axis, width, self.step)
        return values.movedim(2 + len(ends), -1)

    def evaluate(self, matrix: Tensor, tiles: Tensor) -> Tensor:
        """[points, tiles, channels] of what `cut` gives, with a row of zeros for each further piece."""
        flat = tiles.reshape(-1, matrix.shape[1], tiles.shape[-1])
        points = flat.new_empty(len(flat) + self.pieces - 1, len(matrix), flat.shape[2])
        torch.bmm(matrix.expand(len(flat), -1, -1), flat, out=points[: len(flat)])
        points[len(flat) :] = 0
        return points.transpose(0, 1)

    def pieces_of(self, values: Tensor) -> Iterator[Tensor]:
        """For each piece of the kernel, the input [points, tiles, channels] that it meets."""
        points = self.evaluate(self.matrices.of_inputs, self.cut(values, self.width, self.padding))
        return (points[:, piece : points.shape[1] - self.pieces + 1 + piece] for piece in range(self.pieces))

    def items_at_once(self, weight: Tensor) -> int:
        return max(scratch_elements(weight.device) * self.pieces // (self.multiplies * max(weight.shape[:2])), 1)


def _convolved_in_stretches(values: Tensor, kernels: Tensor, bias: Tensor | None, tiling: _Tiling) -> Tensor:
    """A long sequence goes a cacheful at a time, and only its ends are copied to be padded.

    The transforms treat the interleaved sequences of a dilation as further channels. `kernels` is [points, in, out].
    """
    (of_inputs, _, to_outputs), (count,), phases = tiling.matrices, tiling.counts, tiling.dilation
    result = values.new_empty(len(values), count, tiling.step, phases * kernels.shape[2])
    size = math.ceil(count / math.ceil(tiling.tiles / _STRETCH))
    for sequence, outputs in zip(values.contiguous(), result, strict=True):
        for number, written in enumerate(outputs.split(size)):
            start = number * size * tiling.step * phases - tiling.padding
            stop = start + (len(written) * tiling.step + tiling.taps - 1) * phases
            read = sequence[max(start, 0) : max(stop, 0)]
            if missing := stop - start - len(read):
                before = min(max(-start, 0), missing)
                read = F.pad(read, (0, 0, before, missing - before))
            tiles = read.view(-1, phases * read.shape[1]).unfold(0, tiling.width, tiling.step).mT
            points = torch.bmm(of_inputs.expand(len(tiles), -1, -1), tiles).transpose(0, 1)
            products = torch.bmm(points.reshape(len(points), -1, read.shape[1]), kernels)
            if bias is not None:
                products[0] += bias
            by_tile = products.view(len(points), len(tiles), -1).transpose(0, 1)
            torch.bmm(to_outputs.expand(len(tiles), -1, -1), by_tile, out=written)
    return result.view(len(values), -1, kernels.shape[2])[:, : tiling.outputs[0]].contiguous()


def _convolved(values: Tensor, kernels: Tensor, bias: Tensor | None, tiling: _Tiling) -> Tensor:
    """`kernels` is [pieces, points, in, out]."""
    if tiling.is_long:
        return _convolved_in_stretches(values, kernels[0], bias, tiling)
    to_outputs, together = tiling.matrices.to_outputs, tiling.items_at_once(kernels[0, 0])
    padded = [count * tiling.step * tiling.dilation for count in tiling.counts]
    result = values.new_empty(len(values), *padded, kernels.shape[3])
    for items, written in zip(values.split(together), result.split(together), strict=True):
        products = None
        for points, matrices in zip(tiling.pieces_of(items), kernels, strict=True):
            products = torch.bmm(points, matrices) if products is None else products.baddbmm_(points, matrices)
        assert products is not None
        if bias is not None:
            products[0] += bias  # What stands at the point 1 reaches every output of the tile alike.
        operands = to_outputs.expand(products.shape[1], -1, -1), products.transpose(0, 1)
        if (tiles := tiling.cut(written, tiling.step, 0)).is_contiguous():
            torch.bmm(*operands, out=tiles.view(products.shape[1], len(to_outputs), -1))
        else:
            tiles.copy_(torch.bmm(*operands).view(tiles.shape))
    return result[(slice(None), *map(slice, tiling.outputs))].contiguous()


def _evaluated_kernels(weight: Tensor, tiling: _Tiling, flipped: bool = False) -> Tensor:
    """[pieces, points, out, in]."""
    matrix = tiling.matrices.of_kernel
    points = (matrix.flip(1) if flipped else matrix) @ weight.reshape(-1, matrix.shape[1]).T
    return points.view(tiling.pieces, -1, *weight.shape[:2])


def _weight_grad(values: Tensor, grad: Tensor, weight: Tensor, tiling: _Tiling) -> Tensor:
    matrices, together = tiling.matrices, tiling.items_at_once(weight)
    totals = weight.new_zeros(tiling.pieces, len(matrices.of_inputs), *weight.shape[:2])
    for items, changes in zip(values.split(together), grad.split(together), strict=True):
        changed = tiling.evaluate(matrices.to_outputs.T, tiling.cut(changes, tiling.step, 0))
        for total, points in zip(totals, tiling.pieces_of(items), strict=True):
            total.baddbmm_(changed[:, : points.shape[1]].mT, points)
    return (totals.view(len(matrices.of_kernel), -1).T @ matrices.of_kernel).view(weight.shape)


class _Convolution(torch.autograd.Function):
    """An image comes and goes with its channels second, so that the result is no view and may be overwritten."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None, padding: int, dilation: int) -> Tensor:
        ctx.channels = 1 if values.dim() == 4 else -1
        ctx.save_for_backward(values, weight)
        values = values.movedim(ctx.channels, -1)
        tiling = ctx.tiling = _Tiling.best(values.shape[1:-1], weight.shape[2], padding, dilation)
        return (
            _convolved(values, _evaluated_kernels(weight, tiling).mT, bias, tiling).movedim(-1, ctx.channels).detach()
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), tiling, grads = ctx.saved_tensors, ctx.tiling, list[Tensor | None]([None] * 5)
        values, grad = values.movedim(ctx.channels, -1), grad.movedim(ctx.channels, -1)
        if ctx.needs_input_grad[0]:
            back = _Tiling.best(
                grad.shape[1:-1], tiling.taps, tiling.dilation * (tiling.taps - 1) - tiling.padding, tiling.dilation
            )
            kernels = _evaluated_kernels(weight, back, flipped=True)
            grads[0] = _convolved(grad, kernels, None, back).movedim(-1, ctx.channels)
        if ctx.needs_input_grad[1]:
            grads[1] = _weight_grad(values, grad, weight, tiling)
        if ctx.needs_input_grad[2]:
            grads[2] = grad.sum(tuple(range(grad.dim() - 1)))
        return tuple(grads)


def pays(values: Tensor, weight: Tensor, padding: int, dilation: int) -> bool:
    """Whether `convolve` is the faster way for a sequence or an image."""
    values = values.movedim(1, -1) if values.dim() == 4 else values
    taps, axes = weight.shape[2], values.dim() - 2
    if min(weight.shape[:2]) < _MIN_CHANNELS_IF_LONG or taps < 3 or (axes > 1 and taps > 3):
        return False
    if is_mkl_slow():  # The products would go through MKL, and the direct convolution goes through oneDNN.
        return False
    tiling = _Tiling.best(values.shape[1:-1], taps, padding, dilation)
    if min(weight.shape[:2]) < _MIN_CHANNELS and not tiling.is_long:
        return False
    direct = math.prod(tiling.outputs) * taps**axes
    return len(values) * tiling.tiles >= _MIN_TILES and tiling.multiplies <= _MAX_SHARE_OF_MULTIPLIES * direct


def convolve(values: Tensor, weight: Tensor, bias: Tensor | None, padding: int, dilation: int) -> Tensor:
    """Of a sequence [batch, time, in], or of an image [batch, in, height, width] with a 3x3 kernel."""
    return _Convolution.apply(values, weight, bias, padding, dilation)  # type: ignore[no-any-return, no-untyped-call]
