"""GRUs. On a CPU, torch's takes some twenty operators for each time step, and a weight's gradient at every one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_models.kernels.devices import is_eager_float32_on_cpu
from lightning_models.kernels.loops import loops
from lightning_models.kernels.matmul import linear
from lightning_models.kernels.stock import is_stock

_LONG = 100  # From so many steps, it pays to lay the weight out as the product reads it.
_SMALL_STEP = 1 << 18  # With so few multiplications a step, torch's operators cost more than their work.


@torch.inference_mode()  # It spares each small operator the bookkeeping.
def _run_steps(gates: Tensor, candidates: Tensor, weight: Tensor, states: Tensor) -> None:
    """As `compiled.gru_steps`."""
    state, size = states[0], states.shape[3]
    steps = zip(gates, gates[..., : 2 * size], *gates.chunk(3, 3), candidates, states[1:], strict=True)
    for summed, switches, reset, update, recalled, candidate, following in steps:
        summed.baddbmm_(state, weight)
        switches.sigmoid_()
        state = torch.lerp(candidate.addcmul_(reset, recalled).tanh_(), state, update, out=following)


class _Recurrence(torch.autograd.Function):
    """Several GRUs in step. Gates are torch's: reset, update, and the candidate.

    `inputs` [time, GRUs, batch, 3 * size] have been projected. `weight` is [GRUs, 3 * size, size].
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size, transposed = weight.shape[2], weight.mT.contiguous() if len(inputs) >= _LONG else weight.mT
        # The reset gate scales the state's share of the candidate, so the input's share is kept apart.
        gates = (inputs + bias[:, None]).contiguous()
        candidates = inputs[..., 2 * size :].clone(memory_format=torch.contiguous_format)
        gates[..., 2 * size :] = bias[:, None, 2 * size :]
        states = inputs.new_zeros(len(inputs) + 1, *inputs.shape[1:3], size)
        if len(inputs) >= _LONG and inputs.shape[2] * weight[0].numel() <= _SMALL_STEP:
            loops().gru_steps(*(part.detach().numpy() for part in (gates, candidates, transposed, states)))
        else:
            _run_steps(gates, candidates, transposed, states)
        ctx.save_for_backward(gates, candidates, states, weight)
        return states[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, candidates, states, weight = ctx.saved_tensors
        (reset, update, recalled), before = gates.chunk(3, 3), states[:-1]
        # Each gate's gradient is the state's times a slope that is known beforehand.
        of_candidate = (1 - update) * (1 - candidates.square())
        of_recalled = of_candidate * reset
        slopes = of_recalled * recalled * (1 - reset), (before - candidates) * update * (1 - update), of_recalled
        changes, totals = torch.stack(slopes, dim=3), grad.clone(memory_format=torch.contiguous_format)
        with torch.inference_mode():
            series = changes[1:], changes[1:].flatten(3), update[1:], totals[1:], totals[1:, :, :, None], totals[:-1]
            for change, flat, kept, total, spread, earlier in reversed(list(zip(*series, strict=True))):
                change.mul_(spread)
                earlier.addcmul_(total, kept).baddbmm_(flat, weight)
        changes[0] *= totals[0, :, :, None]
        rows, read = (part.transpose(0, 1).flatten(1, 2) for part in (changes.flatten(3), before))
        weight_grad, bias_grad = rows.mT @ read, rows.sum(1)
        torch.mul(of_candidate, totals, out=changes[:, :, :, 2])
        return changes.flatten(3), weight_grad, bias_grad


def _stacked(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0].unsqueeze(dim) if len(parts) == 1 else torch.stack(list(parts), dim)


def onnx_gru(sequence: Tensor, reading: Tensor, recurring: Tensor, biases: Tensor, *, resets_product: bool) -> Tensor:
    """ONNX's own operator, since the exporter would unroll the time. Its gates are update, reset and candidate."""
    (time, batch, _), size = sequence.shape, recurring.shape[1]
    inputs, settings = (
        (sequence, reading[None], recurring[None], biases[None]),
        {"hidden_size": size, "linear_before_reset": int(resets_product)},
    )
    return torch.onnx.ops.symbolic("GRU", inputs, settings, dtype=sequence.dtype, shape=(time, 1, batch, size))[:, 0]  # type: ignore[arg-type]


def _exported(gru: nn.GRU, sequence: Tensor) -> Tensor:
    for layer in gru.all_weights:
        gates = (part.chunk(3) for part in layer)
        reading, recurring, *biases = (torch.cat([update, reset, candidate]) for reset, update, candidate in gates)
        sequence = onnx_gru(sequence, reading, recurring, torch.cat(biases), resets_product=True)
    return sequence


def _is_plain_gru(gru: nn.Module) -> bool:
    is_gru = isinstance(gru, nn.GRU) and is_stock(gru)
    return is_gru and bool(gru.bias) and not (gru.bidirectional or gru.batch_first or gru.dropout)


def run_grus(grus: Sequence[Any], sequences: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs of one-way GRUs of equal sizes, each on its own [time, batch, inputs], from a state of zero."""
    are_plain = all(map(_is_plain_gru, grus))
    if are_plain and torch.onnx.is_in_onnx_export():
        return list(map(_exported, grus, sequences))
    if not (are_plain and is_eager_float32_on_cpu(sequences[0])):
        return [gru(sequence)[0] for gru, sequence in zip(grus, sequences, strict=True)]
    for layers in zip(*(gru.all_weights for gru in grus), strict=True):
        reading, recurring, read_biases, recurring_biases = zip(*layers, strict=True)
        inputs = _stacked(list(map(linear, sequences, reading, read_biases)), 1)
        sequences = _Recurrence.apply(inputs, _stacked(recurring), _stacked(recurring_biases)).unbind(1)  # type: ignore[no-untyped-call]
    return sequences
