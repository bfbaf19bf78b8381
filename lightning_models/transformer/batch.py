"""What the model and its datamodule exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_models import kernels
from lightning_models.transformer.vocabulary import EOS, PAD, Vocabulary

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

    @classmethod
    def of(cls, sources: Sequence[Ids], targets: Sequence[Ids]) -> "Pairs":
        return cls(pad(sources), pad(targets), sum(map(len, targets)))

    def to(self, device: torch.device) -> "Pairs":
        return Pairs(kernels.to_device(self.source, device), kernels.to_device(self.target, device), self.target_tokens)

    @property
    def previous(self) -> Tensor:
        """The decoder's input: the target with its `</s>` moved to the front."""
        shifted = torch.cat([torch.full_like(self.target[:, :1], EOS), self.target[:, :-1]], dim=1)
        return shifted.masked_fill(self.target == PAD, PAD)


@dataclass
class Lines:
    """Raw text with its line numbers, from 0. The ids are there if the data did not come as raw text."""

    numbers: list[int]
    sources: list[str]
    references: list[str] = field(default_factory=list)
    more_references: list[list[str]] = field(default_factory=list)
    """For each line."""
    source_ids: list[list[int]] = field(default_factory=list)
    target_ids: list[list[int]] = field(default_factory=list)


@runtime_checkable
class ParallelData(Protocol):
    """What the model asks of a datamodule."""

    @property
    def languages(self) -> tuple[str, str]: ...

    def learn_vocabulary(self) -> Vocabulary | None:
        """A vocabulary for the training split; None if there is no such split."""

    def largest_batches(self) -> list[Pairs]:
        """Batches that need as much memory as any in training."""
