"""Gettext's catalogues and templates. Only an empty `msgstr` is filled in."""

import itertools
from collections.abc import Iterator

import polib
import regex

from lightning_models.transformer.documents.formats.base import LINE_END, Entry, Part, Piece, Segment
from lightning_models.transformer.parallel.catalogues import parse_catalogue, plural_forms

_EMPTY = regex.compile(r'(?:(?<![^\r\n])msgstr(?:\[\d+\])?[ \t]*""(?:\s*"")*(?:\s*(?=msgstr\[))?)+')
# A line end or a wide space parts two texts, as in a program's help, unless a sentence is only wrapped there.
_LAYOUT = regex.compile(r"((?<![\p{L},])\s*\n\s*|\s*\n(?! *\p{Ll})\s*|(?<![.!?\s]) {2,}|\s*\t\s*|^\s+|\s+$)")
_WRAP = regex.compile(r"( *\n *)")


def _message(text: str) -> Iterator[str | Segment]:
    for number, part in enumerate(_LAYOUT.split(text)):
        if number % 2 or not part:
            yield polib.escape(part)
            continue
        lines = enumerate(_WRAP.split(part))
        pieces = [Piece("gap", polib.escape(x)) if n % 2 else Piece("text", x, x) for n, x in lines]
        yield Segment.of(polib.escape(part), pieces, polib.escape)


def parse_po(text: str) -> list[Part]:
    catalogue = parse_catalogue(LINE_END.split(text))
    singular, plural = plural_forms(catalogue)
    starts = [0, *(match.end() for match in LINE_END.finditer(text))]
    line_end = match[0] if (match := LINE_END.search(text)) else "\n"
    places = [*(starts[max(entry.linenum - 1, 0)] for entry in catalogue), len(text)]
    parts, done = list[Part](), 0
    for entry, (start, end) in zip(catalogue, itertools.pairwise(places), strict=True):
        is_open = entry.msgid and not (entry.obsolete or entry.msgstr or any(entry.msgstr_plural.values()))
        if not is_open or (empty := _EMPTY.search(text, start, end)) is None:
            continue
        filled: list[str | Segment] = [] if entry.msgid_plural else ['msgstr "', *_message(entry.msgid), '"']
        for form in sorted(entry.msgstr_plural):
            source = entry.msgid if form == singular != plural else entry.msgid_plural
            filled += [line_end * bool(filled), f'msgstr[{form}] "', *_message(source), '"']
        parts += [text[done : empty.start()], Entry(empty[0], filled)]
        done = empty.end()
    return [*parts, text[done:]]
