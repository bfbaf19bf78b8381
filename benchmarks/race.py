"""Running one workload by several programs in turn, each in a process of its own, once their outputs agree."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.measure import Step, machine_limit, new_process, peak_megabytes, seconds
from lightning_models import kernels


@dataclass(frozen=True)
class Runner:
    name: str
    make: Callable[[torch.device], Step]
    """It draws from a generator that has just been seeded, so all runners get the same weights and input."""
    tolerance: float = 1e-3
    """Of its first output against the reference's: the relative error, or the share of differing sentences."""
    cpu_only: bool = False


@dataclass(frozen=True)
class Workload:
    name: str
    gflop: float | None
    """The work that the original does, so that saving operations raises the share."""
    amount: tuple[float, str]
    """What one run gets through, and the unit of that a second."""
    runners: list[Runner]
    """Ours comes first."""
    rounds: int
    reference: int = 0
    """The runner whose output the others' are held to."""


_steps: list[Step] = []  # A process's own runner.


def _start(runner: Runner, device: torch.device) -> Any:
    torch.manual_seed(0)
    _steps.append(runner.make(device))
    output = _steps[0]()
    return output.detach().float().cpu().numpy() if isinstance(output, torch.Tensor) else output


def _time(device: torch.device) -> float:
    with kernels.tensor_float32(device, True):
        return seconds(_steps[0], device)


def _in_bfloat16(make: Callable[[torch.device], Step], device: torch.device) -> Step:
    return torch.autocast(device.type, torch.bfloat16)(make(device))


def disagreement(found: Any, expected: Any) -> float:
    if isinstance(expected, np.ndarray):
        return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    return statistics.mean(one != other for one, other in zip(found, expected, strict=True))


def race(workload: Workload, device: torch.device) -> Iterator[str]:
    """The table's rows. The spread is how much slower the worst run was than the best."""
    runners = [runner for runner in workload.runners if device.type == "cpu" or not runner.cpu_only]
    if kernels.has_bfloat16(device):  # Its effect on the output is shown, and not judged.
        runners.insert(1, Runner("Ours, bf16", partial(_in_bfloat16, runners[0].make), np.inf))
    with ExitStack() as stack:
        pools = [stack.enter_context(new_process()) for _ in runners]
        outputs = [pool.submit(_start, runner, device).result() for pool, runner in zip(pools, runners, strict=True)]
        reference = workload.runners[workload.reference]
        errors = [disagreement(output, outputs[runners.index(reference)]) for output in outputs]
        for runner, error in zip(runners, errors, strict=True):
            if not error <= runner.tolerance:
                raise SystemExit(f"{workload.name}: {runner.name} differs from ours by {error:.3g}. Nothing was timed.")
        limit = pools[0].submit(machine_limit, device).result()
        rounds = [[pool.submit(_time, device).result() for pool in pools] for _ in range(workload.rounds)]
        peaks = [pool.submit(peak_megabytes, device).result() for pool in pools]
        limit = max(limit, pools[0].submit(machine_limit, device).result())
    (amount, unit), ours = workload.amount, min(times[0] for times in rounds)
    for runner, times, peak, error in zip(runners, zip(*rounds, strict=True), peaks, errors, strict=True):
        best, is_first = min(times), runner is runners[0]
        cells = (
            workload.name if is_first else "",
            runner.name,
            f"{amount / best:,.{0 if amount / best >= 100 else 1}f} {unit}",
            f"{max(times) / best - 1:.0%}",
            f"{peak:,.0f}",
            f"{workload.gflop / best / limit:.2f}" + f" of {limit:,.0f}" * is_first if workload.gflop else "",
            "" if is_first else f"{best / ours:.2f}",
            "" if runner is reference else f"{error:.1g}",
        )
        yield f"| {' | '.join(cells)} |"


def print_table(workloads: Iterable[Workload], device: torch.device) -> None:
    print("| Workload | Run by | Throughput | Spread | Peak MB | Share | Ours over it | Differs by |")
    print("|---" * 8 + "|", flush=True)
    for workload in workloads:
        print("\n".join(race(workload, device)), flush=True)
