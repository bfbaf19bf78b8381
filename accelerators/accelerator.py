"""The accelerator."""

import sys
from typing import Any

import torch

from lightning_models.accelerators import runtime
from lightning_models.core.framework import Accelerator, Trainer, rank_zero_info
from lightning_models.errors import InputError

_USE_OUR_STRATEGY = (
    "Lightning's own strategies would train on the CPU or in float32 without saying so. "
    'Pass strategy="npu_single" for one NPU, or strategy="npu_ddp" for several.'
)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


class NPUAccelerator(Accelerator):
    """Ascend NPUs through torch-npu.

    Args:
        jit_compile: Compile operators for each shape. It is off by default, since our shapes vary by batch.
    """

    def __init__(self, jit_compile: bool = False) -> None:
        runtime.torch_npu()  # Lightning's own message would not say what is missing.
        self.jit_compile = jit_compile

    def setup_device(self, device: torch.device) -> None:
        npu = runtime.torch_npu().npu
        if device.type != "npu":
            raise InputError(f"The accelerator is an NPU, but the strategy chose {device}. {_USE_OUR_STRATEGY}")
        npu.set_device(device)
        npu.set_compile_mode(jit_compile=self.jit_compile)

    def setup(self, trainer: Trainer) -> None:
        strategy = trainer.strategy
        if not getattr(strategy, "supports_npu", False):
            raise InputError(f"{type(strategy).__name__} does not work on an NPU. {_USE_OUR_STRATEGY}")
        name = runtime.torch_npu().npu.get_device_name(strategy.root_device)
        rank_zero_info(f"NPU used: {strategy.root_device} ({name})")

    def teardown(self) -> None:
        if (npu := runtime.torch_npu().npu).is_initialized():
            npu.empty_cache()

    def get_device_stats(self, device: torch.device | str | int) -> dict[str, Any]:
        return dict(runtime.torch_npu().npu.memory_stats(device))

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A count, -1 for all, or indices as a list or as `"2,3"`."""
        count = runtime.torch_npu().npu.device_count()
        chosen: int | list[int]
        try:
            if isinstance(devices, str):
                is_list = "," in devices or "[" in devices
                chosen = [int(part) for part in devices.strip("[] ").split(",") if part] if is_list else int(devices)
            else:
                chosen = devices if isinstance(devices, int) else [int(index) for index in devices]
        except ValueError:
            chosen = []
        indices = list(range(count if chosen == -1 else chosen)) if isinstance(chosen, int) else chosen
        if not indices or len(set(indices)) < len(indices) or not all(0 <= index < count for index in indices):
            raise InputError(
                f"devices={devices!r} does not fit this machine's {count} NPUs. "
                f"Give a count up to {count}, or a list of different indices below {count}."
            )
        return indices

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("npu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        """All of them, but one in a notebook, as Lightning does for GPUs."""
        return 1 if is_interactive() else int(runtime.torch_npu().npu.device_count())

    @staticmethod
    def is_available() -> bool:
        return runtime.problem() is None

    @staticmethod
    def name() -> str:
        return "npu"

    @classmethod
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description="Ascend NPU", override=True)
