"""Parallel text in its three forms: two files, one tab-separated file, and Python lists."""

import hashlib
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from lightning_models.core.reporting import say
from lightning_models.errors import InputError
from lightning_models.files.broken import report_broken
from lightning_models.files.cache import digest, file_digest
from lightning_models.files.text import MAX_LINE_LENGTH, LineEnds, read_lines
from lightning_models.transformer.documents.terms import column_order
from lightning_models.transformer.text.tokenizers import CONTINUES, WORD_START

Pair = tuple[str, str]
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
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
    """Sentence pairs that can be read any number of times."""

    name: str
    files: tuple[str, ...] = ()
    place: Place | None = None
    pre_split = False
    """Whether the text is symbols of a dictionary, with spaces between them."""

    @abstractmethod
    def __iter__(self) -> Iterator[Pair]: ...

    def _rows(self) -> Iterator[Pair]:
        """The pairs, perhaps with a header and quotes, but without a pass over them all first."""
        return iter(self)

    def looks_split(self) -> bool:
        return looks_split(itertools.chain.from_iterable(self._rows()))

    @property
    @abstractmethod
    def digest(self) -> str:
        """Changes whenever the pairs do."""


class TwoFiles(Corpus):
    def __init__(self, source: Path, target: Path, place: Place | None = None) -> None:
        self.source, self.target, self.place = source, target, place
        self.name, self.files = f"{source} and {target.name}", (str(source), str(target))

    @cached_property
    def digest(self) -> str:
        return digest(file_digest(self.source), file_digest(self.target))

    @cached_property
    def _returns_end_lines(self) -> bool:
        """Corpora have stray carriage returns inside sentences. The reading that holds is the one that pairs up."""
        source, target = LineEnds.of(self.source), LineEnds.of(self.target)
        if source.returns == target.returns:
            return True
        if (as_ends := source.fits(target)) != source.without_returns().fits(target.without_returns()):
            reading = "ending lines" if as_ends else "spaces"
            say(f"Taking the bare carriage returns in {self.name} as {reading}, since only then their lines pair up.")
            return as_ends
        returns = itertools.zip_longest(source.returns, target.returns, fillvalue=source.lines + target.lines)
        one, other = next(numbers for numbers in returns if numbers[0] != numbers[1])
        raise InputError(
            f"{self.source if one < other else self.target}, line {min(one, other)}: the carriage return after it may "
            f"end a line or be a stray in a sentence, and the lengths of {self.name} ({source.lines:,} and "
            f"{target.lines:,} lines) do not tell. Remove the strays, and save each file with one kind of line end."
        )

    def looks_split(self) -> bool:
        files = (read_lines(path, are_items=True) for path in (self.source, self.target))
        return looks_split(itertools.chain.from_iterable(zip(*files, strict=False)))

    def __iter__(self) -> Iterator[Pair]:
        read = partial(read_lines, are_items=True, returns_end_lines=self._returns_end_lines)
        lines = itertools.zip_longest(read(self.source), read(self.target))
        for paired, (source, target) in enumerate(lines):
            if source is not None and target is not None:
                yield source, target
                continue
            surplus = [bool((one or other or "").strip()) for one, other in itertools.chain([(source, target)], lines)]
            if any(surplus):  # Blank lines at the end of one file misalign nothing.
                short, long = (self.source, self.target) if source is None else (self.target, self.source)
                raise InputError(
                    f"{long} has {paired + len(surplus):,} lines but {short} has {paired:,}, so line {paired + 1:,} "
                    "has no partner. Line n of one file must translate line n of the other: find the missing lines."
                )


class TabSeparated(Corpus):
    """A source, a tab and a target on each line. A first line that names the two columns is understood."""

    def __init__(self, path: Path, languages: tuple[str, str], is_reversed: bool = False) -> None:
        """With `is_reversed`, the source is the second column, unless there is a header."""
        self.path, self.languages, self.is_reversed = path, languages, is_reversed
        self.files = (str(path),)
        self.name, self.place = str(path), Place(path.parent, path.name.rpartition(".")[0] or path.name)

    @cached_property
    def digest(self) -> str:
        return digest(file_digest(self.path), self.languages, *["reversed"] * self.is_reversed)

    def _rows(self) -> Iterator[Pair]:
        return table_rows(read_lines(self.path, are_items=True), self.path)

    @cached_property
    def _quotes_cells(self) -> bool:
        """Whether a spreadsheet wrote the file. Otherwise quotation marks are part of the text."""
        always, doubled = True, False
        for cell in itertools.chain.from_iterable(self._rows()):
            if '"' in cell and not _QUOTED.fullmatch(cell):
                return False
            always &= '"' in cell or not cell
            doubled |= '""' in cell[1:-1]
        return always or doubled

    def __iter__(self) -> Iterator[Pair]:
        rows = self._rows()
        if self._quotes_cells:
            rows = ((_unquoted(source), _unquoted(target)) for source, target in rows)
        yield from in_order(rows, self.languages, self.is_reversed)


def table_rows(lines: Iterable[str], name: object) -> Iterator[Pair]:
    for number, line in enumerate(lines, 1):
        cells = line.split("\t")
        if not line.strip():
            yield "", ""
        elif len(cells) < 2 or any(cell.strip() for cell in cells[2:]):
            report_broken(
                (str(name), number),
                f"{name}, line {number}: expected a source, one tab and a target, but found {len(cells) - 1} "
                "tabs. Keep just those two columns, with no tabs or line breaks inside a sentence.",
            )
            yield "", ""
        else:
            yield cells[0], cells[1]


def in_order(rows: Iterator[Pair], languages: tuple[str, str], is_reversed: bool = False) -> Iterator[Pair]:
    """Source first, and without the header."""
    for row in rows:  # Up to the first line with two cells, since a title may come before the header.
        if order := column_order(row, languages):
            is_reversed = order < 0
        else:
            yield (row[1], row[0]) if is_reversed else row
        if row[0].strip() and row[1].strip():
            break
    yield from ((source, target) for target, source in rows) if is_reversed else rows


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell


class InMemory(Corpus):
    def __init__(self, pairs: Iterable[Iterable[str]], name: str, pre_split: bool = False) -> None:
        self.name, self.pre_split = name, pre_split
        self.pairs: list[Pair] = []
        for number, pair in enumerate(pairs):
            sides = () if isinstance(pair, str | dict) or not isinstance(pair, Iterable) else tuple(pair)
            if len(sides) != 2 or not all(isinstance(side, str) and len(side) <= MAX_LINE_LENGTH for side in sides):
                raise InputError(
                    f"{name}[{number}] must be a source and a target: two strings of up to {MAX_LINE_LENGTH:,} "
                    "characters. To join two lists, use zip(sources, targets)."
                )
            self.pairs.append((sides[0], sides[1]))

    @cached_property
    def digest(self) -> str:
        checksum = hashlib.sha256()
        for pair in self.pairs:
            checksum.update(repr(pair).encode())
        return checksum.hexdigest()

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.pairs)
