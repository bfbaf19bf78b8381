"""The Inception network of TensorFlow's 2015 graph, on which published FID and Inception Scores rest.

Layers have the names that they have in torch-fidelity's file of its weights.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.biggan.scores.extractors import Pretrained

_SIDE = 299
_Kernel = int | tuple[int, int]
_Pool = Callable[[Tensor], Tensor]
_ROW7, _COLUMN7 = (1, 7), (7, 1)
_AVERAGE: _Pool = partial(F.avg_pool2d, kernel_size=3, stride=1, padding=1, count_include_pad=False)
_MAXIMUM: _Pool = partial(F.max_pool2d, kernel_size=3, stride=1, padding=1)
_HALVING: _Pool = partial(F.max_pool2d, kernel_size=3, stride=2)


class _Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: _Kernel, stride: int = 1, padded: bool = True) -> None:
        super().__init__()
        padding = "same" if padded and stride == 1 else "valid"
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3)

    def forward(self, image: Tensor) -> Tensor:
        return F.relu(self.bn(self.conv(image)), inplace=True)


class _Mixed(nn.Module):
    """Branches side by side, each a chain of (width, kernel), and then a pooled one.

    With `pooled` None, the block halves the size. With `forks`, chains of several units end in a 1x3 beside a 3x1.
    """

    def __init__(
        self,
        inputs: int,
        branches: dict[str, list[tuple[int, _Kernel]]],
        pooled: int | None,
        pool: _Pool = _AVERAGE,
        forks: bool = False,
    ) -> None:
        super().__init__()
        self.chains: list[list[list[nn.Module]]] = []  # Each link is the units whose outputs are joined.
        for name, links in branches.items():
            chain, width = [], inputs
            for number, (outputs, kernel) in enumerate(links, 1):
                label, is_last = f"branch{name}_{number}" if len(links) > 1 else f"branch{name}", number == len(links)
                shapes: dict[str, _Kernel] = {label: kernel}
                if forks and is_last and number > 1:
                    shapes = {f"{label}a": (1, 3), f"{label}b": (3, 1)}
                for part, shape in shapes.items():
                    self.add_module(part, _Unit(width, outputs, shape, 2 if is_last and pooled is None else 1))
                chain.append([self.get_submodule(part) for part in shapes])
                width = outputs
            self.chains.append(chain)
        self.pool = _HALVING if pooled is None else pool
        self.branch_pool = nn.Identity() if pooled is None else _Unit(inputs, pooled, 1)

    def forward(self, image: Tensor) -> Tensor:
        results = []
        for *links, last in self.chains:
            hidden = image
            for (unit,) in links:
                hidden = unit(hidden)
            results += [unit(hidden) for unit in last]
        return torch.cat([*results, self.branch_pool(self.pool(image))], 1)


def _at_35(inputs: int, pooled: int) -> _Mixed:
    return _Mixed(inputs, {"1x1": [(64, 1)], "5x5": [(48, 1), (64, 5)], "3x3dbl": [(64, 1), (96, 3), (96, 3)]}, pooled)


def _at_17(inner: int) -> _Mixed:
    once: list[tuple[int, _Kernel]] = [(inner, 1), (inner, _ROW7), (192, _COLUMN7)]
    twice: list[tuple[int, _Kernel]] = [(inner, 1), (inner, _COLUMN7), (inner, _ROW7), (inner, _COLUMN7), (192, _ROW7)]
    return _Mixed(768, {"1x1": [(192, 1)], "7x7": once, "7x7dbl": twice}, 192)


def _at_8(inputs: int, pool: _Pool) -> _Mixed:
    branches: dict[str, list[tuple[int, _Kernel]]] = {
        "1x1": [(320, 1)],
        "3x3": [(384, 1), (384, 3)],
        "3x3dbl": [(448, 1), (384, 3), (384, 3)],
    }
    return _Mixed(inputs, branches, 192, pool, forks=True)


def _resized(image: Tensor) -> Tensor:
    """TensorFlow 1's bilinear resizing, which has no half-pixel offset and does not smooth."""
    side = image.shape[2]
    places = (torch.arange(_SIDE) * (side / _SIDE)).clamp(max=side - 1)
    weights = (1 - (places[:, None] - torch.arange(side)).abs()).clamp(min=0).to(image)  # [299, side]
    return weights @ image @ weights.T


class Inception(Pretrained):
    url = "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
    checksum = "6726825d"  # Only this much of it is published, in the file's name.
    file_name = "inception-2015-12-05.pth"

    def __init__(self) -> None:
        super().__init__()
        layers = {
            "Conv2d_1a_3x3": _Unit(3, 32, 3, stride=2),
            "Conv2d_2a_3x3": _Unit(32, 32, 3, padded=False),
            "Conv2d_2b_3x3": _Unit(32, 64, 3),
            "pool_64": nn.MaxPool2d(3, 2),
            "Conv2d_3b_1x1": _Unit(64, 80, 1),
            "Conv2d_4a_3x3": _Unit(80, 192, 3, padded=False),
            "pool_192": nn.MaxPool2d(3, 2),
            "Mixed_5b": _at_35(192, 32),
            "Mixed_5c": _at_35(256, 64),
            "Mixed_5d": _at_35(288, 64),
            "Mixed_6a": _Mixed(288, {"3x3": [(384, 3)], "3x3dbl": [(64, 1), (96, 3), (96, 3)]}, None),
            "Mixed_6b": _at_17(128),
            "Mixed_6c": _at_17(160),
            "Mixed_6d": _at_17(160),
            "Mixed_6e": _at_17(192),
            "Mixed_7a": _Mixed(
                768, {"3x3": [(192, 1), (320, 3)], "7x7x3": [(192, 1), (192, _ROW7), (192, _COLUMN7), (192, 3)]}, None
            ),
            "Mixed_7b": _at_8(1280, _AVERAGE),
            "Mixed_7c": _at_8(2048, _MAXIMUM),
        }
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.trunk = list(layers.values())
        self.fc = nn.Linear(2048, 1008)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        image = kernels.in_image_layout((_resized(pixels.float()) - 128) / 128)
        for layer in self.trunk:
            image = layer(image)
        features = image.mean((2, 3))
        return features, F.linear(features, self.fc.weight)  # The Inception Score leaves the bias out.
