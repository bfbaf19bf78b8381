"""What a decoder layer keeps between steps: the keys and values of the source, and of the target so far."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

_GROWTH = 8  # Memory that is never written costs nothing.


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


class SlotMemory:
    """The keys and values of tokens in the order of their coming, whichever hypotheses they belong to."""

    def __init__(self, rows: np.ndarray | None = None) -> None:
        self.rows = self._room = np.empty((0, 0), np.float32) if rows is None else rows
        """[slots, 2 * dim]."""

    def append(self, rows: np.ndarray) -> None:
        used, needed = len(self.rows), len(self.rows) + len(rows)
        if not used:
            self._room = np.ascontiguousarray(rows)
        else:
            if needed > len(self._room):
                self._room = np.empty((2 * used + _GROWTH * len(rows), rows.shape[1]), np.float32)
                self._room[:used] = self.rows
            self._room[used:needed] = rows
        self.rows = self._room[:needed]
