"""Text in capitals or in title case, which a model that has learnt from ordinary sentences cannot read."""

from dataclasses import dataclass, field, replace

import regex

from lightning_models.transformer.documents.rule import Sentence
from lightning_models.transformer.documents.spans import Range, Span
from lightning_models.transformer.text.languages import language_of
from lightning_models.transformer.text.vocabulary import UNK, Vocabulary

_WORD = regex.compile(r"[\p{LC}][\p{LC}\p{M}]*+")
_ENDING = regex.compile(r"(?<=\p{L}['’])\p{L}{1,2}(?!\p{L})")  # As in MAN'S.
_MAY_BE_CASED = regex.compile(r"\p{Lu}\p{Lu}|\p{Lu}\P{Lu}++\p{Lu}")
_SMALL_WORD, _LEAST_SHOUTED, _LONGEST_ACRONYM = 3, 3, 4  # Letters. Title case leaves "of" and "the" as they are.
_SPELT_OUT = 3  # Tokens.
_MOSTLY, _FEW_LETTERS = 0.8, 12
_CAPITAL_NOUNS, _DOTTED_I = ("de", "lb"), ("tr", "az")


@dataclass
class Recased:
    """A sentence as it would ordinarily be written."""

    sentence: Sentence
    is_all_capitals: bool = False
    shouted: list[Range] = field(default_factory=list)
    """The single words that were in capitals."""


def _with_words(sentence: Sentence, words: dict[Range, str], is_all_capitals: bool, shouted: list[Range]) -> Recased:
    """A word's length may change, as from STRASSE to Straße."""

    def moved(place: int) -> int:
        return place + sum(len(word) - (end - start) for (start, end), word in words.items() if end <= place)

    text = sentence.text
    for (start, end), word in reversed(words.items()):
        text = text[:start] + word + text[end:]
    both = sentence.spans, sentence.terms
    spans, terms = ([span._replace(start=moved(span.start), end=moved(span.end)) for span in own] for own in both)
    ordinary = replace(sentence, text=text, spans=spans, terms=terms)
    return Recased(ordinary, is_all_capitals, [(moved(start), moved(end)) for start, end in shouted])


def in_capitals(text: str, language: str | None) -> str:
    """With the capital ẞ, since SS would lose the word's spelling."""
    text = text.replace("i", "İ") if language_of(language or "") in _DOTTED_I else text
    return text.replace("ß", "ẞ").upper()


class Recaser:
    """The vocabulary tells how a word is usually written: that form has the fewest tokens."""

    def __init__(self, vocabulary: Vocabulary, language: str | None, keeps_acronyms: bool) -> None:
        """With `keeps_acronyms`, a word in capitals that the model could only spell becomes a span."""
        self._keeps_acronyms = keeps_acronyms
        self._vocabulary, self._language = vocabulary.starting(), language_of(language or "")

    def _lower(self, word: str) -> str:
        return (word.replace("I", "ı") if self._language in _DOTTED_I else word).replace("İ", "i").lower()

    def _usual(self, word: str) -> tuple[str, int, int]:
        """With its tokens, and those of the word as it is. A rare German word is more likely a noun."""
        lower, has_nouns = self._lower(word), self._language in _CAPITAL_NOUNS
        spellings = [lower, *[lower.replace("ss", "ß")] * (has_nouns and word.isupper() and "ss" in lower)]
        forms = [*spellings, *(word[0] + spelling[1:] for spelling in spellings), word]
        tokens = [len(ids) - 1 + ids.count(UNK) for ids in self._vocabulary.encode(forms, "source")]
        ranks = [(count, has_nouns and count > 1 and form.islower()) for count, form in zip(tokens, forms, strict=True)]
        best = ranks.index(min(ranks))
        return forms[best], tokens[best], tokens[-1]

    def __call__(self, sentence: Sentence) -> Recased:
        if sentence.prefix or not _MAY_BE_CASED.search(text := sentence.text):
            return Recased(sentence)
        words = [word for word in _WORD.finditer(text) if not _overlaps(word.span(), sentence.spans)]
        capitals = sum(len(word[0]) for word in words if word[0].isupper())
        letters = sum(len(word[0]) for word in words)
        is_all_capitals = capitals >= max(_MOSTLY * letters if letters > _FEW_LETTERS else letters, 2)
        longer = [word[0] for word in words if len(word[0]) > _SMALL_WORD * (self._language not in _CAPITAL_NOUNS)]
        is_title = sum(word[0][0].isupper() for word in words) > 1 and all(word[0].isupper() for word in longer)
        changed, shouted, acronyms = dict[Range, str](), list[Range](), list[Span]()
        reads_capitals = self._vocabulary.reads_capitals
        for word in words:
            own, start = word[0], word.start()
            is_shouted = own.isupper() and len(own) >= _LEAST_SHOUTED and not (is_all_capitals or reads_capitals)
            if not (is_shouted or (is_all_capitals and own.isupper()) or (is_title and own.istitle())):
                continue
            usual, tokens, own_tokens = self._usual(own)
            if _ENDING.match(text, start):
                usual = self._lower(own)
            elif own == "I" and self._language in ("en", None):
                usual = own
            elif word is words[0] and all(span.kind == "mark" for span in sentence.spans if span.start < start):
                usual = own[0] + usual[1:]
            is_ordinary = tokens == 1 < own_tokens or (len(own) > _LONGEST_ACRONYM and 2 * tokens <= own_tokens)
            if is_shouted and not is_ordinary:
                is_kept = self._keeps_acronyms and own_tokens >= _SPELT_OUT
                acronyms += [Span(*word.span(), "name", own)] * (is_kept and not _overlaps(word.span(), sentence.terms))
            elif self._vocabulary.can_read(usual):  # Otherwise it will be copied.
                changed[word.span()] = usual
                shouted += [word.span()] * is_shouted
        return _with_words(
            replace(sentence, spans=sorted(sentence.spans + acronyms)), changed, is_all_capitals, shouted
        )


def _overlaps(place: Range, spans: list[Span]) -> bool:
    return any(span.start < place[1] and place[0] < span.end for span in spans)
