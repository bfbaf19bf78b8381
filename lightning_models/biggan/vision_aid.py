"""A second discriminator, on the frozen features of a pretrained network (Kumari et al., 2022)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lightning_models import kernels
from lightning_models.biggan.loss import held_fixed, hinges
from lightning_models.biggan.network.spectral import ClassTable, Convolution, Linear
from lightning_models.biggan.scores.extractors import ResNet18
from lightning_models.core.randomness import seeded_cpu

_WIDTHS = (128, 256)  # Of ResNet-18's second and third stage, which see parts of objects.
_CHANNELS = 64
_PLACES = 4
_GAIN = 4  # Under spectral norm, one place alone could not reach the hinges.


class Backbone:
    """ResNet-18's first three stages. This is no `nn.Module`, so that it stays out of checkpoints and train mode."""

    def __init__(self, cache_dir: Path) -> None:
        with seeded_cpu(0), torch.inference_mode(False):
            self._network = network = ResNet18().eval()
            network.load(None, cache_dir)
            for parent in list(network.modules()):
                for (first, convolution), (second, norm) in pairwise(list(parent.named_children())):
                    if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                        convolution = fuse_conv_bn_eval(convolution, norm)
                        convolution.weight.data = kernels.in_image_layout(convolution.weight.data)
                        parent.add_module(first, convolution)
                        parent.add_module(second, nn.Identity())
            network.requires_grad_(False)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """From images in [-1, 1] to the maps of the second and the third stage."""
        network = self._network.to(images.device)
        second = network.layer2(network.layer1(network.stem(images.float() / 2 + 0.5)))
        return [second, network.layer3(second)]


class _Head(nn.Module):
    def __init__(self, width: int, classes: int, eps: float) -> None:
        super().__init__()
        self.narrow, self.mix = Convolution(width, _CHANNELS, 1, eps), Convolution(_CHANNELS, _CHANNELS, 3, eps)
        self.output, self.embedding = Linear(_CHANNELS, 1, eps), ClassTable(classes, _CHANNELS, eps)

    def forward(self, maps: Tensor, labels: Tensor) -> Tensor:
        maps = F.layer_norm(maps.permute(0, 2, 3, 1), maps.shape[1:2]).permute(0, 3, 1, 2)
        hidden = F.leaky_relu(self.narrow(maps.to(self.narrow.weight.dtype)), 0.2)
        hidden = F.leaky_relu(self.mix(F.avg_pool2d(hidden, hidden.shape[2] // _PLACES)), 0.2)
        with kernels.without_autocast(hidden):  # The hinges need the logits' small differences.
            places = hidden.flatten(2).mT.to(self.output.weight.dtype) * _GAIN
            logits: Tensor = self.output(places)[..., 0] + (self.embedding(labels)[:, None] * places).sum(-1)
        return logits


class Heads(nn.Module):
    """Takes the backbone's maps and class numbers to a logit for each place of each map, high for real."""

    def __init__(self, classes: int, eps: float) -> None:
        super().__init__()
        self.heads = nn.ModuleList(_Head(width, classes, eps) for width in _WIDTHS)

    def forward(self, maps: list[Tensor], labels: Tensor) -> Tensor:
        return torch.cat([head(one, labels) for head, one in zip(self.heads, maps, strict=True)], 1).float()


@dataclass(frozen=True)
class VisionAid:
    backbone: Callable[[Tensor], list[Tensor]]
    heads: Heads
    weight: float

    def losses(self, real: Tensor, real_labels: Tensor, fake: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The generator's loss and the heads' own. Each reaches only its own network.

        The backbone is most of the work. So the heads learn in the generator's update, from the same pass.
        """
        maps = self.backbone(fake)
        both = [torch.cat([one.detach(), other]) for one, other in zip(maps, self.backbone(real), strict=True)]
        for_fake, for_real = self.heads(both, torch.cat([labels, real_labels])).split([len(fake), len(real)])
        with held_fixed(self.heads):
            return -self.weight * self.heads(maps, labels).mean(), hinges(for_real, for_fake).sum()
