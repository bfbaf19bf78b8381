"""The Transformer's batches, and what the model asks of a datamodule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.files.characters import as_it_looks
from lightning_models.transformer.text.directions import Direction
from lightning_models.transformer.text.tokenizers import Side
from lightning_models.transformer.text.vocabulary import EOS, PAD, Vocabulary

Ids = Sequence[int] | NDArray[np.integer[Any]]


def pad(sentences: Sequence[Ids]) -> Tensor:
    """[sentences, longest], padded on the right."""
    padded = np.full((len(sentences), max(map(len, sentences))), PAD, dtype=np.int64)
    for row, ids in zip(padded, sentences, strict=True):
        row[: len(ids)] = ids
    return torch.from_numpy(padded)


class Pairs(NamedTuple):
    """Sentence pairs as ids that end in `</s>`: `source` [pairs, length] and `target` [pairs, length]."""

    source: Tensor
    target: Tensor
    target_tokens: int
    made_for: str | None = None
    """The vocabulary, in a datamodule's batch."""

    @classmethod
    def of(cls, sources: Sequence[Ids], targets: Sequence[Ids]) -> "Pairs":
        return cls(pad(sources), pad(targets), sum(map(len, targets)))

    def to(self, device: torch.device) -> "Pairs":
        return self._replace(
            source=kernels.to_device(self.source, device), target=kernels.to_device(self.target, device)
        )

    @property
    def counts(self) -> dict[str, int]:
        return {"items": len(self.target), "tokens": self.target_tokens}

    @property
    def previous(self) -> Tensor:
        """The decoder's input: the target with its `</s>` moved to the front."""
        shifted = torch.cat([torch.full_like(self.target[:, :1], EOS), self.target[:, :-1]], dim=1)
        return shifted.masked_fill(self.target == PAD, PAD)


def collate(items: Sequence[str | tuple[str | Ids, str | Ids]], vocabulary: Vocabulary) -> Pairs:
    """A batch of (source, target) pairs, each side as raw text or as ids. For prediction, a source string will do."""

    def encode(sentence: str | Ids, side: Side) -> Ids:
        if isinstance(sentence, str):
            return vocabulary.encode([sentence], side)[0]
        ids = [int(token) for token in sentence]
        return ids if ids[-1:] == [EOS] else [*ids, EOS]

    pairs: list[Any] = [(item, ()) if isinstance(item, str) else item for item in items]
    if stray := [pair for pair in pairs if not isinstance(pair, tuple | list) or len(pair) != 2]:
        raise InputError(f"An item must be a (source, target) pair or a source string, not {stray[0]!r:.100}.")
    return Pairs.of(
        [encode(source, "source") for source, _ in pairs], [encode(target, "target") for _, target in pairs]
    )


@dataclass
class Lines:
    """What our datamodule gives for evaluation and prediction: raw text with its line numbers, from 0.

    The ids are there if the data did not come as raw text.
    """

    numbers: list[int]
    sources: list[str]
    references: list[str] = field(default_factory=list)
    more_references: list[list[str]] = field(default_factory=list)
    """For each line."""
    source_ids: list[list[int]] = field(default_factory=list)
    target_ids: list[list[int]] = field(default_factory=list)
    direction: Direction = field(default_factory=Direction)
    wanted: Literal["text", "nbest", "score"] = "text"
    """What `predict_step` gives for each line: a translation, a list of them with scores, or the pair's score."""

    @property
    def all_references(self) -> list[list[str]]:
        more = self.more_references or [[]] * len(self.references)
        return [[first, *others] for first, others in zip(self.references, more, strict=True)]

    def ids_in(self, vocabulary: Vocabulary) -> tuple[list[list[int]], list[list[int]]]:
        """The sources and the references, each with its language token or tag."""
        sources = self.source_ids or vocabulary.encode(
            [vocabulary.in_known_characters(as_it_looks(line)) for line in self.sources], "source"
        )
        targets = self.target_ids or vocabulary.encode(self.references, "target")
        return (
            [[*chain(*vocabulary.split_start(ids, "source"))] for ids in sources],
            [[*chain(*vocabulary.split_start(ids, "target"))] for ids in targets],
        )

    @classmethod
    def of(cls, pairs: Pairs, numbers: list[int], vocabulary: Vocabulary) -> "Lines":
        sources, targets = (
            [[x for x in row if x != PAD] for row in side.tolist()] for side in (pairs.source, pairs.target)
        )
        text = [vocabulary.decode(ids, "source") for ids in sources], [vocabulary.decode(ids) for ids in targets]
        return cls(numbers, sources=text[0], references=text[1], source_ids=sources, target_ids=targets)


@runtime_checkable
class ParallelData(Protocol):
    """What the model asks of a datamodule."""

    @property
    def languages(self) -> tuple[str, str]: ...

    def learn_vocabulary(self) -> Vocabulary | None:
        """A vocabulary for the training split; None if there is no such split."""

    def largest_batches(self) -> list[Pairs]:
        """Batches that need as much memory as any in training."""

    @property
    def directions(self) -> list[Direction]:
        """Those of training, the usual one first."""

    @property
    def asked_direction(self) -> Direction:
        """That of prediction, as far as the user has given it."""
