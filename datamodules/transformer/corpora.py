"""Parallel text in its three forms: two files, one file that holds both languages, and rows in memory."""

import hashlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lightning_models.files.cache import digest, file_digest
from lightning_models.files.tables import NO_OPTIONS, RowsInMemory
from lightning_models.transformer.parallel.lines import AlignedLines
from lightning_models.transformer.parallel.opening import open_pairs
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair, Pair
from lightning_models.transformer.parallel.tables import PairTable
from lightning_models.transformer.text.tokenizers import CONTINUES, WORD_START

_HEAD_LINES, _LEAST_MARKED = 200, 0.1


class Place(NamedTuple):
    folder: Path
    split: str


def looks_split(lines: Iterable[str]) -> bool:
    """Whether the first lines have the marks of BPE or sentencepiece."""
    head = [line.strip() for line in itertools.islice(lines, _HEAD_LINES) if line.strip()]
    marked = sum(bool(re.search(rf"^{WORD_START}|[^\s@]{CONTINUES} ", line)) for line in head)
    return marked > _LEAST_MARKED * len(head)


class Corpus(ABC):
    """Sentence pairs that can be read any number of times. Its attributes may be set until it is first read."""

    name: str
    files: Sequence[Path] = ()
    place: Place | None = None
    options = NO_OPTIONS
    is_reversed = False
    """Whether the sides are to be swapped, if nothing tells their languages."""
    pre_split = False
    """Whether the text is symbols of a dictionary, with spaces between them."""

    @abstractmethod
    def numbered(self) -> Iterator[NumberedPair]: ...

    def __iter__(self) -> Iterator[Pair]:
        return (row[1:] for row in self.numbered())

    def looks_split(self) -> bool:
        return looks_split(itertools.chain.from_iterable(self))

    @property
    @abstractmethod
    def digest(self) -> str:
        """Changes whenever the pairs do."""

    @property
    def _stated_encoding(self) -> list[str | None]:
        return [self.options.encoding] * (self.options.encoding not in (None, "utf-8"))


class TwoFiles(Corpus):
    def __init__(self, source: Path, target: Path, place: Place | None = None) -> None:
        self.files, self.place, self.name = (source, target), place, f"{source} and {target.name}"

    @cached_property
    def _lines(self) -> AlignedLines:
        return AlignedLines(self.files[0], self.files[1], self.options.encoding)

    @cached_property
    def digest(self) -> str:
        return digest(*map(file_digest, self.files), *self._stated_encoding)

    def looks_split(self) -> bool:
        return looks_split(self._lines.first_lines())

    def numbered(self) -> Iterator[NumberedPair]:
        return iter(self._lines)


class OneFile(Corpus):
    """A table or its shards, a translation memory, a gettext catalogue, or a zip from OPUS."""

    def __init__(self, files: Sequence[Path], languages: Languages) -> None:
        self.files, self.languages, path = files, languages, files[0]
        self.name = str(path) + f", with {len(files)} shards in all" * (len(files) > 1)
        self.place = Place(path.parent, path.name.rpartition(".")[0] or path.name)

    @cached_property
    def _pairs(self) -> Iterable[NumberedPair]:
        return open_pairs(self.files, self.languages, self.options, is_reversed=self.is_reversed)

    @cached_property
    def digest(self) -> str:
        stated = [*["reversed"] * self.is_reversed, *self._stated_encoding, *sorted(self.options.columns.items())]
        return digest(*map(file_digest, self.files), self.languages, *stated)

    def numbered(self) -> Iterator[NumberedPair]:
        """Without the blank rows that spreadsheets leave at the end."""
        blanks = list[NumberedPair]()
        for row in self._pairs:
            if not (row[1] or row[2]):
                blanks.append(row)
                continue
            yield from blanks
            blanks.clear()
            yield row


class InMemory(Corpus):
    def __init__(self, rows: Any, name: str, languages: Languages = ("source", "target")) -> None:
        self.name, self.languages, self._rows = name, languages, rows

    @cached_property
    def _pairs(self) -> PairTable:
        return PairTable(RowsInMemory(self._rows, self.name, self.options), self.languages)

    @cached_property
    def digest(self) -> str:
        checksum = hashlib.sha256()
        for pair in self:
            checksum.update(repr(pair).encode())
        return checksum.hexdigest()

    def numbered(self) -> Iterator[NumberedPair]:
        return iter(self._pairs)
