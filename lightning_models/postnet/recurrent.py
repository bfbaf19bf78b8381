"""A bidirectional GRU over padded clips. It needs no packed sequences, which an NPU lacks."""

import torch
from torch import Tensor, nn

from lightning_models import kernels
from lightning_models.postnet.architecture import Cell


class _ParakeetGRU(nn.Module):
    """Its reset gate acts on the state before the recurrent product, and torch's after it: weights do not convert."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, 3 * size)  # Update gate, reset gate and candidate.
        self.gates, self.candidate = nn.Linear(size, 2 * size), nn.Linear(size, size)

    def forward(self, sequence: Tensor) -> Tensor:
        """The states for [time, batch, inputs]."""
        size = self.candidate.in_features
        if torch.onnx.is_in_onnx_export():  # Its update gate keeps the state, where this one replaces it.
            signs = torch.cat([sequence.new_full((size,), -1), sequence.new_ones(2 * size)])
            weights = self.projection.weight, torch.cat([self.gates.weight, self.candidate.weight])
            biases = torch.cat([self.projection.bias, self.gates.bias, self.candidate.bias]) * signs.repeat(2)
            reading, recurring = (weight * signs[:, None] for weight in weights)
            return kernels.onnx_gru(sequence, reading, recurring, biases, resets_product=False)
        for_gates, for_candidate = self.projection(sequence).split([2 * size, size], dim=2)
        states = [sequence.new_zeros(sequence.shape[1], size)]
        for gate_input, candidate_input in zip(for_gates, for_candidate, strict=True):
            update, reset = (gate_input + self.gates(states[-1])).sigmoid().chunk(2, dim=1)
            states.append(states[-1].lerp((candidate_input + self.candidate(reset * states[-1])).tanh(), update))
        return torch.stack(states[1:])


def _reversed(sequence: Tensor, lengths: Tensor | None) -> Tensor:
    """Each clip of [time, batch, channels] back to front, with its padding still behind it."""
    if lengths is None:
        return sequence.flip(0)
    places = (lengths - 1 - torch.arange(len(sequence), device=sequence.device)[:, None]) % len(sequence)
    return sequence.gather(0, places[:, :, None].expand_as(sequence))


class BidirectionalGRU(nn.Module):
    def __init__(self, inputs: int, size: int, cell: Cell) -> None:
        super().__init__()
        kind = nn.GRU if cell == "torch" else _ParakeetGRU
        self.cell, self.ahead, self.back = cell, kind(inputs, size), kind(inputs, size)

    def forward(self, sequence: Tensor, lengths: Tensor | None) -> Tensor:
        """[time, batch, inputs] to [time, batch, 2 * size], in float32 as an NPU wants it."""
        with kernels.without_autocast(sequence):
            inputs = (sequence := kernels.at_least_float32(sequence)), _reversed(sequence, lengths)
            if self.cell == "torch":
                ahead, back = kernels.run_grus([self.ahead, self.back], inputs)
            else:
                ahead, back = self.ahead(inputs[0]), self.back(inputs[1])
            return torch.cat([ahead, _reversed(back, lengths)], dim=2)
