"""The network inside each coupling. Sequences are [batch, groups, channels]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.waveglow.network.architecture import Architecture


class _Normed(nn.Module):
    """A convolution under weight norm: each output's weights are a direction times a length."""

    def __init__(self, inputs: int, outputs: int, taps: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        fresh = nn.Conv1d(inputs, outputs, taps)
        self.direction, self.bias = fresh.weight, fresh.get_parameter("bias")
        self.length = nn.Parameter(fresh.weight.detach().norm(dim=(1, 2)))

    def kernel(self) -> Tensor:
        # Torch's parametrisation wraps this same kernel, but cannot be pickled for spawned ranks.
        direction, length = map(kernels.at_least_float32, (self.direction, self.length))
        return torch._weight_norm(direction, length.view(-1, 1, 1), 0)

    def matrix(self) -> Tensor:
        return self.kernel().squeeze(2)

    def forward(self, sequence: Tensor) -> Tensor:
        padding = self.dilation * (self.direction.shape[2] // 2)
        return kernels.convolve(sequence, self.kernel(), self.bias, padding=padding, dilation=self.dilation)


class FoldedLayer(NamedTuple):
    """A layer's plain weights."""

    dilation: int
    dilated: Tensor
    conditioning: Tensor
    bias: Tensor
    residual: tuple[Tensor, Tensor] | None
    output: Tensor
    """The skip projection with the network's last layer multiplied in, which makes it a few rows high."""
    start: Tensor | None
    """The first layer takes the coupling's few channels, and has this projection multiplied into `dilated`."""

    @property
    def reach(self) -> int:
        """How many groups the layer sees on either side."""
        return self.dilation * (self.dilated.shape[2] // 2)

    def activations(self, hidden: Tensor, conditions: Tensor, padding: int) -> Tensor:
        gates = kernels.convolve(hidden, self.dilated, self.bias, padding=padding, dilation=self.dilation)
        signal, gate = kernels.add_linear(gates, conditions, self.conditioning).chunk(2, dim=2)
        return signal.contiguous().tanh() * gate.sigmoid()  # On a strided view, tanh is ten times slower.

    def advance(self, hidden: Tensor, activations: Tensor) -> Tensor:
        if self.residual is None:
            return hidden
        change = kernels.linear(activations, *self.residual)
        return change.add_(hidden) if self.start is None else kernels.add_linear(change, hidden, self.start)


class FoldedWaveNet(NamedTuple):
    layers: list[FoldedLayer]
    output_bias: Tensor

    def __call__(self, inputs: Tensor, conditions: Tensor) -> Tensor:
        output, hidden = self.output_bias, with_ones(inputs)
        for layer in self.layers:
            activations = layer.activations(hidden, conditions, padding=layer.reach)
            output = output + kernels.linear(activations, layer.output)
            hidden = layer.advance(hidden, activations)
        return output


def with_ones(inputs: Tensor) -> Tensor:
    """What the first layer takes. The added channel carries a bias that the convolution's padding does not get."""
    return F.pad(inputs, (0, 1), value=1.0)


class _Layer(nn.Module):
    def __init__(self, architecture: Architecture, conditions: int, index: int) -> None:
        super().__init__()
        channels = architecture.channels
        self.dilated = _Normed(channels, 2 * channels, architecture.kernel_size, 2**index)
        self.conditioning = _Normed(conditions, 2 * channels)
        self.residual = None if index == architecture.layers - 1 else _Normed(channels, channels)
        self.skip = _Normed(channels, channels)

    def forward(self, hidden: Tensor, conditions: Tensor) -> tuple[Tensor, Tensor]:
        """The next layer's input, and this one's share of the output."""
        signal, gate = (self.dilated(hidden) + self.conditioning(conditions)).chunk(2, dim=2)
        activations = signal.tanh() * gate.sigmoid()
        return hidden if self.residual is None else hidden + self.residual(activations), self.skip(activations)


class WaveNet(nn.Module):
    """Gated, dilated convolutions that see both ways. The output starts at zero, so a new coupling does nothing."""

    def __init__(self, architecture: Architecture, inputs: int, outputs: int, conditions: int) -> None:
        super().__init__()
        self.start = _Normed(inputs, architecture.channels)
        self.layers = nn.ModuleList(_Layer(architecture, conditions, index) for index in range(architecture.layers))
        self.end = nn.Linear(architecture.channels, outputs)
        nn.init.zeros_(self.end.weight)
        nn.init.zeros_(self.end.bias)

    def is_foldable(self) -> bool:
        kinds = (_Normed, _Layer, nn.ModuleList, nn.Linear)
        are_ours = all(type(part) in kinds for child in self.children() for part in child.modules())
        return are_ours and kernels.is_stock(*self.children())

    def folded(self) -> FoldedWaveNet:
        layers: list[FoldedLayer] = []
        skip_biases: list[Tensor] = []
        with kernels.without_autocast(self.end.weight):
            for index, layer in enumerate(self.layers):
                assert isinstance(layer, _Layer)
                residual = None if layer.residual is None else (layer.residual.matrix(), layer.residual.bias)
                dilated, start = layer.dilated.kernel(), None
                if index == 0:
                    start = torch.cat([self.start.matrix(), self.start.bias[:, None]], dim=1)
                    dilated = (dilated.mT @ start).mT
                inner = dilated, layer.conditioning.matrix(), layer.dilated.bias + layer.conditioning.bias
                layers.append(
                    FoldedLayer(layer.dilated.dilation, *inner, residual, self.end.weight @ layer.skip.matrix(), start)
                )
                skip_biases.append(layer.skip.bias)
            # Summing a stack would leave the biases' gradients in one storage, to be clipped and scaled many times.
            return FoldedWaveNet(layers, self.end(sum(map(kernels.at_least_float32, skip_biases))))

    def forward(self, inputs: Tensor, conditions: Tensor) -> Tensor:
        """At least float32 under any precision."""
        if self.is_foldable():
            return self.folded()(inputs, conditions)
        hidden, total = self.start(inputs), inputs.new_zeros(())
        for layer in self.layers:
            hidden, skip = layer(hidden, conditions)
            total = total + kernels.at_least_float32(skip)
        with kernels.without_autocast(total):
            output: Tensor = self.end(total)
        return output
