"""What the generator and the discriminator both use."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.biggan.network.architecture import Activation, Initialisation
from lightning_models.biggan.network.spectral import Convolution, Spectral

INITIALISERS: dict[Initialisation, Callable[[Tensor], Tensor]] = {
    "orthogonal": nn.init.orthogonal_,
    "normal": lambda weight: nn.init.normal_(weight, std=0.02),
    "xavier": nn.init.xavier_uniform_,
}


def initialise(network: nn.Module, method: Initialisation | None) -> None:
    """Draw every convolution's, linear layer's and table's weight. Biases stay, and under None all does."""
    for layer in network.modules():
        if isinstance(layer, Spectral) and method is not None:
            INITIALISERS[method](layer.weight)


def activate(values: Tensor, kind: Activation, overwrite: bool = True) -> Tensor:
    if kind == "leaky_relu":
        return kernels.leaky_relu_(values, 0.2) if overwrite else F.leaky_relu(values, 0.2)
    return F.relu(values, overwrite) if kind == "relu" else kernels.silu(values)


class Attention(nn.Module):
    """Every pixel attends to 2x2 maxima. It starts as the identity."""

    def __init__(self, channels: int, eps: float | None) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(()))
        self.query, self.key, self.value = (
            Convolution(channels, channels // part, 1, eps, bias=False) for part in (8, 8, 2)
        )
        self.mix = Convolution(channels // 2, channels, 1, eps, bias=False)

    def forward(self, image: Tensor, condition: Tensor | None = None) -> Tensor:
        maps = self.query(image), F.max_pool2d(self.key(image), 2), F.max_pool2d(self.value(image), 2)
        attended = kernels.attend(*(part.flatten(2).mT.contiguous() for part in maps))  # [batch, pixels, channels / 2]
        mixed: Tensor = self.mix(kernels.in_image_layout(attended.mT.unflatten(2, image.shape[2:])))
        return image + self.gamma * mixed
