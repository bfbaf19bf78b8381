"""Batches of sentences, by token count."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_models.datamodules.transformer.corpora import Pair
from lightning_models.datamodules.transformer.preparation import Sentences
from lightning_models.transformer.batch import Lines, Pairs

_Numbers = NDArray[np.integer[Any]]
_EVALUATION_CHARACTERS, _EVALUATION_LINES = 16_000, 128
_PREDICTION_LINES = 1000


def batch_starts(descending_lengths: _Numbers, budget: int, most: int | None) -> list[int]:
    """Where each batch begins, so that its size times its first length is within `budget`, or it has one item."""
    starts, start = [], 0
    while start < len(descending_lengths):
        starts.append(start)
        start += max(min(budget // int(descending_lengths[start]), most or budget), 1)
    return starts


class TokenBatches:
    """Training batches in which pairs times the longer side, padding included, is at most `max_tokens`.

    Pairs are sorted by their longer side, which leaves about 4% of padding. Sorting by the shorter side too would save
    most of that, but a short run learns less from batches of one length ratio. Ties fall anew each
    epoch, so batches change while their number does not.
    """

    def __init__(
        self, sources: Sentences, targets: Sentences, *, max_tokens: int, max_pairs: int | None, max_length: int
    ) -> None:
        self.sources, self.targets = sources, targets
        longer = np.maximum(sources.lengths, targets.lengths)
        self.kept = np.flatnonzero(longer <= min(max_length, max_tokens))
        self._keys = -longer[self.kept]
        self._starts = batch_starts(-np.sort(self._keys), max_tokens, max_pairs)

    def __len__(self) -> int:
        return len(self._starts)

    def plan(self, random: np.random.Generator) -> list[_Numbers]:
        shuffled = random.permutation(len(self.kept))
        batches = np.split(self.kept[shuffled[self._keys[shuffled].argsort(kind="stable")]], self._starts[1:])
        return [batches[index] for index in random.permutation(len(batches))]

    def load(self, entry: _Numbers, random: np.random.Generator) -> Pairs:
        return Pairs.of([self.sources[index] for index in entry], [self.targets[index] for index in entry])


class EvaluationBatches:
    """Every pair of a validation or test set as raw text, in batches of similar length."""

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs = pairs
        lengths = np.array([max(len(source), len(target), 1) for source, target in pairs])
        order = (-lengths).argsort(kind="stable")
        starts = batch_starts(lengths[order], _EVALUATION_CHARACTERS, _EVALUATION_LINES)
        # Shortest first, since Lightning's sanity check runs the first batches on an untrained model.
        self._plan: list[list[int]] = [batch.tolist() for batch in reversed(np.split(order, starts[1:]))]

    def __len__(self) -> int:
        return len(self._plan)

    def plan(self, random: np.random.Generator) -> list[list[int]]:
        return self._plan

    def load(self, entry: list[int], random: np.random.Generator) -> Lines:
        return Lines(entry, [self.pairs[number][0] for number in entry], [self.pairs[number][1] for number in entry])


class PredictionBatches:
    """Runs of consecutive lines. They are spooled to disk, so that all are checked first and memory stays flat."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = []
        lines = iter(lines)
        while chunk := list(itertools.islice(lines, _PREDICTION_LINES)):
            self._offsets.append(self._spool.tell())
            self._spool.write(json.dumps(chunk).encode() + b"\n")

    def __len__(self) -> int:
        return len(self._offsets)

    def plan(self, random: np.random.Generator) -> range:
        return range(len(self))

    def load(self, entry: int, random: np.random.Generator) -> Lines:
        self._spool.seek(self._offsets[entry])
        sources = json.loads(self._spool.readline())
        return Lines([entry * _PREDICTION_LINES + offset for offset in range(len(sources))], sources)
