"""Batches of sentences, by token count."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lightning_models.transformer.batch import Lines, Pairs
from lightning_models.transformer.parallel.pairs import Pair
from lightning_models.transformer.text.directions import Direction
from lightning_models.transformer.text.vocabulary import UNK

_Numbers = NDArray[np.integer[Any]]
_EVALUATION_CHARACTERS, _EVALUATION_LINES = 16_000, 128


class Sentences(Protocol):
    """One side's ids."""

    @property
    def lengths(self) -> NDArray[np.int32]: ...

    def __getitem__(self, number: int, /) -> _Numbers: ...


_Part = TypeVar("_Part", bound=Sentences)


class Joined(Generic[_Part]):
    """Several shards or corpora, end to end."""

    def __init__(self, parts: Sequence[_Part]) -> None:
        self.parts = parts
        self.firsts = [0, *itertools.accumulate(len(part.lengths) for part in parts)]
        self.lengths = parts[0].lengths if len(parts) == 1 else np.concatenate([part.lengths for part in parts])

    def __getitem__(self, number: int) -> _Numbers:
        part = bisect.bisect_right(self.firsts, number) - 1
        return self.parts[part][number - self.firsts[part]]


def batch_starts(descending_lengths: _Numbers, budget: int, most: int | None, multiple: int = 1) -> list[int]:
    """Where each batch begins, so that its size times its first length is within `budget`, or it has one item.

    All but the last have a multiple of `multiple` items, where as many fit.
    """
    starts, start = [], 0
    while start < len(descending_lengths):
        starts.append(start)
        size = max(min(budget // int(descending_lengths[start]), most or budget), 1)
        start += size - size % multiple or size
    return starts


class TokenBatches:
    """Training batches in which pairs times the longer side, padding included, is at most `max_tokens`.

    Pairs are sorted by their longer side, which leaves about 4% of padding. Sorting by the shorter side too would save
    most of that, but a short run learns less from batches of one length ratio. Ties fall anew each
    epoch, so batches change while their number does not.
    """

    def __init__(
        self,
        sources: Sentences,
        targets: Sentences,
        *,
        max_tokens: int,
        max_pairs: int | None,
        max_length: int,
        multiple: int = 1,
        is_left_out: NDArray[np.bool_] | None = None,
    ) -> None:
        self.sources, self.targets = sources, targets
        longer = np.maximum(sources.lengths, targets.lengths)
        limit, is_wanted = min(max_length, max_tokens), True if is_left_out is None else ~is_left_out
        self.too_long = int(((longer > limit) & is_wanted).sum())
        self.kept = np.flatnonzero((longer <= limit) & is_wanted).astype(np.min_scalar_type(len(longer)))
        self._keys = -longer[self.kept].astype(np.min_scalar_type(-limit - 1))  # NumPy sorts 16 bits in linear time.
        self._budget = max_tokens, max_pairs, multiple
        self._cut(self._keys)

    def _cut(self, keys: _Numbers) -> None:
        """Fix the batches for an epoch of pairs that are no longer than these `keys` say."""
        lengths = -np.sort(keys, kind="stable")
        self._starts = batch_starts(lengths, *self._budget)
        self._shapes = list(zip(np.diff([*self._starts, len(lengths)]), lengths[self._starts].tolist(), strict=False))

    def _draw(self, random: np.random.Generator) -> _Numbers:
        """An epoch's pairs, shuffled, as places in `kept`."""
        return random.permutation(len(self.kept))

    def __len__(self) -> int:
        return len(self._starts)

    def largest(self) -> list[Pairs]:
        """Stand-ins for the batches that need most memory: the fullest, and that of the longest sentences."""
        shapes = {max(self._shapes, key=lambda shape: shape[0] * shape[1]), self._shapes[0]}
        sides = [int(side.lengths[self.kept].max()) for side in (self.sources, self.targets)]
        return [Pairs.of(*([[UNK] * min(length, most)] * rows for most in sides)) for rows, length in sorted(shapes)]

    def plan(self, random: np.random.Generator) -> list[_Numbers]:
        shuffled = self._draw(random)
        batches = np.split(self.kept[shuffled[self._keys[shuffled].argsort(kind="stable")]], self._starts[1:])
        return [batches[index] for index in random.permutation(len(batches))]

    def load(self, entry: _Numbers, random: np.random.Generator) -> Pairs:
        return Pairs.of([self.sources[index] for index in entry], [self.targets[index] for index in entry])


class EvaluationBatches:
    """Every pair of a validation or test set as raw text, in batches of similar length.

    Each of `more_references` has a line for every pair. `ids` are there for pairs that did not come as raw text.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        more_references: Sequence[Sequence[str]] = (),
        ids: Sequence[tuple[list[int], list[int]]] = (),
        scale: int = 1,
    ) -> None:
        self.pairs, self.more_references, self.ids = pairs, more_references, ids
        self.direction = Direction()
        lengths = np.array([max(len(source), len(target), 1) for source, target in pairs])
        order = (-lengths).argsort(kind="stable")
        starts = batch_starts(lengths[order], scale * _EVALUATION_CHARACTERS, scale * _EVALUATION_LINES)
        # Shortest first, since Lightning's sanity check runs the first batches on an untrained model.
        self._plan: list[list[int]] = [batch.tolist() for batch in reversed(np.split(order, starts[1:]))]

    def __len__(self) -> int:
        return len(self._plan)

    def plan(self, random: np.random.Generator) -> list[list[int]]:
        return self._plan

    def load(self, entry: list[int], random: np.random.Generator) -> Lines:
        sources, references = ([self.pairs[number][side] for number in entry] for side in range(2))
        source_ids, target_ids = ([self.ids[number][side] for number in entry if self.ids] for side in range(2))
        more = [[lines[number] for lines in self.more_references] for number in entry]
        return Lines(entry, sources, references, more, source_ids, target_ids, self.direction)
