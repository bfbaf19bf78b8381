"""From lines as people write them to sentences for the model, and back to lines."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lightning_models.files.characters import as_it_looks
from lightning_models.transformer.documents.alignment import Alignment
from lightning_models.transformer.documents.casing import Recased, Recaser, in_capitals
from lightning_models.transformer.documents.protection import Documents, Protector
from lightning_models.transformer.documents.rule import Sentence, audit
from lightning_models.transformer.documents.sentences import joined, lone_quote, sentence_ranges
from lightning_models.transformer.documents.spans import Span, find_spans
from lightning_models.transformer.documents.terms import Glossary
from lightning_models.transformer.search.searcher import Searcher, Translation, best_combinations
from lightning_models.transformer.text.directions import Direction


@dataclass
class Line:
    text: str
    prefix: list[int]
    glossary: Glossary | None


@dataclass
class DocumentTranslator:
    searcher: Searcher
    settings: Documents
    direction: Direction

    def translate(self, lines: Sequence[Line]) -> list[list[Translation]]:
        """An n-best list for each line."""
        cut = [self._sentences(line) for line in lines]
        written = [sentence for own, _ in cut for sentence in own]
        recase = Recaser(self.searcher.vocabulary, self.direction.source_lang, self.settings.protect_spans)
        cases = [recase(sentence) if self.settings.normalize_case else Recased(sentence) for sentence in written]
        ordinary = [case.sentence for case in cases]
        results = map(self._in_own_case, written, cases, *Protector(self.searcher, self.settings).translate(ordinary))
        return [
            self._as_line(line, own, [next(results) for _ in own], x) for line, (own, x) in zip(lines, cut, strict=True)
        ]

    def _as_line(
        self, line: Line, sentences: list[Sentence], lists: list[list[Translation]], were_spaced: list[bool]
    ) -> list[Translation]:
        """With its indentation. A line that the model leaves as it is keeps all its own characters."""
        if not sentences:
            return [Translation("")]
        join, text = partial(joined, were_spaced=were_spaced), line.text.strip()
        indent = line.text[: len(line.text) - len(line.text.lstrip(" \t"))]
        unchanged = join([sentence.text for sentence in sentences]) if len(text.splitlines()) == 1 else None
        found = lists[0] if len(lists) == 1 else best_combinations(lists, self.searcher.search.nbest, join)
        if not indent and all(one.text != unchanged for one in found):
            return found
        return [replace(one, text=indent + (text if one.text == unchanged else one.text)) for one in found]

    def _sentences(self, line: Line) -> tuple[list[Sentence], list[bool]]:
        """A line with a prefix stays as it is, since that may reach anywhere."""
        text, settings = as_it_looks(line.text), self.settings
        spans = find_spans(text) if settings.protect_spans or settings.split_sentences else []
        is_split = settings.split_sentences and not line.prefix
        ranges = sentence_ranges(text, spans, self.direction.source_lang) if is_split else [(0, len(text))]
        sentences = []
        for start, end in ranges if text else ():
            own = _within(spans, start, end) if settings.protect_spans and not line.prefix else []
            own = sorted(own + lone_quote(text[start:end], own)) if ranges[1:] and settings.protect_spans else own
            terms = line.glossary.find(text[start:end], own) if line.glossary else []
            # A term such as "Windows 11" brings its own number.
            own = [span for span in own if not any(term.start <= span.start < term.end for term in terms)]
            sentences.append(Sentence(text[start:end], own, terms, line.prefix))
        return sentences, [text[start - 1] == " " for start, _ in ranges[1:]]

    def _in_own_case(
        self, written: Sentence, case: Recased, sentence: Sentence, translations: list[Translation]
    ) -> list[Translation]:
        """Capitals come back, though not inside a span. Title case is a habit of the source language alone."""

        def cased(text: str) -> str:
            if text == sentence.text:
                return written.text
            if not (case.is_all_capitals or case.shouted):
                return text
            places = audit(sentence, text, self.settings.localize_numbers).places
            kept = sorted(place for span, place in places.items() if span in sentence.spans)
            if case.is_all_capitals:
                parts = [*zip([0, *(end for _, end in kept)], [*(start for start, _ in kept), len(text)], strict=True)]
            else:
                alignment = Alignment(self.searcher, sentence.text, text)
                parts = sorted({*filter(None, (alignment.counterpart(place, 1, kept) for place in case.shouted))})
            for start, end in reversed(parts):
                text = text[:start] + in_capitals(text[start:end], self.direction.target_lang) + text[end:]
            return text

        return [one if (text := cased(one.text)) == one.text else replace(one, text=text) for one in translations]


def _within(spans: list[Span], start: int, end: int) -> list[Span]:
    first, last = (bisect.bisect_left(spans, place, key=lambda span: span.start) for place in (start, end))
    return [span._replace(start=span.start - start, end=span.end - start) for span in spans[first:last]]
