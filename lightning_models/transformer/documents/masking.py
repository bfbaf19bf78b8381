"""A sentence with stand-ins in place of its spans, or without them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import regex

from lightning_models.files.characters import SPACED_LETTER
from lightning_models.transformer.documents.marks import Mark, is_separator
from lightning_models.transformer.documents.rule import Sentence
from lightning_models.transformer.documents.spans import Span

_PAIRS = ("''", '""', "`'", "‘’", "“”", "„“", "«»", "»«", "()", "[]")


@dataclass
class Masked:
    text: str = ""
    stand_ins: dict[Span, Span] = field(default_factory=dict)
    """For each span that has one."""
    terms: list[Span] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    """The spans that were taken out."""

    @classmethod
    def of(cls, sentence: Sentence, stand_ins: Mapping[Span, str]) -> Self:
        text, masked, done = sentence.text, cls(), 0
        for span in sorted([*sentence.spans, *sentence.terms]):
            start, end, is_term = span.start, span.end, span in sentence.terms
            if is_term or span in stand_ins:
                masked._add(text[done:start])
                last = masked.text[-1:]
                touches = regex.match(SPACED_LETTER, last) and (last.isdigit() or span.kind == "name") and not is_term
                first = len(masked.text) + bool(touches)
                masked.text += " " * bool(touches) + (text[start:end] if is_term else stand_ins[span])
                if is_term:
                    masked.terms.append(span._replace(start=first, end=len(masked.text)))
                else:
                    masked.stand_ins[span] = Span(
                        first, len(masked.text), "number" if stand_ins[span].isdecimal() else "name", stand_ins[span]
                    )
            else:
                is_enclosed = start > done and text[start - 1] + text[end : end + 1] in _PAIRS
                if is_enclosed and not any(other.start == end for other in (*sentence.spans, *sentence.terms)):
                    start, end = start - 1, end + 1  # Empty quotation marks would be lost, or be filled.
                masked._add(text[done:start])
                spaces = (text[start - 1 : start] == " ", text[end : end + 1] == " ")
                spaces = spaces if span.kind == "mark" else (True, True)
                masked.marks.append(Mark(len(masked.text), text[start:end], *spaces))
                masked._add(" " * is_separator(span.text))
            done = end
        masked._add(text[done:])
        masked.text = masked.text.rstrip()
        return masked

    def _add(self, text: str) -> None:
        """Without the space that a mark has left over."""
        if self.text[-1:] in " " and text.startswith(" "):
            text = text[1:]
        elif self.marks and self.marks[-1].place == len(self.text) and text[:1] in tuple(".,"):
            self.text = self.text.removesuffix(" ")
            self.marks = [mark._replace(place=min(mark.place, len(self.text))) for mark in self.marks]
        self.text += text

    def as_sentence(self, original: Sentence) -> Sentence:
        return replace(original, text=self.text, spans=[*self.stand_ins.values()], terms=self.terms)
