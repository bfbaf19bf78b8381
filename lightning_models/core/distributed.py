"""Exchanges between ranks, on the device and through the host."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_models.errors import InputError, RankLostError

_Value = TypeVar("_Value")
_HEARTBEAT_SECONDS = 0.5
_SETTLING_SECONDS = 0.2
_HOST_GROUPS: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_BEATING = threading.Lock()
_UNREACHABLE = (
    "The ranks cannot reach each other through gloo. On each node, set GLOO_SOCKET_IFNAME to the network interface "
    "that joins them, such as eth0."
)
_LOST = (
    "Another rank has ended, or has not answered within the strategy's timeout. Checkpoints written earlier are "
    "whole: run the command again."
)


@contextmanager
def _explained(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "No backend type" in str(error):  # The group is at fault, and not the network or another rank.
            raise
        raise RankLostError(f"{advice} Torch says: {str(error).partition(chr(10))[0]}") from error


def _gloo_group(purpose: str) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if purpose not in (groups := _HOST_GROUPS.setdefault(dist.group.WORLD, {})):
        # The store has the timeout that the strategy gave the process group. Not every backend's group shows its own.
        timeout = dist.distributed_c10d._get_default_store().timeout  # type: ignore[attr-defined]
        with _explained(_UNREACHABLE):
            groups[purpose] = dist.new_group(backend="gloo", timeout=timeout)
    return groups[purpose]


@atexit.register  # On import, so that it runs after the handlers of whoever makes the process group.
def _end_gloo_threads() -> None:
    """Gloo's threads need the GIL to let go of an exchange's tensors, and abort the process if Python is shutting down.

    They end when their group is freed. Lightning closes only NCCL's groups.
    """
    if not _HOST_GROUPS:
        return
    groups = weakref.WeakSet(group for own in _HOST_GROUPS.values() for group in own.values())
    if dist.is_initialized() and dist.get_backend() == "gloo":
        groups.add(dist.group.WORLD)
        dist.destroy_process_group()
    elif dist.is_initialized():
        own = _HOST_GROUPS.get(dist.group.WORLD, {})
        while own:
            dist.destroy_process_group(own.popitem()[1])
    _HOST_GROUPS.clear()
    if groups:  # The program holds one still, as a metric may. Its threads stay, so they are given the GIL.
        time.sleep(_SETTLING_SECONDS)


def host_group() -> Any:
    """A gloo group of all ranks, or None outside a distributed run. All ranks must make their first call together.

    It takes CPU tensors and float64, which HCCL does not: give it to a torchmetrics metric as `process_group`.
    """
    return _gloo_group("exchanges")


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def from_all_ranks(value: _Value, group: Any = None) -> list[_Value]:
    """Every rank's `value`, in rank order."""
    if (group := group or host_group()) is None:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    with _explained(_LOST):
        dist.all_gather_object(values, value, group)
    return values


def largest_over_ranks(*values: int, group: Any = None) -> list[int]:
    """Of each value. No device is involved, so none is waited for."""
    if (group := group or host_group()) is None:
        return list(values)
    shared = torch.tensor(values, dtype=torch.int64, device="cpu")
    with _explained(_LOST):
        dist.all_reduce(shared, op=dist.ReduceOp.MAX, group=group)
    return shared.tolist()


def _exchange_as_one(tensors: Sequence[Tensor], exchange: Callable[[Tensor], object]) -> None:
    if tensors and dist.is_available() and dist.is_initialized():
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
        exchange(flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.detach().copy_(part.view_as(tensor))


def average_over_ranks_(tensors: Sequence[Tensor]) -> None:
    _exchange_as_one(tensors, lambda flat: dist.all_reduce(flat.div_(dist.get_world_size())))


def copy_from_first_rank_(tensors: Sequence[Tensor]) -> None:
    _exchange_as_one(tensors, lambda flat: dist.broadcast(flat, 0))


class _StackOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        stacked = values.new_zeros(dist.get_world_size(), *values.shape)
        stacked[dist.get_rank()] = values
        dist.all_reduce(stacked)
        return stacked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[dist.get_rank()]


def stack_over_ranks(values: Tensor) -> Tensor:
    """Every rank's `values` along a new first axis. Gradients flow back to each from all ranks."""
    stacked: Tensor = _StackOverRanks.apply(values)  # type: ignore[no-untyped-call]
    return stacked


class _Work(IntEnum):
    DONE = 0
    GOING = 1
    FAILED = 2


@contextmanager
def _heartbeat() -> Iterator[None]:
    """The ranks keep telling each other how their block stands. So it may outlast the timeout, and silence may not."""
    group, ended, state = _gloo_group("heartbeat"), threading.Event(), _Work.FAILED

    def beat() -> int:
        worst: int = _Work.GOING
        while worst == _Work.GOING:
            (worst,) = largest_over_ranks(state if ended.wait(_HEARTBEAT_SECONDS) else _Work.GOING, group=group)
        return worst

    with _BEATING, ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(beat)
        try:
            yield
            state = _Work.DONE
        finally:
            ended.set()
    if outcome.result() == _Work.FAILED:
        raise RankLostError("Another rank has failed while it was preparing. Its own output says why.")


@contextmanager
def all_ranks_together() -> Iterator[None]:
    """Every rank leaves the block when the slowest does, and bad input on one of them is an error on all."""
    refusal = None
    with nullcontext() if host_group() is None or _BEATING.locked() else _heartbeat():
        try:
            yield
        except InputError as error:
            refusal = error
    problems = from_all_ranks(refusal and str(refusal))
    if refusal is not None:
        raise refusal
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise InputError(f"On rank {rank}: {problem}")
