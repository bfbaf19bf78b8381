"""What a model has measured for its inference to use, such as a threshold."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Calibration(nn.Module):
    """Tensors on the CPU that are in the `state_dict`, where one that has not been measured is empty.

    They are no buffers, so weight averaging, DDP and `half` leave them alone.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names
        self.measured: Mapping[str, Tensor] = {}
        """It is replaced whole, and never changed, so that other threads see one calibration or the next."""

    def read(self, state: Mapping[str, Any], prefix: str) -> None:
        found = {name: state.get(prefix + name, self.measured.get(name)) for name in self.names}
        self.measured = {name: x.to("cpu", copy=True) for name, x in found.items() if x is not None and x.numel()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination |= {prefix + name: self.measured.get(name, torch.empty(0, device="cpu")) for name in self.names}

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing_keys: list[str], *_: Any
    ) -> None:
        missing_keys += [prefix + name for name in self.names if prefix + name not in state_dict]
        self.read(state_dict, prefix)
