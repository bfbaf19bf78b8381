"""What a decoder does once for each token: attending from single queries, and picking the best continuations."""

import numpy as np
import torch
from torch import Tensor

from lightning_models.kernels.devices import is_eager_float32_on_cpu, on_device
from lightning_models.kernels.loops import loops

_GROUP = 128


def attend_listed(queries: np.ndarray, memory: np.ndarray, slots: np.ndarray, heads: int) -> np.ndarray:
    """Scaled attention to keys where they lie. It gives [rows, dim].

    `memory` [slots, 2 * dim] has the keys and then the values. `queries` is [rows, dim or more]. Each row of `slots`
    lists what that row attends to, and may be padded with -1.
    """
    mixed = np.empty((len(queries), memory.shape[1] // 2), np.float32)
    loops().attend_listed(queries, memory, slots, heads, mixed)
    return mixed


def layer_norm(rows: np.ndarray, gain: np.ndarray, shift: np.ndarray, eps: float) -> np.ndarray:
    normed = np.empty_like(rows)
    loops().layer_norm(rows, gain, shift, eps, normed)
    return normed


def log_softmax_(logits: Tensor) -> np.ndarray | None:
    """In place, over the ids of [rows, ids]. On a CPU it gives the largest of each group of ids."""
    if not is_eager_float32_on_cpu(logits):
        torch.log_softmax(logits, 1, out=logits)
        return None
    ceilings = np.empty((logits.shape[0], logits.shape[1] // loops().GROUP), np.float32)
    loops().log_softmax(logits.numpy(), ceilings)
    return ceilings


def best_sums(
    values: Tensor, offsets: np.ndarray, starts: np.ndarray, count: int, ceilings: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each item's `count` largest of `values` [rows, ids] plus `offsets` [rows], with their rows and their ids.

    An item has the rows from its entry of `starts` up to the next. Off a CPU, all must have equally many. With the
    `ceilings` of `log_softmax_`, which no value may have passed since, most values are never read.
    """
    items, ids = len(starts) - 1, values.shape[1]
    if is_eager_float32_on_cpu(values):
        ceilings = np.empty((len(offsets), 0), np.float32) if ceilings is None else ceilings
        best, places = np.empty((items, count), np.float32), np.empty((items, count), np.int64)
        loops().best_sums(values.numpy(), offsets, starts, ceilings, best, places)
        return best, *np.divmod(places, ids)
    values, sums = values.view(items, -1, ids), on_device(offsets, values.device).view(items, -1, 1)
    top, chosen = _best_by_groups(values, sums, min(count, values.shape[1] * ids))
    both = torch.stack([top.view(torch.int32), chosen.int()]).cpu().numpy()  # So the host waits only once.
    return both[0].view(np.float32), *np.divmod(both[1] + starts[:-1, None] * ids, ids)


def _best_by_groups(values: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A maximum is ten times faster than `topk`, and the best can only lie in the groups with the best maxima."""
    (items, width, ids), groups = values.shape, values.shape[2] // _GROUP
    if groups < 2 * count:
        return (values + offsets).flatten(1).topk(count)
    whole, device = groups * _GROUP, values.device
    maxima = values[:, :, :whole].unflatten(2, (groups, _GROUP)).amax(3).add_(offsets)
    leading = maxima.flatten(1).topk(count, sorted=False).indices[:, :, None]
    members = leading // groups * ids + leading % groups * _GROUP + torch.arange(_GROUP, device=device)
    rest = torch.arange(width, device=device)[:, None] * ids + torch.arange(whole, ids, device=device)
    places = torch.cat([members.flatten(1), rest.flatten().expand(items, -1)], dim=1)
    best, picks = (values.flatten(1).gather(1, places) + offsets[:, :, 0].gather(1, places // ids)).topk(count)
    return best, places.gather(1, picks)
