"""A glossary: source terms, and what must stand for them in a translation."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import regex

from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.files.characters import SPACED_LETTER, as_it_looks
from lightning_models.files.tables import TableOptions
from lightning_models.transformer.documents.spans import Span
from lightning_models.transformer.parallel.opening import open_pairs
from lightning_models.transformer.parallel.pairs import Languages, Pair
from lightning_models.transformer.parallel.tables import PairTable

Terms = Mapping[str, str] | str | os.PathLike[str]
_MOST_TERMS, _LONGEST_TERM = 200_000, 500
_EDGE = rf"(?!(?<={SPACED_LETTER})(?={SPACED_LETTER}))"
_FIRST_WORD = regex.compile(r"\w")


def read_glossary(path: Path, languages: Languages, encoding: str | None = None) -> list[Pair]:
    """Any file of pairs. A term without a translation is a mistake in two columns, but usual among many languages."""
    rows, pairs = open_pairs([path], languages, TableOptions(encoding), has_comments=True), []
    is_bilingual = isinstance(rows, PairTable) and len(rows.layout.header) <= 2
    for number, *sides in rows:
        source, target = map(as_it_looks, sides)
        if source and target:
            pairs.append((source, target))
        elif is_bilingual and (source or target):
            raise InputError(
                f"{path}, line {number}: expected a term and its translation. Add the other, or remove it."
            )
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
    def of(cls, terms: Terms, languages: tuple[str | None, str | None], encoding: str | None = None) -> "Glossary":
        if isinstance(terms, Mapping):
            return cls(terms.items(), "terms")
        if not isinstance(terms, str | os.PathLike):
            raise InputError("terms takes a dict such as {'dog': 'Hund'}, a list of them, or a glossary file's path.")
        named = languages[0] or "source", languages[1] or "target"
        return cls(read_glossary(local_path(terms), named, encoding), terms)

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
