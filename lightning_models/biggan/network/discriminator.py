"""From an image and its class to a logit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.biggan.network.architecture import Architecture, Initialisation, Stage, has_attention
from lightning_models.biggan.network.layers import Attention, activate, initialise
from lightning_models.biggan.network.spectral import ClassTable, Convolution, HalvingConvolution, Linear

_PATCH_GAIN = 16  # In place of the sum over places. Under spectral norm, one place alone could not reach the hinges.
_CLASS_GAIN = 8


class Block(nn.Module):
    def __init__(self, stage: Stage, sizes: Architecture, is_first: bool) -> None:
        super().__init__()
        inputs, outputs, self.halves, _ = stage
        inner, eps = outputs if sizes.d_wide else inputs, sizes.spectral_eps
        self.activation, self.is_first = sizes.d_activation, is_first
        second = HalvingConvolution(inner, outputs, eps) if self.halves else Convolution(inner, outputs, 3, eps)
        self.convs = nn.ModuleList([Convolution(inputs, inner, 3, eps), second])
        self.shortcut = Convolution(inputs, outputs, 1, eps) if self.halves or inputs != outputs else None

    def forward(self, image: Tensor) -> Tensor:
        hidden = self.convs[0](image if self.is_first else activate(image, self.activation, overwrite=False))
        branch: Tensor = self.convs[1](activate(hidden, self.activation))
        kept = F.avg_pool2d(image, 2) if self.halves else image
        return branch.add_(kept if self.shortcut is None else self.shortcut(kept))


class DeepBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, halves: bool, sizes: Architecture) -> None:
        super().__init__()
        inner, eps = outputs // 4, sizes.spectral_eps
        self.activation, self.halves = sizes.d_activation, halves
        shapes = (inputs, inner, 1), (inner, inner, 3), (inner, inner, 3), (inner, outputs, 1)
        self.convs = nn.ModuleList(Convolution(*shape, eps) for shape in shapes)
        self.shortcut = Convolution(inputs, outputs - inputs, 1, eps) if inputs != outputs else None

    def forward(self, image: Tensor) -> Tensor:
        *widening, last = self.convs
        hidden = activate(image, self.activation, overwrite=False)
        for conv in widening:
            hidden = activate(conv(hidden), self.activation)
        if self.halves:
            hidden, image = F.avg_pool2d(hidden, 2), F.avg_pool2d(image, 2)
        branch: Tensor = last(hidden)
        return branch.add_(image if self.shortcut is None else torch.cat([image, self.shortcut(image)], 1))


class _Classifier(nn.Module):
    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.embedding = ClassTable(classes, channels)

    def forward(self, maps: Tensor) -> Tensor:
        return F.linear(maps.mean((2, 3)) * _CLASS_GAIN, self.embedding.weight)


class Discriminator(nn.Module):
    """Takes images [batch, 3, side, side] in [-1, 1] and class numbers [batch] to logits [batch], high for real."""

    def __init__(self, architecture: Architecture, classes: int, init: Initialisation | None = "orthogonal") -> None:
        super().__init__()
        self.architecture = sizes = architecture
        eps, stages = sizes.spectral_eps, sizes.discriminator_stages
        self.input = Convolution(3, stages[0].inputs, 3, eps) if sizes.deep else nn.Identity()
        self.blocks = nn.Sequential()
        for number, stage in enumerate(stages):
            if sizes.deep:
                self.blocks.append(DeepBlock(stage.inputs, stage.outputs, stage.resizes, sizes))
                for _ in range(sizes.d_depth - 1):
                    self.blocks.append(DeepBlock(stage.outputs, stage.outputs, False, sizes))
            else:
                self.blocks.append(Block(stage, sizes, is_first=number == 0))
            if has_attention(stage, sizes.d_attention):
                self.blocks.append(Attention(stage.outputs, eps))
        self.output = Linear(stages[-1].outputs, 1, eps)
        self.embedding = ClassTable(classes, stages[-1].outputs, eps)
        self.classifiers = nn.ModuleList(
            _Classifier(classes, stages[-1].outputs) for _ in range(2 * sizes.d_classifier)
        )
        initialise(self, init)

    def forward(self, pictures: Tensor, labels: Tensor, *, patches: bool = False, classes: bool = False) -> Any:
        """With `patches`, [batch, places]: a logit for each place of the last feature map, from the same weights.

        With `classes`, also the classifier's [batch, 2, classes]: for each class as a real and as a generated image.
        """
        hidden = self.blocks(self.input(kernels.in_image_layout(pictures)))
        with kernels.without_autocast(hidden):  # The hinges need the logits' small differences.
            maps = activate(hidden, self.architecture.d_activation).to(next(self.output.parameters()).dtype)
            features = maps.flatten(2).mT * _PATCH_GAIN if patches else maps.sum((2, 3))
            own: Tensor = self.embedding(labels)
            logits = self.output(features)[..., 0] + ((own[:, None] if patches else own) * features).sum(-1)
            if not classes:
                return logits
            return logits, torch.stack([classifier(maps) for classifier in self.classifiers], 1)
