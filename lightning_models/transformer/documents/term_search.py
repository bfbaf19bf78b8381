"""Translating so that a glossary's terms appear, with any model.

A constrained search must write the terms that the plain translation lacks. Its result counts if they took the place of
the model's own words: one that finds a term unlikely writes its own word, and adds the term at the end. Otherwise the
model's own words are replaced in the plain translation.
"""

from collections.abc import Sequence
from dataclasses import replace

import regex

from lightning_models.files.characters import UNSPACED
from lightning_models.transformer.documents.alignment import Alignment
from lightning_models.transformer.documents.marks import Mark, edited, mark_edits
from lightning_models.transformer.documents.rule import Sentence, audit
from lightning_models.transformer.documents.spans import Range, Span, count_whole
from lightning_models.transformer.search.constraints import Phrase
from lightning_models.transformer.search.searcher import Searcher, Translation
from lightning_models.transformer.text.tokenizers import WORD_START
from lightning_models.transformer.text.vocabulary import UNK, Vocabulary

_MOST_PHRASES = 24  # Beyond this the search is slow, and finds little.
_SENTENCE_END = regex.compile(r"\p{STerm}")


def _phrase(text: str, vocabulary: Vocabulary) -> Phrase | None:
    """None if the model cannot spell it."""
    ids = vocabulary.encode([text], "target")[0][:-1]
    if UNK in ids or vocabulary.decode(ids) != text:
        return None
    first = vocabulary.target_symbols[ids[0]]
    if regex.match(f"[{UNSPACED}]", text) and first.startswith(WORD_START):  # No space is to come before it.
        ids[:1] = [vocabulary.all_ids["target"].get(first[1:], ids[0])] if first[1:] else []
    return tuple(ids)


class _Draft:
    """A translation, and what the model wrote in place of each term that it lacks, if anything."""

    def __init__(self, searcher: Searcher, sentence: Sentence, translation: Translation) -> None:
        self.sentence, self.translation, self.text = sentence, translation, translation.text
        self.alignment, found = Alignment(searcher, sentence.text, self.text), audit(sentence, self.text)
        self.taken, self.own_words = [*found.places.values()], dict[Span, Range | None]()
        for term in (span for span in found.missing if span in sentence.terms):
            self.own_words[term] = place = self.alignment.counterpart(term[:2], len(term.text.split()), self.taken)
            self.taken += [place] if place else []

    def is_bettered_by(self, text: str) -> bool:
        wanted = "".join(term.text for term in self.sentence.terms)
        goes_on = len(_SENTENCE_END.findall(text)) > max(len(_SENTENCE_END.findall(self.text + wanted)), 1)
        rivals = (self.text[slice(*place)] for place in self.own_words.values() if place)
        return not goes_on and all(count_whole(rival, text) < count_whole(rival, self.text) for rival in rivals)

    def with_terms(self) -> Translation:
        edits = [(*place, term.text) for term, place in self.own_words.items() if place]
        marks = [Mark(term.start, term.text, True, True) for term, place in self.own_words.items() if not place]
        return replace(self.translation, text=edited(self.text, edits + mark_edits(self.alignment, marks, self.taken)))


def with_terms(
    searcher: Searcher, sentences: Sequence[Sentence], plain: Sequence[list[Translation]]
) -> list[list[Translation]]:
    """From the sentences' `plain` n-best lists."""
    lists, vocabulary, phrases = list(plain), searcher.vocabulary.starting(), dict[int, list[Phrase]]()
    drafts = {n: _Draft(searcher, one, lists[n][0]) for n, one in enumerate(sentences) if one.terms}
    for number, draft in drafts.items():
        if draft.own_words and not searcher.search.sampling and len(terms := draft.sentence.terms) <= _MOST_PHRASES:
            own = [phrase for term in terms if (phrase := _phrase(term.text, vocabulary))]
            phrases |= {number: own} if len(own) == len(terms) else {}
    if phrases:
        sources = searcher.encode([sentences[number].text for number in phrases])
        again = replace(searcher, is_second_try=True)
        found = again.translate_with(sources, [sentences[number].prefix for number in phrases], [*phrases.values()])
        for number, own_list in zip(phrases, found, strict=True):
            lists[number] = own_list if own_list and drafts[number].is_bettered_by(own_list[0].text) else lists[number]
    for number, draft in drafts.items():
        lists[number] = [
            (draft if one is draft.translation else _Draft(searcher, draft.sentence, one)).with_terms()
            for one in lists[number]
        ]
    return lists
