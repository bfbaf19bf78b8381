"""What a decoder layer keeps between steps: the keys and values of the source, and of the target so far."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_models import kernels

_FIRST_STEPS = 32  # Memory that is never written costs nothing.


@dataclass
class LayerCache:
    """All are [rows, heads, length, head_dim], with a row per sentence for the source, and else per hypothesis."""

    source_keys: Tensor
    source_values: Tensor
    keys: Tensor | None = None
    values: Tensor | None = None

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        assert self.keys is not None and self.values is not None
        self.keys, self.values = self.keys.index_select(0, hypotheses), self.values.index_select(0, hypotheses)
        if sentences is not None:
            self.source_keys, self.source_values = self.source_keys[sentences], self.source_values[sentences]


def stacked_to_the_right(upper: np.ndarray, lower: np.ndarray, padding: int) -> np.ndarray:
    """The rows of both, the narrower of which is padded on the left."""
    width = max(upper.shape[1], lower.shape[1])
    return np.vstack(
        [np.pad(rows, ((0, 0), (width - rows.shape[1], 0)), constant_values=padding) for rows in (upper, lower)]
    )


def _merged(memory: Tensor, slots: np.ndarray, other: Tensor, other_slots: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """`memory` and what is still listed of `other`, with the lists of both."""
    listed = other_slots[:, (other_slots >= 0).any(0)]
    kept = np.unique(listed[listed >= 0])
    moved = np.where(listed >= 0, len(memory) + kept.searchsorted(listed), -1)
    return torch.cat([memory, other[torch.from_numpy(kept)]]), stacked_to_the_right(slots, moved, -1)


class ListedCache:
    """For search on a CPU, a token at a time. Keys and values stay where they were written, and are never reordered.

    Each hypothesis and each sentence has a list of the slots that hold its own.
    """

    def __init__(self, source: Tensor, is_real: Tensor, heads: int) -> None:
        """`source` [sentences, length, 2 * dim] has the keys and values, and `is_real` is [sentences, length]."""
        self._source = source.flatten(0, 1).unflatten(1, (2 * heads, -1)).contiguous()
        self._source_slots = np.where(is_real.numpy(), np.arange(is_real.numel()).reshape(is_real.shape), -1)
        self._past, self._used = self._source[:0], 0
        self._slots: np.ndarray | None = None

    def _as_heads(self, projected: Tensor) -> Tensor:
        return projected.reshape(len(projected), -1, self._source.shape[2])

    def attend_to_source(self, queries: Tensor) -> Tensor:
        """[rows, 1, dim] to the same."""
        return kernels.attend_listed(self._as_heads(queries), self._source, self._source_slots).view_as(queries)

    def attend_to_past(self, projected: Tensor) -> Tensor:
        """From the newest token's query, key and value [rows, 1, 3 * dim] to [rows, 1, dim]."""
        parts, used, self._used = self._as_heads(projected), self._used, self._used + len(projected)
        if self._used > len(self._past):
            earlier = self._past[:used]
            steps = _FIRST_STEPS if used else 1  # Only the second step shows how wide the beam is.
            self._past = parts.new_empty(max(2 * used + len(parts), steps * len(parts)), *earlier.shape[1:])
            self._past[:used] = earlier
        self._past[used : self._used] = parts[:, parts.shape[1] // 3 :]
        newest = np.arange(used, self._used)[:, None]
        self._slots = newest if self._slots is None else np.hstack([self._slots, newest])
        return kernels.attend_listed(parts, self._past, self._slots).view(len(parts), 1, -1)

    def select(self, hypotheses: Tensor, sentences: Tensor | None) -> None:
        assert self._slots is not None
        self._slots = self._slots[hypotheses.numpy()]
        if sentences is not None:
            self._source_slots = self._source_slots[sentences.numpy()]

    def take_over(self, other: "ListedCache") -> None:
        """Add the rows of `other` after these, however long their past."""
        assert self._slots is not None and other._slots is not None
        self._source, self._source_slots = _merged(self._source, self._source_slots, other._source, other._source_slots)
        self._past, self._slots = _merged(self._past[: self._used], self._slots, other._past, other._slots)
        self._used = len(self._past)
