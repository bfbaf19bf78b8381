"""Layers under the original's spectral norm.

Unlike torch's, it stores only the left vector, and iterates in eval mode too, where it keeps nothing.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels


class _DividedByNorm(torch.autograd.Function):
    """W / (u W v) for fixed u and v, with one temporary the size of W where autograd would make four."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, left: Tensor, right: Tensor, sigma: Tensor) -> Tensor:
        normalised = matrix / sigma
        ctx.save_for_backward(normalised, left, right, sigma)
        return normalised

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        normalised, left, right, sigma = ctx.saved_tensors
        with kernels.without_autocast(grad):
            along = grad.flatten() @ normalised.flatten()
        return torch.addcmul(grad, (left * along)[:, None], right, value=-1).div_(sigma), None, None, None


class Spectral(nn.Module):
    """A weight of `shape` that is divided by an estimate of its largest singular value, unless `eps` is None."""

    left: Tensor
    sigma: Tensor
    bias: nn.Parameter | None

    def __init__(self, *shape: int, bias: bool, eps: float | None) -> None:
        super().__init__()
        bound, self.eps = math.prod(shape[1:]) ** -0.5, eps
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(shape[0]).uniform_(-bound, bound)) if bias else None
        if eps is not None:
            self.register_buffer("left", torch.randn(shape[0]))
            self.register_buffer("sigma", torch.ones(()))

    def normalised_weight(self) -> Tensor:
        """Takes one step of the power iteration."""
        if self.eps is None:
            return self.weight
        matrix = self.weight.flatten(1)
        with torch.no_grad(), kernels.without_autocast(matrix):
            right = self.left @ matrix
            image = matrix @ right.div_(torch.linalg.vector_norm(right).clamp_min_(self.eps))
            left = image / torch.linalg.vector_norm(image).clamp_min_(self.eps)
            sigma = image @ left
            if self.training:
                self.left.copy_(left)
                self.sigma.copy_(sigma)
        normalised: Tensor = _DividedByNorm.apply(matrix, left, right, sigma)  # type: ignore[no-untyped-call]
        return normalised.view_as(self.weight)

    def prepared_weight(self) -> Tensor:
        """The weight as the layer's operator takes it."""
        return self.normalised_weight()

    def operand(self) -> Tensor:
        fixed = None if self.training else _FIXED.weights.get(self)
        return self.prepared_weight() if fixed is None else fixed


class _Fixed(threading.local):
    def __init__(self) -> None:
        self.weights: dict[Spectral, Tensor] = {}


_FIXED = _Fixed()


@contextmanager
def fixed_weights(network: nn.Module) -> Iterator[None]:
    """For eval mode: normalise the weights once, for all of this thread's calls in the block."""
    before = _FIXED.weights
    _FIXED.weights = {
        x: x.prepared_weight().detach() for x in network.modules() if isinstance(x, Spectral) and kernels.is_stock(x)
    }
    try:
        yield
    finally:
        _FIXED.weights = before


class Linear(Spectral):
    def __init__(self, inputs: int, outputs: int, eps: float | None, bias: bool = True) -> None:
        super().__init__(outputs, inputs, bias=bias, eps=eps)

    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(rows, self.operand(), self.bias)


class ClassTable(Spectral):
    def __init__(self, classes: int, size: int, eps: float | None = None) -> None:
        super().__init__(classes, size, bias=False, eps=eps)

    def forward(self, labels: Tensor) -> Tensor:
        """The rows of class numbers [batch], or their mixtures by weights [batch, classes]."""
        table = self.operand()
        return labels @ table if labels.is_floating_point() else F.embedding(labels, table)


def _spreading(flipped: bool) -> list[list[float]]:
    """[9, 16]: takes a 3x3 kernel to its four one-pixel shifts: their flipped sum, or their mean."""
    line = [[float(0 <= place - tap <= 1) for place in range(4)] for tap in range(3)]
    rows = [[a * b for a in vertical for b in horizontal] for vertical in line for horizontal in line]
    return [row[::-1] for row in rows] if flipped else [[value / 4 for value in row] for row in rows]


class Convolution(Spectral):
    def __init__(self, inputs: int, outputs: int, size: int, eps: float | None, bias: bool = True) -> None:
        super().__init__(outputs, inputs, size, size, bias=bias, eps=eps)

    def forward(self, image: Tensor) -> Tensor:
        return kernels.convolve_image(image, self.operand(), self.bias)


class _Resizing(Convolution):
    """A 3x3 convolution that takes in the resizing beside it, which leaves four ninths of the work."""

    spreading: Tensor

    def __init__(self, inputs: int, outputs: int, eps: float | None, flipped: bool) -> None:
        super().__init__(inputs, outputs, 3, eps)
        self.register_buffer("spreading", torch.tensor(_spreading(flipped)), persistent=False)

    def wide_kernel(self) -> Tensor:
        """[outputs, inputs, 4, 4]."""
        with kernels.without_autocast(self.weight):
            return torch.unflatten(self.normalised_weight().flatten(2) @ self.spreading, 2, (4, 4))


class DoublingConvolution(_Resizing):
    """Nearest-neighbour doubling and then a 3x3 convolution, as one transposed convolution."""

    def __init__(self, inputs: int, outputs: int, eps: float | None) -> None:
        super().__init__(inputs, outputs, eps, flipped=True)

    def prepared_weight(self) -> Tensor:
        return kernels.in_image_layout(self.wide_kernel().transpose(0, 1))

    def forward(self, image: Tensor) -> Tensor:
        return kernels.avoiding_bfloat16(F.conv_transpose2d, image, self.operand(), self.bias, stride=2, padding=1)


class HalvingConvolution(_Resizing):
    """A 3x3 convolution and then a 2x2 average, as one strided convolution."""

    def __init__(self, inputs: int, outputs: int, eps: float | None) -> None:
        super().__init__(inputs, outputs, eps, flipped=False)

    def prepared_weight(self) -> Tensor:
        return kernels.in_image_layout(self.wide_kernel())

    def forward(self, image: Tensor) -> Tensor:
        return F.conv2d(image, self.operand(), self.bias, stride=2, padding=1)
