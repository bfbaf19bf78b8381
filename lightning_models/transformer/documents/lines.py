"""From lines as people write them to sentences for the model, and back to lines."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from lightning_models.files.characters import as_it_looks
from lightning_models.transformer.documents.protection import Documents, Protector, Sentence
from lightning_models.transformer.documents.sentences import joined, lone_quote, sentence_ranges
from lightning_models.transformer.documents.spans import Span, find_spans, has_words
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
        sentences = [sentence for own, _ in cut for sentence in own]
        results = iter(Protector(self.searcher, self.settings).translate(sentences))
        count = self.searcher.search.nbest
        return [
            best_combinations([next(results) for _ in own], count, partial(joined, were_spaced=were_spaced))
            if own
            else [Translation(line.text.strip() if as_it_looks(line.text) else "")]
            for line, (own, were_spaced) in zip(lines, cut, strict=True)
        ]

    def _sentences(self, line: Line) -> tuple[list[Sentence], list[bool]]:
        """None, if the line is to be copied. A line with a prefix stays as it is, since that may reach anywhere."""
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
        has_work = any(one.terms or one.prefix or has_words(one.text, one.spans) for one in sentences)
        if settings.protect_spans and not has_work and len(line.text.splitlines()) < 2:
            return [], []
        return sentences, [text[start - 1] == " " for start, _ in ranges[1:]]


def _within(spans: list[Span], start: int, end: int) -> list[Span]:
    first, last = (bisect.bisect_left(spans, place, key=lambda span: span.start) for place in (start, end))
    return [span._replace(start=span.start - start, end=span.end - start) for span in spans[first:last]]
