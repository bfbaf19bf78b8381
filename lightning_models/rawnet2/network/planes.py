"""Convolutions over time and bands at once. A voice's patterns recur at other pitches, so they need far less data."""

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels


class PlaneBlock(nn.Module):
    """On [batch, channels, time, bands]. One that changes the width halves both axes, and the others are residual."""

    def __init__(self, inputs: int, outputs: int, is_first: bool) -> None:
        super().__init__()
        size, self.halves = 5 if is_first else 3, inputs != outputs
        self.conv = nn.Conv2d(inputs, outputs, size, 1 + self.halves, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, plane: Tensor) -> Tensor:
        hidden = kernels.avoiding_bfloat16(self.norm, self.conv(plane))
        return F.relu(hidden if self.halves else hidden + plane)
