"""A stand-in for torch-npu over the simulated device. Registration is permanent, so only subprocesses import it.

`SIMULATED_NPU_LIBRARY` names the compiled `device.cpp`. `SIMULATED_NPU_CHIP=910A` takes bfloat16 away.
"""

import os

import torch

torch.ops.load_library(os.environ["SIMULATED_NPU_LIBRARY"])
torch.utils.rename_privateuse1_backend("npu")

from torch_npu import hccl, kernels, limits, npu, optim, profiler  # noqa: E402

torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()

__all__ = ["hccl", "kernels", "limits", "npu", "optim", "profiler"]


def autoload():
    """Importing has done everything."""
