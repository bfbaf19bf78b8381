"""Training on several corpora at once."""

import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_models.core.settings import check_range, with_changes
from lightning_models.datamodules.base import absolute
from lightning_models.datamodules.transformer.batching import Joined, Sentences, TokenBatches
from lightning_models.errors import InputError
from lightning_models.transformer.text.directions import NO_TAG, Direction
from lightning_models.transformer.text.vocabulary import Vocabulary

Encoded = tuple[Sentences, Sentences, NDArray[np.bool_]]
"""A corpus's sources, its targets, and which pairs among them are not to be trained on."""


@dataclass(frozen=True)
class TrainingCorpus:
    """One of several corpora.

    Args:
        path: A file of pairs, the common start of two files' paths, or a folder with a `train` split.
        weight: Its share of the pairs that are drawn, against the others' weights. Null means 1 if another has one.
        tag: A word that goes before each of its sources, as a single token.
        source_lang: If it is not the datamodule's.
        target_lang: Likewise.
        val_path: A validation set of its own, with the same languages and tag.
        name: For that set's scores. Null means the tag, or else the languages or the file's name.
    """

    path: str
    weight: float | None = None
    tag: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None
    val_path: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        check_range(self, "weight", low=1e-9)
        if self.tag is not None and (not isinstance(self.tag, str) or len(self.tag.split()) != 1 or self.tag == NO_TAG):
            raise InputError(f"The tag of {self.path} must be one word other than {NO_TAG!r}, and not {self.tag!r}.")


def checked(entries: Sequence[Any], temperature: float) -> list[TrainingCorpus]:
    """From paths, dicts or `TrainingCorpus` objects, with absolute paths."""
    corpora = []
    for entry in [entries] if isinstance(entries, str | os.PathLike | Mapping) else entries:
        corpus = with_changes(TrainingCorpus(""), {"path": entry} if isinstance(entry, str | os.PathLike) else entry)
        if not isinstance(corpus, TrainingCorpus) or not corpus.path:
            raise InputError(f"A corpus needs a path, as in {{path: news.tsv, weight: 2}}, but one is {entry!r:.200}.")
        val_path = corpus.val_path and str(absolute(corpus.val_path))
        corpora.append(replace(corpus, path=str(absolute(corpus.path)), val_path=val_path))
    check_range(SimpleNamespace(temperature=temperature), "temperature", low=0.1)
    if temperature != 1 and (len(corpora) < 2 or weights(corpora)):
        raise InputError("temperature sets the shares of several corpora that have no weights. Leave one of them out.")
    return corpora


def weights(corpora: Sequence[TrainingCorpus]) -> list[float] | None:
    return [corpus.weight or 1.0 for corpus in corpora] if any(corpus.weight for corpus in corpora) else None


def name_of(corpus: TrainingCorpus, direction: Direction, is_usual: bool, taken: Collection[str]) -> str:
    """For its validation set's scores."""
    place = Path(corpus.path).name.partition(".")[0] if is_usual else f"{direction.source_lang}-{direction.target_lang}"
    name = re.sub(r"[^\w-]+", "_", corpus.name or corpus.tag or place).strip("_") or "corpus"
    if name in taken:
        raise InputError(f"Two validation sets are called {name}. Give the corpus {corpus.path} a `name` of its own.")
    return name


def check_distinct(directions: Sequence[Direction], vocabularies: Sequence[Vocabulary]) -> None:
    """Refuse two target languages that the model could not tell apart."""
    seen: dict[tuple[object, ...], Direction] = {}
    for direction, vocabulary in zip(directions, vocabularies, strict=True):
        other = seen.setdefault((direction.source_lang, str(vocabulary.starts)), direction)
        if other.target_lang != direction.target_lang:
            raise InputError(f"Nothing tells the model whether {other} or {direction} is meant. Give each a tag.")


class MixedBatches(TokenBatches):
    """An epoch has as many pairs as all corpora together, in the given shares, and a batch mixes the corpora.

    A corpus comes whole as often as its share allows. The rest is drawn anew each epoch, one pair from each of equal
    stretches of the corpus in order of length. That bounds every draw's length, so the number of batches is constant.
    """

    def __init__(
        self, corpora: Sequence[Encoded], weights: Sequence[float] | None, temperature: float, **limits: Any
    ) -> None:
        sources, targets = Joined([one[0] for one in corpora]), Joined([one[1] for one in corpora])
        super().__init__(sources, targets, is_left_out=np.concatenate([one[2] for one in corpora]), **limits)
        self._ranges = list(itertools.pairwise(self.kept.searchsorted(sources.firsts).tolist()))
        self.sizes = [end - start for start, end in self._ranges]
        self.counts = self.sizes
        """How many pairs each corpus gives in an epoch."""
        if all(self.sizes):
            shares = np.array(weights or (np.array(self.sizes) / max(self.sizes)) ** (1 / temperature))
            self.counts = [max(round(share), 1) for share in (shares / shares.sum() * len(self.kept)).tolist()]
            self._cut(np.concatenate([self._keys[places] for places in self._places(None)]))

    def _places(self, random: np.random.Generator | None) -> list[NDArray[np.int64]]:
        """Without `random`, the longest pairs that can be drawn."""
        places = []
        for (start, end), count in zip(self._ranges, self.counts, strict=True):
            size = end - start
            places += [np.arange(start, end)] * (count // size)
            if rest := count % size:
                order = start + (np.arange(size) if random is None else random.permutation(size))
                order = order[self._keys[order].argsort(kind="stable")]  # Longest first.
                offsets = 0 if random is None else random.integers(size, size=rest)
                places.append(order[(np.arange(rest) * size + offsets) // rest])
        return places

    def _draw(self, random: np.random.Generator) -> NDArray[np.int64]:
        return random.permutation(np.concatenate(self._places(random)))
