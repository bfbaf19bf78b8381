"""A glossary: source terms, and what must stand for them in a translation."""

import csv
import itertools
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import regex

from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.files.characters import SPACED_LETTER, as_it_looks
from lightning_models.files.text import read_lines
from lightning_models.transformer.documents.spans import Span
from lightning_models.transformer.text.languages import names_language

Terms = Mapping[str, str] | str | os.PathLike[str]
_COLUMN_NAMES = [("source", "target"), ("src", "tgt"), ("src", "trg"), ("term", "translation")]
_MOST_TERMS, _LONGEST_TERM = 200_000, 500
_TITLE_ROWS, _MOST_COLUMNS = 5, 30
_EDGE = rf"(?!(?<={SPACED_LETTER})(?={SPACED_LETTER}))"
_FIRST_WORD = regex.compile(r"\w")


def column_order(names: tuple[str, str], languages: tuple[str, str]) -> int:
    """1 if these two cells are a header with the source first, -1 if with the target first, and otherwise 0."""
    for order in (1, -1):
        cells = names[::order]
        is_named = tuple(cell.strip().lower() for cell in cells) in _COLUMN_NAMES
        if is_named or all(names_language(*pair, languages) for pair in zip(cells, languages, strict=True)):
            return order
    return 0


def _find_header(rows: list[list[str]], languages: tuple[str, str]) -> tuple[int, tuple[int, int]] | None:
    """Its row, and the source's and the target's column."""
    for row, cells in enumerate(rows[:_TITLE_ROWS]):
        for source, target in itertools.permutations(range(min(len(cells), _MOST_COLUMNS)), 2):
            if cells[source] and column_order((cells[source], cells[target]), languages) > 0:
                return row, (source, target)
    return None


def read_glossary(path: Path, languages: tuple[str, str]) -> list[tuple[str, str]]:
    """Two columns between tabs, semicolons or commas. A header, perhaps under a title, may pick them from more."""
    lines = {n: line for n, line in enumerate(read_lines(path), 1) if line.strip("\t;, ") and line[:2] != "# "}
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in lines.values()))
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    rows = [[*map(as_it_looks, next(reader([line])))] for line in lines.values()]
    header = _find_header(rows, languages)
    filled = sorted({column for cells in rows for column, cell in enumerate(cells) if cell})
    first, columns = (header[0] + 1, header[1]) if header else (0, [*filled, 0, 1][:2])
    pairs = []
    for number, cells in list(zip(lines, rows, strict=True))[first:]:
        source, target = (cells[column] if column < len(cells) else "" for column in columns)
        if not (source and target) or (not header and sum(map(bool, cells)) != 2):
            raise InputError(
                f"{path}, line {number}: expected a term and its translation, parted by a tab, a semicolon or a comma. "
                f"If there are more columns, head those two with {languages[0]} and {languages[1]}."
            )
        pairs.append((source, target))
    if not pairs:
        raise InputError(f"{path} holds no terms. Give a term and its translation on each line.")
    return pairs


class Glossary:
    """A term in lower case matches in any case, and one with capitals only as written. The longest match wins."""

    def __init__(self, pairs: Iterable[tuple[str, str]], name: object) -> None:
        self._targets: dict[str, str] = {}
        for pair in pairs:
            if not all(isinstance(side, str) and 0 < len(as_it_looks(side)) <= _LONGEST_TERM for side in pair):
                raise InputError(f"{name}: {pair!r:.200} is not two texts of 1 to {_LONGEST_TERM} characters. Mend it.")
            source, target = map(as_it_looks, pair)
            if self._targets.setdefault(source, target) != target:
                raise InputError(f"{name} gives {source!r} as {self._targets[source]!r} and as {target!r}. Keep one.")
            if len(self._targets) > _MOST_TERMS:
                raise InputError(f"{name} has over {_MOST_TERMS:,} terms. Keep those that the text needs.")
        self._lengths = sorted({*map(len, self._targets)}, reverse=True)

    @classmethod
    def of(cls, terms: Terms, languages: tuple[str | None, str | None]) -> "Glossary":
        if isinstance(terms, Mapping):
            return cls(terms.items(), "terms")
        if not isinstance(terms, str | os.PathLike):
            raise InputError("terms takes a dict such as {'dog': 'Hund'}, a list of them, or a glossary file's path.")
        return cls(read_glossary(local_path(terms), (languages[0] or "source", languages[1] or "target")), terms)

    def find(self, text: str, spans: list[Span]) -> list[Span]:
        """The terms that stand in `text` as whole words, and cut none of its `spans`."""
        inside = {place for span in spans for place in range(span.start + 1, span.end)}
        edges = {match.start() for match in regex.finditer(_EDGE, text)} - inside
        found: list[Span] = []
        for start in sorted(edges):
            if found and start < found[-1].end:
                continue
            for end in (start + length for length in self._lengths if start + length in edges):
                written = text[start:end]
                if target := self._targets.get(written) or self._targets.get(written.lower()):
                    if written not in self._targets and written[0].isupper() and not _FIRST_WORD.search(text, 0, start):
                        target = target[0].upper() + target[1:] if target.split()[0].islower() else target
                    found.append(Span(start, end, "name", target))
                    break
        return found
