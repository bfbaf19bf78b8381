"""What a decoder does once for each token: attending from single queries, and picking the best continuations."""

import numpy as np
import torch
from torch import Tensor

from lightning_models.kernels.devices import is_eager_float32_on_cpu

_GROUP = 128


def attend_listed(queries: Tensor, memory: Tensor, slots: np.ndarray) -> Tensor:
    """Scaled attention to keys where they lie, for inference in float32 on a CPU. It gives [rows, heads, width].

    `memory` [slots, 2 * heads, width] has the keys and then the values. `queries` is [rows, heads or more, width].
    Each row of `slots` lists what so many rows in turn attend to, and may be padded with -1.
    """
    from lightning_models.kernels import compiled

    mixed = queries.new_empty(len(queries), memory.shape[1] // 2, memory.shape[2])
    compiled.attend_listed(queries.contiguous().numpy(), memory.numpy(), slots, mixed.numpy())
    return mixed


def log_softmax_(logits: Tensor) -> np.ndarray | None:
    """In place, over the ids of [items, rows, ids]. On a CPU it gives the largest of each group of ids."""
    if not is_eager_float32_on_cpu(logits):
        torch.log_softmax(logits, 2, out=logits)
        return None
    from lightning_models.kernels import compiled

    flat = logits.view(-1, logits.shape[2]).numpy()
    ceilings = np.empty((len(flat), flat.shape[1] // compiled.GROUP), np.float32)
    compiled.log_softmax(flat, ceilings)
    return ceilings.reshape(*logits.shape[:2], ceilings.shape[1])


def best_sums(
    values: Tensor, offsets: Tensor, count: int, ceilings: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """`(values + offsets).flatten(1).topk(count)` on the host, for [items, rows, ids] and [items, rows, 1].

    With the `ceilings` of `log_softmax_`, which no value may have passed since, most values are never read.
    """
    count = min(count, values.shape[1] * values.shape[2])
    if ceilings is not None:
        from lightning_models.kernels import compiled

        best, places = (np.empty((len(values), count), kind) for kind in (np.float32, np.int64))
        compiled.best_sums(values.numpy(), offsets[:, :, 0].contiguous().numpy(), ceilings, best, places)
        return best, places
    top, chosen = _best_by_groups(values, offsets, count)
    both = torch.stack([top.view(torch.int32), chosen.int()]).cpu().numpy()  # So the host waits only once.
    return both[0].view(np.float32), both[1].astype(np.int64)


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
