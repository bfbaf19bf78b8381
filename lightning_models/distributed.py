"""Exchanges between ranks that go through the host, and may take any time."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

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


def from_all_ranks(value: _Value) -> list[_Value]:
    """Every rank's `value`, in rank order."""
    if (group := host_group()) is None:
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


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
