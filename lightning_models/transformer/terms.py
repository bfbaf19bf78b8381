"""A glossary: source terms, and what must stand for them in a translation."""

import csv
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import regex

from lightning_models.errors import InputError
from lightning_models.storage.text import read_lines
from lightning_models.text import SPACED_LETTER, as_it_looks, names_language
from lightning_models.transformer.spans import Span

Terms = Mapping[str, str] | str | os.PathLike[str]
_COLUMN_NAMES = [("source", "target"), ("src", "tgt"), ("src", "trg"), ("term", "translation")]
_MOST_TERMS, _LONGEST_TERM = 200_000, 500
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


def read_glossary(path: Path, languages: tuple[str, str]) -> list[tuple[str, str]]:
    """Two columns, parted by tabs, semicolons or commas, perhaps under a title and a header."""
    numbered = [(n, line) for n, line in enumerate(read_lines(path), 1) if line.strip("\t;, ") and line[:2] != "# "]
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for _, line in numbered))
    rows = []
    for number, line in numbered:
        cells = next(csv.reader([line.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True))
        rows.append((number, [text for cell in cells if (text := as_it_looks(cell))]))
    first = next((place for place, (_, cells) in enumerate(rows) if len(cells) == 2), 0)
    order = column_order((rows[first][1][0], rows[first][1][1]), languages) if rows and len(rows[first][1]) == 2 else 0
    pairs = []
    for number, cells in rows[first + 1 if order else 0 :]:
        if len(cells) != 2:
            raise InputError(
                f"{path}, line {number}: expected a term and its translation, but found {len(cells)} cells. Keep just "
                "those two columns, parted by a tab, a semicolon or a comma."
            )
        pairs.append((cells[0], cells[1]) if order >= 0 else (cells[1], cells[0]))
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
        return cls(read_glossary(Path(terms).expanduser(), (languages[0] or "source", languages[1] or "target")), terms)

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
