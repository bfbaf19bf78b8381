"""Linear layers that multiply 8-bit integers, for inference on a CPU."""

import copy
import platform
import weakref
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from lightning_models.errors import InputError
from lightning_models.kernels.stock import is_stock

_Network = TypeVar("_Network", bound=nn.Module)
_INPUT_LEVELS, _INPUT_ZERO = 127, 128
_WEIGHT_LEVELS = 63  # Without VNNI a processor adds pairs of products in 16 bits, which a full byte could overflow.
_TINY = 1e-30
_COPIES: weakref.WeakKeyDictionary[nn.Module, tuple[object, nn.Module]] = weakref.WeakKeyDictionary()


class _Int8Linear(nn.Module):
    """Each row of the input has a scale of its own, so that its result does not depend on the other rows."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight, self.bias = layer.weight.detach(), layer.bias
        peaks = weight.abs().amax(1).clamp_min(_TINY)
        levels = (weight * (_WEIGHT_LEVELS / peaks)[:, None]).round_().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(levels, None)
        self.scales, self.zeros = peaks / _WEIGHT_LEVELS / _INPUT_LEVELS, torch.zeros_like(peaks, dtype=torch.int64)

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        peaks = rows.abs().amax(-1, keepdim=True).clamp_min_(_TINY)
        levels = rows.mul(_INPUT_LEVELS / peaks).add_(_INPUT_ZERO + 0.5).to(torch.uint8)
        product: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            levels, 1.0, _INPUT_ZERO, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product.mul_(peaks) if self.bias is None else torch.addcmul(self.bias, product, peaks, out=product)


def in_int8(network: _Network) -> _Network:
    """A twin of `network` in eval mode, whose plain linear layers are in int8. It is kept until the weights change."""
    weights = list(network.parameters())
    is_x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    if not (is_x86 and weights[0].is_cpu and weights[0].dtype == torch.float32):
        raise InputError(
            "int8 needs float32 weights on an x86 processor. Leave it out, or set --trainer.accelerator cpu."
        )
    # Fused optimisers do not count their changes, so each weight's first values stand witness too.
    state = [(weight.data_ptr(), weight._version, weight.detach().flatten()[:4].tolist()) for weight in weights]
    if network not in _COPIES or _COPIES[network][0] != state or not is_stock(network):
        pruned = [x for part in network.modules() for x in vars(part).values() if isinstance(x, Tensor)]
        shared: dict[int, object] = {id(tensor): tensor for tensor in (*weights, *network.buffers(), *pruned)}
        shared |= {
            id(layer): _Int8Linear(layer)
            for layer in network.modules()
            if isinstance(layer, nn.Linear) and is_stock(layer)
        }
        _COPIES[network] = state, copy.deepcopy(network, shared).eval()
    return cast(_Network, _COPIES[network][1])
