"""From noise and a class to an image."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.biggan.network.architecture import (
    START_SIZE,
    Activation,
    Architecture,
    Initialisation,
    has_attention,
)
from lightning_models.biggan.network.layers import Attention, activate, initialise
from lightning_models.biggan.network.norms import BatchNorm, ConditionalNorm, OutputNorm
from lightning_models.biggan.network.spectral import ClassTable, Convolution, DoublingConvolution, Linear

_MakeNorm = Callable[[int], ConditionalNorm]


def _doubled(image: Tensor) -> Tensor:
    doubled: Tensor = F.interpolate(image, [2 * side for side in image.shape[2:]])  # An NPU takes no `scale_factor`.
    return doubled


class _Residual(nn.Module):
    """Convolutions, each after its batch norm and the activation."""

    def __init__(self, convs: list[Convolution], norm: _MakeNorm, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.norms = nn.ModuleList(norm(conv.weight.shape[1]) for conv in convs)
        self.convs = nn.ModuleList(convs)

    def branch(self, image: Tensor, condition: Tensor) -> Tensor:
        for norm, conv in zip(self.norms, self.convs, strict=True):
            image = conv(activate(norm(image, condition), self.activation))
        return image


class Block(_Residual):
    def __init__(self, inputs: int, outputs: int, eps: float | None, norm: _MakeNorm, activation: Activation) -> None:
        convs = [DoublingConvolution(inputs, outputs, eps), Convolution(outputs, outputs, 3, eps)]
        super().__init__(convs, norm, activation)
        self.shortcut = Convolution(inputs, outputs, 1, eps)

    def forward(self, image: Tensor, condition: Tensor) -> Tensor:
        # A 1x1 convolution gives the same before the doubling as after it.
        return self.branch(image, condition).add_(_doubled(self.shortcut(image)))


class DeepBlock(_Residual):
    def __init__(
        self, inputs: int, outputs: int, doubles: bool, eps: float | None, norm: _MakeNorm, activation: Activation
    ) -> None:
        inner = inputs // 4
        second = DoublingConvolution(inner, inner, eps) if doubles else Convolution(inner, inner, 3, eps)
        rest = Convolution(inner, inner, 3, eps), Convolution(inner, outputs, 1, eps)
        super().__init__([Convolution(inputs, inner, 1, eps), second, *rest], norm, activation)
        self.outputs, self.doubles = outputs, doubles

    def forward(self, image: Tensor, condition: Tensor) -> Tensor:
        kept = image[:, : self.outputs]
        return self.branch(image, condition).add_(_doubled(kept) if self.doubles else kept)


class Generator(nn.Module):
    """Takes z [batch, `architecture.latent_size`] and labels to images [batch, 3, side, side] in [-1, 1].

    Labels are class numbers [batch], or weights [batch, classes] that mix the classes. `init` None saves the time
    of drawing weights that will be replaced.
    """

    def __init__(self, architecture: Architecture, classes: int, init: Initialisation | None = "orthogonal") -> None:
        super().__init__()
        self.architecture = sizes = architecture
        self.classes = classes
        eps, stages = sizes.spectral_eps if sizes.g_spectral_norm else None, sizes.generator_stages
        chunk = sizes.latent_size // sizes.z_chunks
        condition = sizes.embedding_size + (chunk if sizes.conditioning == "hierarchical" else 0)

        def from_condition(channels: int) -> ClassTable | Linear:
            if sizes.conditioning == "per_layer":
                return ClassTable(classes, channels)
            return Linear(condition, channels, eps, bias=False)

        def norm(channels: int) -> ConditionalNorm:
            return ConditionalNorm(channels, sizes.norm_eps, from_condition(channels), from_condition(channels))

        self.embedding = None if sizes.conditioning == "per_layer" else ClassTable(classes, sizes.embedding_size)
        self.input = Linear(condition if sizes.deep else chunk, stages[0].inputs * START_SIZE**2, eps)
        self.blocks = nn.ModuleList()
        for stage in stages:
            if sizes.deep:
                shapes = [(stage.inputs, False)] * (sizes.g_depth - 1) + [(stage.outputs, True)]
                self.blocks.extend(DeepBlock(stage.inputs, *shape, eps, norm, sizes.g_activation) for shape in shapes)
            else:
                self.blocks.append(Block(stage.inputs, stage.outputs, eps, norm, sizes.g_activation))
            if has_attention(stage, sizes.g_attention):
                self.blocks.append(Attention(stage.outputs, eps))
        self.output_norm = OutputNorm(stages[-1].outputs) if sizes.g_output_norm else nn.Identity()
        self.output = Convolution(stages[-1].outputs, 3, 3, eps)
        initialise(self, init)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        condition = classes = labels if self.embedding is None else self.embedding(labels)
        start, *parts = z.chunk(self.architecture.z_chunks, 1)
        if self.architecture.deep:
            start = condition = torch.cat([classes, z], 1)
        image = kernels.in_image_layout(self.input(start).unflatten(1, (-1, START_SIZE, START_SIZE)))
        for block in self.blocks:
            if parts and isinstance(block, Block):
                condition = torch.cat([classes, parts.pop(0)], 1)
            image = block(image, condition)
        return torch.tanh(self.output(activate(self.output_norm(image), self.architecture.g_activation)))

    def batch_norms(self) -> list[BatchNorm]:
        return [layer for layer in self.modules() if isinstance(layer, BatchNorm)]

    @torch.no_grad()
    def take_standing_statistics(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Replace the running statistics by the mean over `batches` of z and labels."""
        seen: dict[BatchNorm, list[Tensor]] = {norm: [] for norm in self.batch_norms()}
        try:
            for norm in seen:
                norm.seen = seen[norm]
            for z, labels in batches:
                self(z, labels)
        finally:
            for norm in seen:
                norm.seen = None
        for norm, statistics in seen.items():
            mean, variance = torch.stack(statistics).mean(0)
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)
