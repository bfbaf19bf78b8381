"""Cutting a line into sentences, and joining their translations."""

import itertools

import regex
import sentencex

from lightning_models.transformer.documents.spans import Span
from lightning_models.transformer.text.languages import language_of

_ENCLOSING = str.maketrans(dict.fromkeys("\"“”„«»‹›‘’'()[]「」『』", " "))
_PLAIN_BREAK = regex.compile(r"(?<=\p{STerm} )\p{Lu}|(?<=[。！？])\p{L}")
_MAY_BREAK = regex.compile(r"[\p{STerm}…;።།៕։].")
_WIDE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff01-\uff65]")
_BLOCK = regex.compile(r"</?(?:p|div|hr|li|[uo]l|t[dhr]|table|h[1-6]|title|option|blockquote)\b|\|", regex.IGNORECASE)
_LINE_BREAK = regex.compile(r"(?:<(?i:br)\b[^>]*+>|\\n) ?+(?!\p{Ll})")  # Before a small letter, a sentence goes on.
_QUOTE = regex.compile(r"[\"“”„«»「」]")


def _starts(text: str, language: str) -> set[int]:
    return set(itertools.accumulate(map(len, sentencex.segment(language, text))))


def sentence_ranges(text: str, spans: list[Span], language: str | None) -> list[tuple[int, int]]:
    """Where each sentence of `text`, whose spaces are single, starts and ends. No span is cut."""
    cuts = {span.end if span.text.startswith("</") else span.start for span in spans if _BLOCK.match(span.text)}
    cuts |= {span.start for span in spans if _LINE_BREAK.match(text, span.start)}
    if _MAY_BREAK.search(text):
        masked, code = list(text), language_of(language or "") or "en"
        for span in spans:  # A link's dots end nothing, and a sentence may end behind markup.
            length = span.end - span.start
            if span.kind != "number":
                masked[span.start : span.end] = " " * length if span.kind == "mark" else "X".ljust(length, "x")
        found = _starts(plain := "".join(masked), code)
        # The library keeps a quotation whole, however many sentences it has.
        found |= {cut for cut in _starts(plain.translate(_ENCLOSING), code) if _PLAIN_BREAK.match(plain, cut)}
        marks = {span.end: span for span in spans if span.kind == "mark"}
        cuts |= {_before_opening_marks(text, cut, marks) for cut in found}
    inside = {place for span in spans for place in range(span.start + 1, span.end)}
    places = sorted({0, len(text), *(cut for cut in cuts if cut < len(text) and cut not in inside)})
    ranges = [(start + (text[start] == " "), end - (text[end - 1] == " ")) for start, end in itertools.pairwise(places)]
    return [(start, end) for start, end in ranges if start < end]


def _before_opening_marks(text: str, cut: int, marks: dict[int, Span]) -> int:
    """Marks that touch the next sentence's first word belong to it."""
    while cut < len(text) and cut in marks and not marks[cut].text.startswith("</"):
        cut = marks[cut].start
    return cut


def lone_quote(sentence: str, spans: list[Span]) -> list[Span]:
    """A quotation mark at the sentence's start or end, whose partner is in another sentence."""
    places = [x.start() for x in _QUOTE.finditer(sentence) if not any(s.start <= x.start() < s.end for s in spans)]
    is_lone = len(places) == 1 and places[0] in (0, len(sentence) - 1)
    return [Span(places[0], places[0] + 1, "mark", sentence[places[0]])] if is_lone else []


def joined(sentences: list[str], were_spaced: list[bool]) -> str:
    """`were_spaced` tells for each sentence but the first whether a space stood before its source."""
    line = sentences[0]
    for sentence, was_spaced in zip(sentences[1:], were_spaced, strict=True):
        is_markup = line.endswith((">", "\\n")) or sentence.startswith(("<", "\\n"))
        needs_space = was_spaced if is_markup else not _WIDE.match(line[-1:])
        line += " " * (needs_space and bool(line and sentence)) + sentence
    return line
