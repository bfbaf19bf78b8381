"""Linear layers that multiply 8-bit integers, for inference on a CPU."""

import copy
import functools
import platform
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from lightning_models.errors import InputError
from lightning_models.kernels.loops import loops
from lightning_models.kernels.matmul import Linear, suits_tiles
from lightning_models.kernels.stock import is_stock, parts_of

_Network = TypeVar("_Network", bound=nn.Module)
_INPUT_ZERO = 128
_WEIGHT_LEVELS = 63  # Without VNNI a processor adds pairs of products in 16 bits, which a full byte could overflow.
_TINY = 1e-30
_COPIES: weakref.WeakKeyDictionary[nn.Module, tuple[object, nn.Module]] = weakref.WeakKeyDictionary()


class _Int8Linear(Linear):
    """Each row of the input has a scale of its own, so that its result does not depend on the other rows."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias, weight = layer.weight, layer.bias, layer.weight.detach()
        peaks = weight.abs().amax(1).clamp_min(_TINY)
        self._levels = (weight * (_WEIGHT_LEVELS / peaks)[:, None]).round_().to(torch.int8).contiguous()
        self._scales = (peaks / _WEIGHT_LEVELS).numpy()
        self._zeros = (self._levels.sum(1) * _INPUT_ZERO).float().numpy()  # The product with an input of zeros.
        self._shift = np.zeros_like(self._scales) if layer.bias is None else layer.bias.numpy(force=True).copy()

    @functools.cached_property
    def _for_onednn(self) -> tuple[Tensor, Tensor, Tensor]:
        ones = torch.ones(self.out_features, device="cpu", dtype=torch.float32)
        return torch.ops.onednn.qlinear_prepack(self._levels, None), ones, torch.zeros_like(ones, dtype=torch.int64)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features).float().contiguous().numpy(force=True)
        return torch.from_numpy(self.on_arrays()(rows)).view(*input.shape[:-1], self.out_features)

    def on_arrays(self) -> Callable[[np.ndarray], np.ndarray]:
        weight, compiled = self._levels.numpy(), loops()

        def run(rows: np.ndarray) -> np.ndarray:
            levels, units = np.empty(rows.shape, np.uint8), np.empty(len(rows), np.float32)
            compiled.quantise(rows, levels, units)
            if not (_has_avx2() and suits_tiles(len(rows), weight)):
                operands = torch.from_numpy(levels), 1.0, 0, *self._for_onednn, None, 1.0, 0, torch.float32
                product: np.ndarray = torch.ops.onednn.qlinear_pointwise.default(*operands, "none", [], "").numpy()
            else:
                compiled.multiply_bytes(levels, weight, product := np.empty((len(rows), len(weight)), np.float32))
            compiled.dequantise(product, self._zeros, units, self._scales, self._shift)
            return product

        return run


@functools.cache
def _has_avx2() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2"))


def in_int8(network: _Network) -> _Network:
    """A twin of `network` in eval mode, whose plain linear layers are in int8. It is kept until the weights change."""
    weights = [weight for part in parts_of(network) for weight in part._parameters.values() if weight is not None]
    is_x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    if not (is_x86 and weights[0].is_cpu and weights[0].dtype == torch.float32):
        raise InputError(
            "int8 needs float32 weights on an x86 processor. Leave it out, or set --trainer.accelerator cpu."
        )
    # Fused optimisers do not count their changes, so each weight's first values stand witness too.
    state = [(weight.data_ptr(), weight._version, weight.numpy(force=True).flat[:4].tobytes()) for weight in weights]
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
