"""Timing a workload against its plain formula and against the machine's limit."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_models import keep_freed_memory
from lightning_models.kernels import peak_memory_bytes
from lightning_models.optim.optimizers import OptimizerSettings, build_optimizer

Step = Callable[[], object]
_Result = TypeVar("_Result")
_CONVOLUTION_GFLOP = 9.66


@dataclass(frozen=True)
class Workload:
    """`gflop` is the work that the original does, so saving operations raises the share."""

    name: str
    gflop: float
    make: Callable[[bool], Step]
    """Gives the tuned step for True, and the plain one for False."""
    repeats: int


def training_step(network: nn.Module, loss: Callable[[], Tensor], *, tuned: bool, **adam: Any) -> Step:
    """An update by Adam: as our models build it, or as torch does by default."""
    settings = OptimizerSettings("adam", lr=1e-4, **adam)
    optimizer = build_optimizer(network, settings, fused=tuned)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def describe_machine() -> str:
    name, level = torch.cpu.get_capabilities().get("cpu_name", "CPU"), torch.backends.cpu.get_cpu_capability()
    return f"{name}, {level}, {torch.get_num_threads()} threads, torch {torch.__version__}, float32"


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def machine_limit() -> float:
    """The best GFLOP/s of a 3x3 convolution from 256 to 256 channels on [8, 256, 32, 32]."""
    shapes = (8, 256, 32, 32), (256, 256, 3, 3)
    images, weight = (torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in shapes)
    return _CONVOLUTION_GFLOP / min(seconds(lambda: F.conv2d(images, weight, padding=1)) for _ in range(25))


def in_new_process(function: Callable[..., _Result], *args: object) -> _Result:
    """With the allocator set as the command line sets it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_freed_memory) as pool:
        return pool.submit(function, *args).result()


def peak_megabytes() -> float:
    return (peak_memory_bytes(torch.device("cpu")) or 0) / 1e6


def _peak_of(workload: Workload, tuned: bool) -> float:
    step = workload.make(tuned)
    for _ in range(2):
        step()
    return peak_megabytes()


def _time(workload: Workload) -> tuple[float, float, float]:
    steps, limit = (workload.make(True), workload.make(False)), machine_limit()
    rounds = [[seconds(step) for step in steps] for _ in range(workload.repeats)]
    tuned, plain = map(min, zip(*rounds, strict=True))
    return tuned, plain, max(limit, machine_limit())


def compare(workloads: Sequence[Workload]) -> None:
    print("| Workload | Seconds | Limit, GFLOP/s | Share | Plain share | Speed-up | Peak MB | Plain peak MB |")
    print("|---" * 8 + "|")
    for workload in workloads:
        tuned, plain, limit = in_new_process(_time, workload)
        shares = " | ".join(f"{workload.gflop / time / limit:.2f}" for time in (tuned, plain))
        peaks = " | ".join(f"{in_new_process(_peak_of, workload, is_tuned):,.0f}" for is_tuned in (True, False))
        print(f"| {workload.name} | {tuned:.3f} | {limit:.0f} | {shares} | {plain / tuned:.2f} | {peaks} |", flush=True)
