"""The strategy for several NPUs. Tests pin its overrides of Lightning's private methods."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_models.accelerators import runtime
from lightning_models.accelerators.strategy import NPUStrategy
from lightning_models.core.framework import DDPStrategy, _MultiProcessingLauncher, _register_ddp_comm_hook
from lightning_models.errors import InputError

_HCCL_TIMEOUTS = {"HCCL_EXEC_TIMEOUT": 1836, "HCCL_CONNECT_TIMEOUT": 600}  # Seconds.


class _ForkLauncher(_MultiProcessingLauncher):
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if runtime.torch_npu().npu.is_initialized():
            raise InputError(
                "This process has used the NPU already, so forked ones cannot. Restart the kernel, and leave the NPU "
                "untouched before the Trainer starts."
            )
        return super().launch(function, *args, **kwargs)


class NPUDDPStrategy(NPUStrategy, DDPStrategy):
    """DDP over HCCL. It takes `DDPStrategy`'s arguments; `timeout` defaults to just above HCCL's own limits."""

    def __init__(self, timeout: timedelta | None = None, **kwargs: Any) -> None:
        limit = max(int(os.environ.get(name, default)) for name, default in _HCCL_TIMEOUTS.items())
        kwargs["process_group_backend"] = kwargs.get("process_group_backend") or "hccl"
        super().__init__(timeout=timeout or timedelta(seconds=limit + 60), **kwargs)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self._start_method == "fork":
            self._launcher = _ForkLauncher(self, "fork")
        elif self._start_method != "popen":  # A spawned rank must know the device before it can unpickle the Trainer.
            os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)

    def setup_distributed(self) -> None:
        for name, seconds in _HCCL_TIMEOUTS.items():
            os.environ.setdefault(name, str(seconds))
        # Lightning would bind the group to the NPU. Every later group inherits that, and gloo's then cannot be made.
        if not dist.is_initialized():
            assert (cluster := self.cluster_environment) is not None
            self.set_world_ranks()
            os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
            dist.init_process_group(
                self.process_group_backend, rank=self.global_rank, world_size=self.world_size, timeout=self._timeout
            )
        super().setup_distributed()
        atexit.unregister(_close_process_group)
        atexit.register(_close_process_group)  # Lightning does this for NCCL only.

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if dist.is_initialized():  # With no device bound or named, torch warns.
            dist.barrier(device_ids=self.determine_ddp_device_ids())

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        # Lightning's opens a CUDA stream.
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def _register_ddp_hooks(self) -> None:
        assert isinstance(self.model, DistributedDataParallel)
        _register_ddp_comm_hook(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """HCCL takes no CPU tensors and no float64, and cannot average integers."""
        if not isinstance(tensor, Tensor) or not dist.is_initialized() or dist.get_backend(group) != "hccl":
            return super().reduce(tensor, group, reduce_op)
        values = (tensor.float() if tensor.dtype == torch.float64 else tensor).to(self.root_device)
        is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
        values = super().reduce(values, group, "sum" if is_mean else reduce_op)
        # In place and in the tensor's own type, as Lightning does it.
        return tensor.copy_(values / dist.get_world_size(group) if is_mean else values)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        launches = {"npu_ddp": "popen", "npu_ddp_spawn": "spawn", "npu_ddp_fork": "fork", "npu_ddp_notebook": "fork"}
        searches = {"": False, "_find_unused_parameters_false": False, "_find_unused_parameters_true": True}
        for name, method in launches.items():
            for ending, search in searches.items():
                options = {"start_method": method, "find_unused_parameters": search}
                strategy_registry.register(name + ending, cls, description="DDP over HCCL", override=True, **options)


def _close_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
