"""The rule that protection keeps: a translation has exactly its source's spans, and no others."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import regex

from lightning_models.files.characters import UNSPACED
from lightning_models.transformer.documents.spans import Range, Span, find_spans, occurrences, positional_placeholders

_DIGITS = regex.compile(r"\d+")
_BLANK = "\x01"  # No span has it, and it is no space.
_SIGN = regex.compile(r"[\p{Sc}%°]")
_MAY_BE_A_WORD = regex.compile(r"[\p{L}._-]+")  # As the second half of "Ein- und -ausgang", or "iPhone".
_COUNTER = regex.compile(rf" ?[{UNSPACED}\p{{Hangul}}]")
_BEFORE_WORD = regex.compile(r"\d \p{L}")
_LOOSE = regex.compile(rf" *{_BLANK}[ {_BLANK}]*")
_ENDING = regex.compile(r"\p{STerm}*$")


@dataclass(frozen=True)
class Sentence:
    """Places count from the start of `text`, whose spaces are single."""

    text: str
    spans: list[Span] = field(default_factory=list)
    terms: list[Span] = field(default_factory=list)
    prefix: list[int] = field(default_factory=list)

    @cached_property
    def rest(self) -> str:
        return _blanked(self.text, [span[:2] for span in (*self.spans, *self.terms)])


@dataclass(frozen=True)
class Audit:
    places: dict[Span, Range]
    """Where the sentence's spans and terms stand in the translation."""
    missing: list[Span]
    surplus: list[Range]
    is_in_order: bool
    """Whether the placeholders that take their values by position are."""

    @property
    def holds(self) -> bool:
        return self.is_in_order and not self.missing and not self.surplus


def _blanked(text: str, places: list[Range]) -> str:
    for start, end in places:
        text = text[:start] + _BLANK * (end - start) + text[end:]
    return text


def _localized(number: str, text: str) -> Range | None:
    """Where the same digits stand with other separators, or a date's parts in another order."""
    own = _DIGITS.findall(number)
    for span in find_spans(text) if own else ():
        found = _DIGITS.findall(span.text)
        if span.kind == "number" and (
            "".join(found) == "".join(own) or (len(own) > 2 and sorted(found) == sorted(own))
        ):
            return span.start, span.end
    return None


def _is_invented(span: Span, sentence: Sentence, text: str, numbers: list[Range]) -> bool:
    """`numbers` are the places of those that a word follows in the source, which may be their unit."""
    if _SIGN.fullmatch(span.text):  # "20 dollars" may become "20 $".
        return not any(-1 <= span.end - start <= 0 or 0 <= span.start - end <= 1 for start, end in numbers)
    if span.text.isdecimal() and _COUNTER.match(text, span.end):  # East Asia writes January and "two" in digits.
        return any(own.text == span.text for own in sentence.spans)
    return span.kind != "name" or not _MAY_BE_A_WORD.fullmatch(span.text)


def audit(sentence: Sentence, text: str, localizes: bool = False) -> Audit:
    """With `localizes`, a number may have other separators."""
    places, missing, surplus, rest = dict[Span, Range](), list[Span](), list[Range](), text
    for span in sorted([*sentence.terms, *sentence.spans], key=lambda span: -len(span.text)):
        place = next(occurrences(span.text, rest), None)
        if place := place or (_localized(span.text, rest) if localizes and span.kind == "number" else None):
            places[span], rest = place, _blanked(rest, [place])
        else:
            missing.append(span)
    for name in {span.text for span in sentence.spans if span.kind == "name"}:  # It may be no span by its looks.
        surplus += [*occurrences(name, rest)][len([*occurrences(name, sentence.rest)]) :]
    if found := find_spans(_blanked(rest, surplus)):
        allowed = Counter(span.text for span in find_spans(sentence.rest))  # They look like spans only among blanks.
        numbers = [place for span, place in places.items() if _BEFORE_WORD.match(sentence.text, span.end - 1)]
        for span in (span for span in found if _is_invented(span, sentence, text, numbers)):
            allowed[span.text] -= 1
            surplus += [span[:2]] * (allowed[span.text] < 0)
    wanted = positional_placeholders(sentence.text) if sentence.spans else []
    return Audit(places, sorted(missing), sorted(surplus), not wanted or positional_placeholders(text) == wanted)


def without(text: str, places: list[Range]) -> str:
    """No space is left before punctuation, and no two words are joined."""

    def gap(match: "regex.Match[str]") -> str:
        following = match.string[match.end() : match.end() + 1]
        return "" if following in ".,;:!?)" or (" " not in match[0] and not following.isalnum()) else " "

    return _LOOSE.sub(gap, _blanked(text, places)).strip()


def without_surplus(sentence: Sentence, text: str) -> str:
    while surplus := audit(sentence, text).surplus:  # Taking one out may bring another to light.
        text = without(text, surplus)
    return text


def mended(sentence: Sentence, text: str) -> str:
    """What is surplus goes, and what is missing is added at the end. If even that fails, the source is copied."""
    if missing := audit(sentence, text := without_surplus(sentence, text)).missing:
        end = _ENDING.search(text).start()  # type: ignore[union-attr]
        text = " ".join([text[:end], *(span.text for span in missing)]).strip() + text[end:]
    if audit(sentence, text).holds:
        return text
    copy = sentence.text
    for term in reversed(sentence.terms):
        copy = copy[: term.start] + term.text + copy[term.end :]
    return copy
