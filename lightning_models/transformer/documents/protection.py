"""Translating sentences with any model so that the rule of `rule.py` holds.

The model gets less of a sentence's spans in each round, until one of its translations keeps the rule:
1. It gets the sentence as it is.
2. Marks are taken out, and each other span has a short stand-in.
3. Where a stand-in did not come through, or left another trace, a letter gives way to a digit, and a digit to nothing.
4. All spans are taken out. What then breaks the rule is mended.
What was taken out goes back in where the words' alignment puts it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import regex

from lightning_models.errors import InputError
from lightning_models.files.characters import SPACED_LETTER
from lightning_models.transformer.documents.alignment import Alignment
from lightning_models.transformer.documents.marks import edited, mark_edits
from lightning_models.transformer.documents.masking import Masked
from lightning_models.transformer.documents.rule import Sentence, audit, mended, without_surplus
from lightning_models.transformer.documents.spans import (
    Kind,
    Range,
    Span,
    count_whole,
    find_spans,
    has_words,
    occurrences,
)
from lightning_models.transformer.documents.term_search import with_terms
from lightning_models.transformer.search.searcher import Searcher, Translation

_STAND_INS: dict[Kind, list[str]] = {"number": [*map(str, range(2, 100))], "name": list("XYZKQWVBRT")}
_MOST_STAND_INS, _RIVALS, _LONGEST_LETTER = 100, 2, 3
_SPELT, _CLEAR_NATS = [*map(str, range(13))], 1.0
_UNIT = regex.compile(
    rf"{SPACED_LETTER}++|(?![\s\p{{C}}\p{{Pd}}\p{{Pi}}\p{{Pf}}\p{{Term}}'\"()„‚])\X"
)  # But no punctuation.
_CAPITALS = regex.compile(r"\p{Lu}{2,}")
_Kinds = dict[Span, Kind]
"""The kind of stand-in that each span is to get."""
_Lists = list[list[Translation]]


@dataclass(frozen=True)
class Documents:
    """How text is treated on its way to the network and back.

    Args:
        split_sentences: Translate a line sentence by sentence.
        protect_spans: Keep numbers, links, placeholders, markup, emoji and what the model cannot read, and add none.
        spell_numbers: A number up to 12 may become a word, where the model shows that the word means that number.
        localize_numbers: A number may get other separators and spaces, as long as its digits stay.
        normalize_case: Give the model capitals and title case as ordinary text, and write capitals again.
        in_scoring: `validate` and `test` score what `predict` gives. Otherwise they score whole, unprotected lines.
    """

    split_sentences: bool = True
    protect_spans: bool = True
    spell_numbers: bool = True
    localize_numbers: bool = False
    normalize_case: bool = True
    in_scoring: bool = True

    def __post_init__(self) -> None:
        if self.split_sentences not in (True, False):
            raise InputError(f"split_sentences is true or false, and not {self.split_sentences!r}.")


WHOLE_LINES = Documents(split_sentences=False, protect_spans=False, normalize_case=False)


def _marks_in(text: str) -> list[str]:
    return [span.text for span in find_spans(text) if span.kind == "mark"]


def _simpler(kinds: _Kinds, traced: Collection[Span]) -> _Kinds:
    """If all stand-ins were `traced`, it is their order or the rest of the text that is wrong."""
    kept: _Kinds = {x: kind if x in traced else "number" for x, kind in kinds.items() if x in traced or kind == "name"}
    return {} if kept == kinds else kept


class Protector:
    def __init__(self, searcher: Searcher, settings: Documents) -> None:
        self.searcher, self.vocabulary, self.settings = searcher, searcher.vocabulary.starting(), settings

    def translate(self, sentences: Sequence[Sentence]) -> tuple[list[Sentence], _Lists]:
        """The sentences with all their spans, and an n-best list for each. A list loses what breaks the rule."""
        ids = self.searcher.encode([sentence.text for sentence in sentences])
        if not self.settings.protect_spans:
            return list(sentences), self._search(self.searcher, sentences, ids)
        sentences = [*map(self._with_unreadable, sentences, ids)]
        found = {
            number: [Translation(one.text)]
            for number, one in enumerate(sentences)
            if not (one.prefix or one.terms or has_words(one.text, one.spans))
        }
        left = [number for number in range(len(sentences)) if number not in found]
        lists = self._search(self.searcher, [sentences[n] for n in left], [ids[n] for n in left])
        for number, (best, *others) in zip(left, lists, strict=True):
            if self._is_copy(best.text, sentences[number].text) and not sentences[number].terms:
                found[number] = [replace(best, text=sentences[number].text), *self._sound(sentences[number], others)]
            elif self._stands(sentences[number], best.text):
                found[number] = [best, *self._sound(sentences[number], others)]
        kinds: dict[int, _Kinds] = {
            n: {x: x.kind for x in sentences[n].spans if x.kind != "mark"} for n in left if n not in found
        }
        for is_last in (False, False, False, True):
            settled, kinds = self._masked_round(sentences, {n: {} for n in kinds} if is_last else kinds)
            found |= settled
        return list(sentences), [found[number] for number in range(len(sentences))]

    @staticmethod
    def _search(searcher: Searcher, sentences: Sequence[Sentence], ids: list[list[int]]) -> _Lists:
        return with_terms(searcher, sentences, searcher.translate(ids, [one.prefix for one in sentences]))

    def _with_unreadable(self, sentence: Sentence, ids: list[int]) -> Sentence:
        """A word with a character that the model has never seen is a name, and such a sign is a mark."""
        if sentence.prefix or self.vocabulary.unreadable_ids.isdisjoint(ids):
            return sentence
        text, spans = sentence.text, list[Span]()
        for unit in (unit for unit in _UNIT.finditer(sentence.rest) if not self.vocabulary.can_read(unit[0])):
            start, kind = unit.start(), "name" if unit[0][0].isalnum() else "mark"
            if spans and kind == spans[-1].kind == "name" and not text[spans[-1].end : start].strip():
                start = spans.pop().start
            spans.append(Span(start, unit.end(), kind, text[start : unit.end()]))  # type: ignore[arg-type]
        return replace(sentence, spans=sorted(sentence.spans + spans))

    def _is_copy(self, text: str, source: str) -> bool:
        """Whether the model has written its source, as far as that survives the tokenizer."""
        is_alike = text[:1].lower() == source[:1].lower() or not source[:1].isalpha()
        return is_alike and text == self.vocabulary.decode(self.searcher.encode([source])[0], "source")

    def _sound(self, sentence: Sentence, translations: list[Translation]) -> list[Translation]:
        return [one for one in translations if self._stands(sentence, one.text)]

    def _stands(self, sentence: Sentence, text: str) -> bool:
        """Whether the model's own text keeps the rule. Its marks must have their order, which keeps them nested."""
        if sentence.prefix:
            return True
        found = audit(sentence, text, self.settings.localize_numbers)
        if found.surplus or not found.is_in_order or (sentence.spans and _marks_in(text) != _marks_in(sentence.text)):
            return False
        return all(self._is_translated(sentence.text, span, text) for span in found.missing)

    def _is_translated(self, source: str, span: Span, translation: str) -> bool:
        """A small number may become a word. So may an acronym, unless the model has tried to spell it, and failed."""
        if _CAPITALS.fullmatch(span.text) and self.vocabulary.can_read(span.text):
            return {*_CAPITALS.findall(translation)} <= {*_CAPITALS.findall(source)}
        return self.settings.spell_numbers and span.text in _SPELT and self._is_spelt(source, span, translation)

    def _is_spelt(self, source: str, number: Span, translation: str) -> bool:
        """Whether this number explains the translation better than any other would."""
        others = (source[: number.start] + other + source[number.end :] for other in _SPELT if other != number.text)
        sources = self.searcher.encode([source, *others])
        targets = self.searcher.vocabulary.encode([translation], "target") * len(sources)
        own, *rivals = map(sum, self.searcher.token_scores(sources, targets))
        return own > max(rivals) + _CLEAR_NATS

    @cached_property
    def _usable(self) -> dict[Kind, list[str]]:
        """The stand-ins that the model can read, the shortest in tokens first."""
        usable, unreadable = {}, self.vocabulary.unreadable_ids
        for kind, candidates in _STAND_INS.items():
            read = sorted(
                zip(self.vocabulary.encode(candidates, "source"), candidates, strict=True), key=lambda x: len(x[0])
            )
            usable[kind] = [short for ids, short in read if unreadable.isdisjoint(ids)]
        return usable

    def _stand_ins_for(self, sentence: Sentence, kinds: _Kinds) -> dict[Span, str]:
        kept, chosen = " ".join([sentence.rest, *(term.text for term in sentence.terms)]), dict[Span, str]()
        for span, kind in [*kinds.items()][:_MOST_STAND_INS]:
            own = [span.text] if span.text in ("0", "1") and self._usable["number"] else []  # Others make a plural.
            candidates = (x for x in (*own, *self._usable[kind]) if x not in chosen.values())
            if short := next((x for x in candidates if not count_whole(x, kept)), None):
                chosen[span] = short
        return chosen

    def _masked_round(
        self, sentences: Sequence[Sentence], kinds: dict[int, _Kinds]
    ) -> tuple[dict[int, list[Translation]], dict[int, _Kinds]]:
        """The lists of the sentences that it settles, and what to try next for the others."""
        search, found, later = self.searcher.search, dict[int, list[Translation]](), dict[int, _Kinds]()
        if not kinds:
            return found, later
        masks = {n: Masked.of(sentences[n], self._stand_ins_for(sentences[n], own)) for n, own in kinds.items()}
        sources = [mask.as_sentence(sentences[number]) for number, mask in masks.items()]
        whole_beam = replace(self.searcher, search=replace(search, nbest=search.beam), is_second_try=True)
        lists = self._search(whole_beam, sources, self.searcher.encode([source.text for source in sources]))
        for (number, mask), source, translations in zip(masks.items(), sources, lists, strict=True):
            sentence, kept, traced = sentences[number], list[Translation](), list[dict[Span, Range]]()
            for translation, slots in self._restorations(sentence, mask, source, translations):
                traced.append(slots)
                if translation is not None and len(kept := [*kept, translation]) == search.nbest:
                    break
            if kept:
                found[number] = kept
            elif mask.stand_ins:
                later[number] = _simpler(kinds[number], max(traced, key=len))
            else:
                text = self._restored(mask, without_surplus(source, translations[0].text), {})
                found[number] = [replace(translations[0], text=mended(sentence, text), mended=True)]
        return found, later

    def _restorations(
        self, sentence: Sentence, mask: Masked, source: Sentence, translations: list[Translation]
    ) -> Iterator[tuple[Translation | None, dict[Span, Range]]]:
        """Each with the sentence's spans, or None if it then breaks the rule, and where its stand-ins stood."""
        is_forced = any(span.kind != "mark" and span not in mask.stand_ins for span in sentence.spans)
        for one in translations:
            if self._is_copy(one.text, mask.text) and not sentence.terms:
                yield replace(one, text=sentence.text), {}
                continue
            slots, text = self._slots(mask, one.text), None
            if len(slots) == len(mask.stand_ins):
                plain = edited(one.text, [(*place, mask.stand_ins[span].text) for span, place in slots.items()])
                text = None if audit(source, plain).surplus else self._restored(mask, one.text, slots)
            holds = text is not None and audit(sentence, text).holds
            yield replace(one, text=text or "", mended=is_forced) if holds else None, slots

    def _slots(self, mask: Masked, text: str) -> dict[Span, Range]:
        """For each span whose stand-in has left exactly one trace: itself, or a word for it such as "zwei"."""
        used = {stand_in.text for stand_in in mask.stand_ins.values()}
        rivals = [
            (x[:2], [y for y in self._usable[x.kind] if y not in used][:_RIVALS]) for x in mask.stand_ins.values()
        ]
        traces, slots = Alignment(self.searcher, mask.text, text).traces(rivals), dict[Span, Range]()
        for (span, stand_in), runs in zip(mask.stand_ins.items(), traces, strict=True):
            copies = [*occurrences(stand_in.text, text)]
            if not span.text[-1].isdecimal() and any(text[end : end + 1].islower() for _, end in copies):
                continue  # The ending of "2er" suits a number alone.
            words = [run for run in runs if not any(run[0] <= start and end <= run[1] for start, end in copies)]
            # A letter has no translation, so a longer trace of it has swallowed its neighbour.
            longest = _LONGEST_LETTER if stand_in.kind == "name" else len(text)
            is_free = all(
                " " not in (x := text[start:end]) and x not in used and len(x) <= longest for start, end in words
            )
            if len(places := copies + words) == 1 and is_free and places[0] not in slots.values():
                slots[span] = places[0]
        return slots

    def _restored(self, mask: Masked, text: str, slots: dict[Span, Range]) -> str:
        if mask.marks and mask.marks[-1].place >= len(mask.text) and mask.text[-1:].isalnum():
            text = text.removesuffix(".")  # The model has closed a sentence that goes on.
        unbroken = [*slots.values(), *(place for term in mask.terms for place in occurrences(term.text, text))]
        edits = mark_edits(Alignment(self.searcher, mask.text, text), mask.marks, unbroken)
        return edited(text, [(*place, span.text) for span, place in slots.items()] + edits)
