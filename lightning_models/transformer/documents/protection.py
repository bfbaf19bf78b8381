"""Translating sentences so that their spans come through and their terms appear, with any model.

Each step is taken only where the one before has failed:
1. The sentence is translated as it is.
2. It is translated without its marks, and with a short stand-in for each other span.
3. A constrained search must write the terms and stand-ins. Its result counts if they took the place of the model's own
   words for them: one that finds a term unlikely would write its own word, and add the term at the end.
4. In the result of step 2, the model's own words are replaced.
Marks then go back in where the words' alignment puts them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import regex

from lightning_models.errors import InputError
from lightning_models.files.characters import SPACED_LETTER, UNSPACED
from lightning_models.transformer.documents.alignment import Alignment, Range
from lightning_models.transformer.documents.marks import Mark, is_separator, mark_edits
from lightning_models.transformer.documents.spans import Kind, Span, count_whole, find_spans, has_words, whole
from lightning_models.transformer.search.constraints import Phrase
from lightning_models.transformer.search.searcher import Searcher, Translation
from lightning_models.transformer.text.tokenizers import WORD_START
from lightning_models.transformer.text.vocabulary import UNK

_STAND_INS: dict[Kind, list[str]] = {"number": [*map(str, range(2, 100))], "name": list("XYZKQWVBRT")}
_MOST_PHRASES = 24  # Beyond this the search is slow, and finds little.
_MOST_STAND_INS = 100
_SENTENCE_END, _DIGITS = regex.compile(r"\p{STerm}"), regex.compile(r"\d+")
_SPELT, _CLEAR_NATS = [*map(str, range(13))], 1.0


@dataclass(frozen=True)
class Documents:
    """How `translate` and `predict` treat text. Scoring keeps lines whole, and protects nothing.

    Args:
        split_sentences: Translate a line sentence by sentence.
        protect_spans: Keep numbers, links, placeholders, markup and emoji unchanged, and copy a line without words.
        spell_numbers: A number up to 12 may become a word, where the model shows that the word means that number.
        localize_numbers: A number may get other separators and spaces, as long as its digits stay.
    """

    split_sentences: bool = True
    protect_spans: bool = True
    spell_numbers: bool = True
    localize_numbers: bool = False

    def __post_init__(self) -> None:
        if self.split_sentences not in (True, False):
            raise InputError(f"split_sentences is true or false, and not {self.split_sentences!r}.")


@dataclass
class Sentence:
    """Places count from the start of `text`, whose spaces are single."""

    text: str
    spans: list[Span] = field(default_factory=list)
    terms: list[Span] = field(default_factory=list)
    prefix: list[int] = field(default_factory=list)

    def is_kept_in(self, translation: str) -> bool:
        if self.spans and _marks_in(translation) != _marks_in(self.text):
            return False
        spans, terms = {span.text for span in self.spans}, Counter(term.text for term in self.terms)
        has_spans = all(count_whole(text, translation) == max(count_whole(text, self.text), 1) for text in spans)
        return has_spans and all(count_whole(text, translation) >= count for text, count in terms.items())


def _marks_in(text: str) -> list[str]:
    return [span.text for span in find_spans(text) if span.kind == "mark"]


class _Wanted(NamedTuple):
    """What the model is to write for a part of its source, and what that becomes."""

    source: Range
    written: str
    final: str
    is_term: bool


@dataclass
class _Prepared:
    """A sentence as the model gets it in step 2."""

    source: str = ""
    marks: list[Mark] = field(default_factory=list)
    wanted: list[_Wanted] = field(default_factory=list)

    @classmethod
    def of(cls, sentence: Sentence, stand_ins: dict[Span, str]) -> "_Prepared":
        """A span without a stand-in is taken out, like a mark."""
        text, prepared, done = sentence.text, cls(), 0
        for span in sorted([*sentence.spans, *sentence.terms]):
            prepared._add(text[done : span.start])
            done, is_term, source = span.end, span in sentence.terms, prepared.source
            if is_term or span in stand_ins:
                touches = regex.match(SPACED_LETTER, source[-1:]) and (source[-1].isdigit() or span.kind == "name")
                source += " " * bool(touches and not is_term)
                prepared.source = source + (text[span.start : span.end] if is_term else stand_ins[span])
                place = len(source), len(prepared.source)
                prepared.wanted.append(_Wanted(place, stand_ins.get(span, span.text), span.text, is_term))
            else:
                spaces = (text[span.start - 1 : span.start] == " ", text[span.end : span.end + 1] == " ")
                prepared.marks.append(Mark(len(source), span.text, *(spaces if span.kind == "mark" else (True, True))))
                prepared._add(" " * is_separator(span.text))
        prepared._add(text[done:])
        prepared.source = prepared.source.rstrip()
        return prepared

    def _add(self, text: str) -> None:
        """Without the space that a mark has left over."""
        if self.source[-1:] in " " and text.startswith(" "):
            text = text[1:]
        elif self.marks and self.marks[-1].place == len(self.source) and text[:1] in tuple(".,"):
            self.source = self.source.removesuffix(" ")
            self.marks = [mark._replace(place=min(mark.place, len(self.source))) for mark in self.marks]
        self.source += text

    def places_in(self, text: str) -> list[Range | None]:
        """Where each of `wanted` is written."""
        found = {one.written: whole(one.written).finditer(text) for one in self.wanted}
        return [match.span() if (match := next(found[one.written], None)) else None for one in self.wanted]


class Protector:
    def __init__(self, searcher: Searcher, settings: Documents) -> None:
        self.searcher, self.vocabulary, self.settings = searcher, searcher.vocabulary.starting(), settings

    def translate(self, sentences: Sequence[Sentence]) -> list[list[Translation]]:
        """An n-best list for each sentence, in which every span and term is there."""
        found: dict[int, list[Translation]] = {}
        for number, sentence in enumerate(sentences):
            has_work = sentence.prefix or sentence.terms or has_words(sentence.text, sentence.spans)
            if self.settings.protect_spans and not has_work:
                found[number] = [Translation(sentence.text)]
        left = {number: sentence for number, sentence in enumerate(sentences) if number not in found}
        found |= self._plainly({number: sentence.text for number, sentence in left.items()}, sentences)
        prepared = {
            number: self._prepare(sentence)
            for number, sentence in left.items()
            if (sentence.spans or sentence.terms) and not all(self._stands(sentence, one.text) for one in found[number])
        }
        found |= self._plainly({n: one.source for n, one in prepared.items() if one.source != left[n].text}, sentences)
        found |= self._constrained(prepared, found, sentences)
        found |= {number: [self._restored(one, x) for x in found[number]] for number, one in prepared.items()}
        return [found[number] for number in range(len(sentences))]

    def _stands(self, sentence: Sentence, translation: str) -> bool:
        settings, digits = self.settings, Counter(_DIGITS.findall(translation))
        lost = [span for span in sentence.spans if span.kind == "number" and not count_whole(span.text, translation)]
        words = [span for span in lost if settings.spell_numbers and span.text in _SPELT]
        local = [
            x for x in lost if settings.localize_numbers and Counter() < Counter(_DIGITS.findall(x.text)) <= digits
        ]
        rest = replace(sentence, spans=[span for span in sentence.spans if span not in words + local])
        return rest.is_kept_in(translation) and all(self._is_spelt(sentence.text, span, translation) for span in words)

    def _is_spelt(self, source: str, number: Span, translation: str) -> bool:
        """Whether this number explains the translation better than any other would."""
        others = (source[: number.start] + other + source[number.end :] for other in _SPELT if other != number.text)
        sources = self.searcher.encode([source, *others])
        targets = self.searcher.vocabulary.encode([translation], "target") * len(sources)
        own, *rivals = map(sum, self.searcher.token_scores(sources, targets))
        return own > max(rivals) + _CLEAR_NATS

    def _plainly(self, sources: dict[int, str], sentences: Sequence[Sentence]) -> dict[int, list[Translation]]:
        if not sources:
            return {}
        ids, prefixes = self.searcher.encode([*sources.values()]), [sentences[number].prefix for number in sources]
        return dict(zip(sources, self.searcher.translate(ids, prefixes), strict=True))

    def _prepare(self, sentence: Sentence) -> _Prepared:
        spans = [span for span in sentence.spans if span.kind != "mark"]
        kept = " ".join([_Prepared.of(sentence, {}).source, *(term.text for term in sentence.terms)])
        chosen: dict[Span, str] = {}
        for span in spans[:_MOST_STAND_INS]:
            own = [span.text] if span.text in ("0", "1") else []  # The others would make a plural of it.
            candidates = (x for x in (*own, *self._stand_ins[span.kind]) if x not in chosen.values())
            if short := next((x for x in candidates if not count_whole(x, kept)), None):
                chosen[span] = short
        return _Prepared.of(sentence, chosen)

    def _constrained(
        self, prepared: dict[int, _Prepared], plain: dict[int, list[Translation]], sentences: Sequence[Sentence]
    ) -> dict[int, list[Translation]]:
        rivals: dict[int, list[str]] = {}
        for number, one in prepared.items() if not self.searcher.search.sampling else ():
            text = plain[number][0].text
            is_feasible = len(one.wanted) <= _MOST_PHRASES and all(self._can_spell(x.written) for x in one.wanted)
            if is_feasible and None in (places := one.places_in(text)):
                own = self._own_words(one, Alignment(self.searcher, one.source, text), places)
                if any(one.wanted[index].is_term or place is None for index, place in own.items()):
                    rivals[number] = [text[slice(*place)] for place in own.values() if place]
        if not rivals:
            return {}
        sources = self.searcher.encode([prepared[number].source for number in rivals])
        phrases = [[self._phrase(one.written) for one in prepared[number].wanted] for number in rivals]
        lists = self.searcher.translate_with(sources, [sentences[number].prefix for number in rivals], phrases)

        def is_natural(number: int, text: str) -> bool:
            before, wanted = plain[number][0].text, "".join(one.written for one in prepared[number].wanted)
            goes_on = len(_SENTENCE_END.findall(text)) > max(len(_SENTENCE_END.findall(before + wanted)), 1)
            has_rival = any(count_whole(rival, text) >= count_whole(rival, before) for rival in rivals[number])
            return not (goes_on or has_rival or None in prepared[number].places_in(text))

        return {n: found for n, found in zip(rivals, lists, strict=True) if found and is_natural(n, found[0].text)}

    @staticmethod
    def _own_words(prepared: _Prepared, alignment: Alignment, places: list[Range | None]) -> dict[int, Range | None]:
        """For each of `wanted` that is not written: what the model wrote instead, if anything."""
        taken, own = [place for place in places if place], {}
        for index, one in enumerate(prepared.wanted):
            if places[index] is None:
                own[index] = place = alignment.counterpart(one.source, len(one.written.split()), taken)
                taken += [place] if place else []
        return own

    def _restored(self, prepared: _Prepared, translation: Translation) -> Translation:
        text, marks = translation.text, list(prepared.marks)
        alignment, places = Alignment(self.searcher, prepared.source, text), prepared.places_in(text)
        own, edits = self._own_words(prepared, alignment, places), []
        for index, one in enumerate(prepared.wanted):
            if place := places[index] or own[index]:
                edits += [(*place, one.final)] if text[slice(*place)] != one.final else []
            else:
                marks.append(Mark(one.source[0], one.final, True, True))
            if not one.is_term:  # A stand-in that came twice.
                repeats = list(whole(one.written).finditer(text))[1:]
                edits += [(*match.span(), "") for match in repeats]
        edits += mark_edits(
            alignment, sorted(marks, key=lambda mark: mark.place), [*filter(None, (*places, *own.values()))]
        )
        for start, end, new in sorted(edits, key=lambda edit: edit[:2], reverse=True):
            text = text[:start] + new + text[end:]
        return replace(translation, text=" ".join(filter(None, text.split(" "))))

    def _can_spell(self, text: str) -> bool:
        (ids,) = self.vocabulary.encode([text], "target")
        return UNK not in ids and self.vocabulary.decode(ids) == text

    def _phrase(self, text: str) -> Phrase:
        ids = self.vocabulary.encode([text], "target")[0][:-1]
        first = self.vocabulary.target_symbols[ids[0]]
        if regex.match(f"[{UNSPACED}]", text) and first.startswith(WORD_START):  # No space is to come before it.
            ids[:1] = [self.vocabulary.all_ids["target"].get(first[1:], ids[0])] if first[1:] else []
        return tuple(ids)

    @cached_property
    def _stand_ins(self) -> dict[Kind, list[str]]:
        """Those that the model can read, the shortest in tokens first."""
        usable = {}
        for kind, candidates in _STAND_INS.items():
            read = zip(self.vocabulary.encode(candidates, "source"), candidates, strict=True)
            usable[kind] = [short for ids, short in sorted(read, key=lambda pair: len(pair[0])) if UNK not in ids]
        return usable
