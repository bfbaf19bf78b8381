"""Metrics whose state stays on the host. This is the only module that overrides torchmetrics' private methods."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from lightning_models.core.distributed import from_all_ranks, host_group
from lightning_models.errors import InputError

Values = Tensor | np.ndarray | Sequence[float]
Ids = Tensor | np.ndarray | Sequence[int] | None


def as_array(values: Any, dtype: Any) -> np.ndarray:
    return np.array(values.detach().cpu().double().numpy() if isinstance(values, Tensor) else values, dtype, ndmin=1)


def as_score(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


class HostMetric(Metric):
    """An NPU has no float64 and no device holds text, so `to` moves nothing, and the ranks meet over gloo."""

    is_differentiable = False
    full_state_update = False
    parts: list[Any]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A MetricCollection merges metrics whose states are equal, and cannot compare ours. NaN equals nothing.
        self.add_state("unequal", torch.tensor(math.nan, device="cpu"), dist_reduce_fx="sum")
        self.add_state("parts", [], dist_reduce_fx="cat")

    def __hash__(self) -> int:
        return id(self)  # Torchmetrics would hash the state, which holds arrays here.

    def _apply(self, fn: Any, exclude_state: Any = "") -> Self:
        return self

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        self.parts = self._parts_of_all_ranks(process_group or self.process_group or host_group())

    def _parts_of_all_ranks(self, group: Any) -> list[Any]:
        return [part for parts in from_all_ranks(self.parts, group) for part in parts]


class ItemMetric(HostMetric):
    """Keeps a row for each item, and scores the rows in the order of their ids, whichever ranks brought them."""

    def _add(self, ids: Ids, *columns: np.ndarray) -> None:
        numbers = np.full(len(columns[0]), -1) if ids is None else as_array(ids, np.int64)
        if len(set(lengths := [len(column) for column in (*columns, numbers)])) > 1:
            raise InputError(f"{type(self).__name__}.update needs one of each argument for every item, not {lengths}.")
        if len(numbers):
            self.parts.append((numbers, *columns))

    def _score(self, *columns: Any) -> float:
        raise NotImplementedError

    def compute(self) -> Tensor:
        if not self.parts:
            return as_score(math.nan)
        numbers, *columns = (np.concatenate(column) for column in zip(*self.parts, strict=True))
        distinct, firsts = np.unique(numbers, return_index=True)
        rows = np.concatenate([firsts[distinct >= 0], np.flatnonzero(numbers < 0)])
        return as_score(self._score(*(column[rows] for column in columns)))


class SumMetric(HostMetric):
    """Keeps named float64 sums, whose sizes follow from the data. Memory does not grow with the number of items."""

    def _add(self, **sums: Tensor) -> None:
        self.parts = [add_sums([*self.parts, sums])]

    def _parts_of_all_ranks(self, group: Any) -> list[Any]:
        return [sum_over_ranks(add_sums(self.parts), group)]


def add_sums(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Sums of one name may differ in their first axis, as when a batch lacks the last classes."""
    totals: dict[str, Tensor] = {}
    for part in parts:
        for name, values in part.items():
            shorter, longer = sorted((totals.get(name, values[:0]), values), key=len)
            totals[name] = longer.clone()
            totals[name][: len(shorter)] += shorter
    return totals


def sum_over_ranks(sums: dict[str, Tensor], group: Any) -> dict[str, Tensor]:
    if group is None:
        return sums
    shapes = from_all_ranks({name: values.shape for name, values in sums.items()}, group)
    largest = {name: max(some.get(name, ()) for some in shapes) for name in sorted(set().union(*shapes))}
    totals = add_sums([{name: torch.zeros(shape, dtype=torch.float64) for name, shape in largest.items()}, sums])
    for total in totals.values():
        dist.all_reduce(total, group=group)
    return totals
