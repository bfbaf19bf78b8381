"""Exchanges between ranks. Those that go through the host may take any time."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_models.errors import InputError

_Value = TypeVar("_Value")
_PATIENCE = timedelta(days=7)  # A rank that dies closes its connections, which ends the wait at once.
_HOST_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def host_group() -> Any:
    """A gloo group of all ranks, or None outside a distributed run. All ranks must make their first call together.

    It takes CPU tensors and float64, which HCCL does not: give it to a torchmetrics metric as `process_group`.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if dist.group.WORLD not in _HOST_GROUPS:
        _HOST_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return _HOST_GROUPS[dist.group.WORLD]


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def from_all_ranks(value: _Value, group: Any = None) -> list[_Value]:
    """Every rank's `value`, in rank order."""
    if (group := group or host_group()) is None:
        return [value]
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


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


@contextmanager
def all_ranks_together() -> Iterator[None]:
    """Every rank leaves the block when the slowest does, and bad input on one of them is an error on all."""
    host_group()
    try:
        yield
    except InputError as error:
        from_all_ranks(str(error))
        raise
    for rank, problem in enumerate(from_all_ranks(None)):
        if problem is not None:
            raise InputError(f"On rank {rank}: {problem}")
