"""Mixed precision."""

import io
from contextlib import redirect_stdout
from functools import cached_property
from typing import Any, Literal, cast

import torch

from lightning_models.accelerators import runtime
from lightning_models.core.framework import MixedPrecision
from lightning_models.errors import InputError

_STATE_KEY = MixedPrecision.__qualname__  # Where Lightning keeps the loss scale on a GPU.


class _Scaler:
    """Stands for torch-npu's scaler, which is made at first use so that the parent of a fork touches no device.

    That scaler's own fixed mode skips the overflow check. So it always runs dynamic, and a fixed scale is put back
    at each update.
    """

    def __init__(self, fixed: float | None) -> None:
        self.fixed = fixed

    @cached_property
    def _scaler(self) -> Any:
        return runtime.torch_npu().npu.amp.GradScaler(init_scale=self.fixed or 2.0**16)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._scaler, name)

    def step(self, optimizer: torch.optim.Optimizer, **options: Any) -> Any:
        with redirect_stdout(io.StringIO()):  # It prints every overflow, on every rank.
            return self._scaler.step(optimizer, **options)

    def update(self) -> None:
        with redirect_stdout(io.StringIO()):
            self._scaler.update(self.fixed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # It refuses an empty state, and one from another device, which lacks the key `dynamic`.
            self._scaler.load_state_dict(state | {"dynamic": True, "scale": self.fixed or state["scale"]})


class NPUPrecision(MixedPrecision):
    """Autocast on the NPU and, for `16-mixed`, torch-npu's loss scaler.

    Args:
        precision: `bf16-mixed` needs an Ascend 910B or later.
        loss_scale: A fixed scale for `16-mixed`; by default it adapts. An update that overflows is skipped either way.
    """

    def __init__(
        self, precision: Literal["16-mixed", "bf16-mixed"] = "16-mixed", loss_scale: float | None = None
    ) -> None:
        if loss_scale is not None and (precision != "16-mixed" or not 0 < loss_scale < float("inf")):
            raise InputError(f"loss_scale must be positive and needs 16-mixed, but is {loss_scale} with {precision}.")
        scaler = _Scaler(loss_scale and float(loss_scale)) if precision == "16-mixed" else None
        super().__init__(precision, "npu", cast(Any, scaler))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).__qualname__ in checkpoint:
            checkpoint[_STATE_KEY] = checkpoint.pop(type(self).__qualname__)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint.get(_STATE_KEY, {}))
