"""Ascend NPU support for any LightningModule. Importing this registers its names, and touches no device.

import lightning_models.accelerators
Trainer(accelerator="npu", strategy="npu_ddp")
"""

from lightning_models.accelerators.accelerator import NPUAccelerator
from lightning_models.accelerators.ddp import NPUDDPStrategy
from lightning_models.accelerators.precision import NPUPrecision
from lightning_models.accelerators.profiler import NPUProfiler, TraceProfiler
from lightning_models.accelerators.runtime import NPUUnavailableError
from lightning_models.accelerators.selection import with_npu
from lightning_models.accelerators.single import SingleNPUStrategy
from lightning_models.core.distributed import host_group
from lightning_models.core.framework import AcceleratorRegistry, StrategyRegistry

__all__ = [
    "NPUAccelerator",
    "NPUDDPStrategy",
    "NPUPrecision",
    "NPUProfiler",
    "NPUUnavailableError",
    "SingleNPUStrategy",
    "TraceProfiler",
    "host_group",
    "with_npu",
]

NPUAccelerator.register_accelerators(AcceleratorRegistry)
SingleNPUStrategy.register_strategies(StrategyRegistry)
NPUDDPStrategy.register_strategies(StrategyRegistry)
