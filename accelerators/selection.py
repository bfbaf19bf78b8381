"""Completing Trainer arguments for an NPU, which Lightning's own choices pass over."""

from typing import Any

from lightning_models.accelerators import runtime
from lightning_models.accelerators.accelerator import NPUAccelerator, is_interactive
from lightning_models.accelerators.precision import NPUPrecision
from lightning_models.accelerators.profiler import NPUProfiler
from lightning_models.core.framework import StrategyRegistry
from lightning_models.core.reporting import warn, warn_if_mixed
from lightning_models.core.settings import as_list
from lightning_models.errors import InputError

_MIXED = {"16": "16-mixed", "16-mixed": "16-mixed", "bf16": "bf16-mixed", "bf16-mixed": "bf16-mixed"}


def uses_npu(accelerator: object) -> bool:
    """Whether this value of the Trainer's `accelerator` means an NPU here."""
    if accelerator != "auto":
        return accelerator == "npu" or isinstance(accelerator, NPUAccelerator)
    if runtime.is_installed() and (problem := runtime.problem()):
        warn(f"No NPU is used: {problem}")
    return NPUAccelerator.is_available()


def with_npu(loss_scale: float | None = None, **trainer: Any) -> dict[str, Any]:
    """`trainer`, with the strategy, precision and profiler for an NPU if its `accelerator` is or finds one.

    `Trainer(**with_npu(devices=8, precision="16-mixed"))` thus runs on whatever the machine has.
    `loss_scale` fixes the scale of `16-mixed` on an NPU.
    """
    warn_if_mixed()
    accelerator, strategy = trainer.get("accelerator", "auto"), trainer.get("strategy", "auto")
    if not uses_npu(accelerator):
        if loss_scale is not None:
            warn("loss_scale is for NPUs. On this device the scale adapts by itself.")
        return trainer
    runtime.torch_npu()
    if strategy == "auto":
        devices = trainer.get("devices", "auto")
        count = NPUAccelerator.auto_device_count() if devices == "auto" else len(NPUAccelerator.parse_devices(devices))
        several = "npu_ddp_notebook" if is_interactive() else "npu_ddp"
        strategy = several if count * trainer.get("num_nodes", 1) > 1 else "npu_single"
    elif isinstance(strategy, str) and not strategy.startswith("npu_"):
        if f"npu_{strategy}" not in StrategyRegistry:
            raise InputError(f"The strategy {strategy} does not work on an NPU. Use auto, ddp or ddp_spawn.")
        strategy = f"npu_{strategy}"
    chosen: dict[str, Any] = {"accelerator": "npu" if accelerator == "auto" else accelerator, "strategy": strategy}
    given = str(trainer.get("precision") or "32-true")
    precision: Any = _MIXED.get(given, given)
    if given in _MIXED or loss_scale is not None:
        plugin = NPUPrecision(precision, loss_scale)
        chosen |= {"precision": None, "plugins": [*as_list(trainer.get("plugins")), plugin]}
    if trainer.get("profiler") == "npu":
        chosen["profiler"] = NPUProfiler()
    return trainer | chosen
