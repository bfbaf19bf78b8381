"""The strategy for one NPU."""

from typing import Any

import torch

from lightning_models.accelerators.strategy import NPUStrategy
from lightning_models.core.framework import SingleDeviceStrategy
from lightning_models.errors import InputError


class SingleNPUStrategy(NPUStrategy, SingleDeviceStrategy):
    """One NPU: the one that the Trainer's `devices` names."""

    strategy_name = "npu_single"

    def __init__(self) -> None:
        super().__init__()
        self._devices: list[torch.device] = []

    @property
    def parallel_devices(self) -> list[torch.device]:
        """Lightning hands its choice of devices only to a strategy that has this."""
        return self._devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        if len(devices) != 1:
            raise InputError(f'npu_single would use one of {len(devices)} NPUs. Pass devices=1, or strategy="npu_ddp".')
        self._devices, self._root_device = devices, devices[0]

    @property
    def num_nodes(self) -> int:
        return 1

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        if count != 1:
            raise InputError(f'npu_single cannot span {count} nodes. Pass strategy="npu_ddp".')

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description="One Ascend NPU", override=True)
