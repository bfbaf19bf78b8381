"""Which words of a translation answer to which words of its source.

Each source word is left out in turn, to see which target words become less likely. Unlike attention weights, that
means the same in every network.
"""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import regex
from numpy.typing import NDArray

from lightning_models.files.characters import SPACED_LETTER
from lightning_models.transformer.documents.spans import Range
from lightning_models.transformer.search.searcher import Searcher

Values = NDArray[np.float64]
_WORD = regex.compile(rf"{SPACED_LETTER}++(?:['’]{SPACED_LETTER}++)*+|(?!\s)\X")
_MOST_WORDS = 100  # Each costs a pass through the network. Longer sentences are aligned in proportion.
_LEAST_SHARE = 0.5  # Of a target word's strongest link.
_LEAST_NATS, _TRACE_NATS = 1.0, 2.0


def best_run(gains: Values, start: int, end: int) -> Range:
    """The run within [start, end) that has the largest sum."""
    sums = np.concatenate([[0], gains[start:end].cumsum()])
    last = int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax()) + 1
    return start + int(sums[:last].argmin()), start + last


def _overlapping(words: list[Range], place: Range) -> range:
    first = bisect.bisect_right(words, place[0], key=lambda word: word[1])
    return range(first, bisect.bisect_left(words, place[1], key=lambda word: word[0]))


class Alignment:
    """The network is asked only once `links` are needed. Punctuation marks count as words."""

    def __init__(self, searcher: Searcher, source: str, target: str) -> None:
        self._searcher, self.source, self.target = searcher, source, target
        self.source_words, self.target_words = ([x.span() for x in _WORD.finditer(text)] for text in (source, target))

    def target_range(self, place: Range) -> range:
        """From characters to words."""
        return _overlapping(self.target_words, place)

    @cached_property
    def links(self) -> Values:
        """[source words, target words]: by how many nats each target word depends on each source word."""
        sizes = len(self.source_words), len(self.target_words)
        places = [(np.arange(size) + 0.5) / max(size, 1) for size in sizes]
        links: Values = 0.01 * (1 - np.abs(places[0][:, None] - places[1]))  # Nearness settles ties.
        if min(sizes) == 0 or max(sizes) > _MOST_WORDS:
            return links
        shortened = (self.source[:start] + self.source[end:] for start, end in self.source_words)
        drops = np.maximum(self._drops(" ".join(text.split()) for text in shortened), 0)
        # A model writes a full stop even where the source has lost its own.
        last = self.source[slice(*self.source_words[-1])], self.target[slice(*self.target_words[-1])]
        if not any(map(str.isalnum, "".join(last))):
            drops[-1, -1] = drops[:, -1].max() + _LEAST_NATS
        return links + drops

    def _drops(self, changed: Iterable[str]) -> Values:
        """[changed sources, target words]: by how many nats each makes each word less likely."""
        searcher, vocabulary = self._searcher, self._searcher.vocabulary
        sources, (ids,) = searcher.encode([self.source, *changed]), vocabulary.encode([self.target], "target")
        scores = np.array(searcher.token_scores(sources, [ids] * len(sources)))
        ids = ids[len(vocabulary.starts.get("target", ())) : -1][: scores.shape[1]]
        # Tokens are matched to words by counting the characters other than spaces, which tokenizers keep.
        word_ends = list(itertools.accumulate(end - start for start, end in self.target_words))
        drops = np.zeros((len(sources) - 1, len(word_ends)))
        for number in range(len(ids)):
            before = len("".join(vocabulary.decode(ids[:number]).split()).rstrip("\ufffd"))
            word = min(bisect.bisect_right(word_ends, before), len(word_ends) - 1)
            drops[:, word] += scores[0, number] - scores[1:, number]
        return drops

    def traces(self, rivals: Sequence[tuple[Range, Sequence[str]]]) -> list[list[Range]]:
        """For each place in the source, the runs of target words that none of its rival texts would have given."""
        changed = [self.source[:start] + text + self.source[end:] for (start, end), texts in rivals for text in texts]
        if not changed or not 0 < len(self.target_words) <= _MOST_WORDS:
            return [[] for _ in rivals]
        parts = np.split(self._drops(changed), np.cumsum([len(texts) for _, texts in rivals])[:-1])
        is_word = np.array([self.target[start].isalnum() for start, _ in self.target_words])
        found = []
        for drops in parts:
            edges = np.flatnonzero(
                np.diff(is_word & (drops.min(0) > _TRACE_NATS) if len(drops) else [], prepend=0, append=0)
            )
            found.append([(self.target_words[a][0], self.target_words[b - 1][1]) for a, b in edges.reshape(-1, 2)])
        return found

    def gains(self, words: range) -> Values:
        """For each target word: above 0 if it and one of these source words matter most to each other."""
        rows, strongest = self.links[words.start : words.stop], self.links.max(0)
        # An article depends on its noun too, but far less than the noun's translation does.
        is_chosen = (rows >= _LEAST_SHARE * rows.max(1, keepdims=True)).any(0) & (rows.max(0) == strongest)
        gains = rows.max(0) - _LEAST_SHARE * strongest
        return np.asarray(np.where(is_chosen, gains, np.minimum(gains, -1e-3)))

    def counterpart(self, place: Range, most_words: int, taken: list[Range]) -> Range | None:
        """The target's characters that translate the source's at `place`, other than those that are `taken`."""
        words = _overlapping(self.source_words, place)
        if not words or not self.target_words:
            return None
        inside, gains = self.links[words.start : words.stop].max(0), self.gains(words)
        is_free = np.array([self.target[start].isalnum() for start, _ in self.target_words])
        is_free[[word for other in taken for word in self.target_range(other)]] = False
        is_linked = is_free & (inside >= np.maximum(_LEAST_SHARE * self.links.max(0), _LEAST_NATS))
        if not is_linked.any():
            return None
        first = last = int(np.where(is_linked, inside, 0).argmax())
        most = len(gains) if regex.match(SPACED_LETTER, self.target[self.target_words[first][0]]) is None else 0
        for _ in range(max(most, most_words, len(words)) - 1):  # A script without spaces has a word a character.
            sides = [n for n in (first - 1, last + 1) if 0 <= n < len(gains) and is_linked[n] and gains[n] > 0]
            if sides:
                best = max(sides, key=lambda side: gains[side])
                first, last = min(first, best), max(last, best)
        return self.target_words[first][0], self.target_words[last][1]
