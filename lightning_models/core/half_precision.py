"""Weights in 16 bits. They compute as mixed precision does, so the same sensitive operators stay in float32."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_models.core.framework import HalfPrecision, Trainer


class HalfWeights(HalfPrecision):
    """Lightning's also rounds the batch, and every new tensor, which would leave audio and scores eight bits."""

    def __init__(self, precision: Any, device_type: str) -> None:
        super().__init__(precision)
        self.device_type = device_type

    def tensor_init_context(self) -> AbstractContextManager[None]:
        return nullcontext()

    def convert_input(self, data: Any) -> Any:
        return data

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with torch.autocast(self.device_type, torch.bfloat16 if self.precision == "bf16-true" else torch.float16):
            yield


@contextmanager
def drawing_in_float32() -> Iterator[None]:
    """Under `Trainer.init_module`, new tensors would be in 16 bits, in which orthogonal weights cannot be drawn."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32 if default.itemsize < 4 else default)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def use_half_weights(trainer: Trainer) -> None:
    if type(plugin := trainer.precision_plugin) is HalfPrecision:
        trainer.strategy.precision_plugin = HalfWeights(plugin.precision, trainer.strategy.root_device.type)


def sparing(parts: Iterable[nn.Module | Tensor], convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`convert`, except that it takes no tensor of `parts` below float32."""
    tensors = [
        x for part in parts for x in ([part] if isinstance(part, Tensor) else [*part.parameters(), *part.buffers()])
    ]
    spared = {id(x) for tensor in tensors for x in (tensor, tensor.grad)}

    def convert_or_spare(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        is_halved = result.is_floating_point() and result.element_size() < 4
        return tensor.to(result.device, torch.float32) if is_halved and id(tensor) in spared else result

    return convert_or_spare
