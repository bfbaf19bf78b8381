"""Clocks, memory, and the machine's limit."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from lightning_models import keep_freed_memory, kernels

Step = Callable[[], Any]
CPU = torch.device("cpu")
_Result = TypeVar("_Result")
_CONVOLUTION_GFLOP = 9.66
_CONTEXT = multiprocessing.get_context("forkserver")  # Its processes start with the imports done, and no threads.
_CONTEXT.set_forkserver_preload(["benchmarks.measure", "lightning_models.callbacks", "torch._dynamo"])


def describe_machine(device: torch.device) -> str:
    if device.type != "cpu":
        return f"{torch.get_device_module(device).get_device_name(device)}, torch {torch.__version__}"
    name, level = torch.cpu.get_capabilities().get("cpu_name", "CPU"), torch.backends.cpu.get_cpu_capability()
    half = "with" if kernels.has_bfloat16(device) else "without"
    return f"{name}, {level} {half} bfloat16, {torch.get_num_threads()} threads, torch {torch.__version__}"


def seconds(step: Step, device: torch.device = CPU) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start = time.perf_counter()
    step()
    wait(device)
    return time.perf_counter() - start


def machine_limit(device: torch.device = CPU) -> float:
    """The best GFLOP/s of a float32 3x3 convolution from 256 to 256 channels on [8, 256, 32, 32]."""
    scale = 1 if device.type == "cpu" else 32  # So small a batch would leave an accelerator idle.
    shapes = (8 * scale, 256, 32, 32), (256, 256, 3, 3)
    images, weight = (kernels.in_image_layout(torch.randn(shape, device=device)) for shape in shapes)
    best = min(seconds(lambda: F.conv2d(images, weight, padding=1), device) for _ in range(20))
    return scale * _CONVOLUTION_GFLOP / best


def new_process() -> ProcessPoolExecutor:
    """With the allocator set as the command line sets it."""
    return ProcessPoolExecutor(1, _CONTEXT, keep_freed_memory)


def in_new_process(function: Callable[..., _Result], *args: object) -> _Result:
    with new_process() as pool:
        return pool.submit(function, *args).result()


def peak_megabytes(device: torch.device = CPU) -> float:
    return (kernels.peak_memory_bytes(device) or 0) / 1e6
