"""The adversarial loss and its regularisers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LECAM_DECAY = 0.9
CLASS_WEIGHT = 0.1


def hinges(real: Tensor, fake: Tensor) -> Tensor:
    """The discriminator's losses on real and on generated images, from its logits."""
    return torch.stack([F.relu(1 - real).mean(), F.relu(1 + fake).mean()])


def class_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """ADC-GAN (Hou et al., 2022). From [batch, 2, classes] to [batch, 2]: the cross-entropy of each image's class as
    a real one, and as a generated one. A classifier that knows only real classes would reward the typical image.
    """
    return -logits.flatten(1).log_softmax(1).view_as(logits).take_along_dim(labels[:, None, None], 2)[..., 0]


def lecam_penalty(real: Tensor, fake: Tensor, anchors: Tensor) -> Tensor:
    """Tseng et al. (2021). `anchors` are the moving averages of the real and of the generated logits."""
    return F.relu(real - anchors[1]).square().mean() + F.relu(anchors[0] - fake).square().mean()


@contextmanager
def held_fixed(network: nn.Module) -> Iterator[None]:
    """Losses that are computed in the block pass through `network`, and give its weights no gradient."""
    trained = nn.ParameterList(weight for weight in network.parameters() if weight.requires_grad)
    try:
        trained.requires_grad_(False)
        yield
    finally:
        trained.requires_grad_(True)


def orthogonal_gradient(weight: Tensor) -> Tensor:
    """2 (W Wᵀ without its diagonal) W, through the smaller Gram matrix: the first layer's W Wᵀ takes gigabytes."""
    matrix = weight.flatten(1)
    product = matrix @ (matrix.T @ matrix) if len(matrix) > matrix.shape[1] else (matrix @ matrix.T) @ matrix
    return 2 * (product - matrix.square().sum(1, keepdim=True) * matrix).view_as(weight)


@torch.no_grad()
def add_orthogonal_gradients(network: nn.Module, strength: float, spared: nn.Module | None = None) -> None:
    untouched = set(spared.parameters()) if spared is not None else set()
    for weight in network.parameters():
        if weight.dim() > 1 and weight.grad is not None and weight not in untouched:
            weight.grad.add_(orthogonal_gradient(weight), alpha=strength)
