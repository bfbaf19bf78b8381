"""Beam search for translations that hold given phrases, by dynamic beam allocation (Post and Vilar, 2018)."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor

from lightning_models.files.characters import SPACED_LETTER
from lightning_models.transformer.search.decoding import Decoding, Hypothesis, best_first
from lightning_models.transformer.text.tokenizers import CONTINUES
from lightning_models.transformer.text.vocabulary import EOS, PAD, Vocabulary

Phrase = tuple[int, ...]
_BANNED = -1e4  # What a phrase's token costs where another rule has ruled it out.


class Boundaries(NamedTuple):
    """Which target ids make one word with a neighbour, so that a phrase cannot lie inside a longer word."""

    joins_previous: Tensor  # [ids]
    joins_next: frozenset[int]
    ends_open: frozenset[int]
    """The ids whose text ends in a letter or digit."""


def word_boundaries(vocabulary: Vocabulary) -> Boundaries:
    symbols, letter = vocabulary.target_symbols, regex.compile(SPACED_LETTER)
    if not vocabulary.has_word_starts:
        continuing = frozenset(index for index, symbol in enumerate(symbols) if symbol.endswith(CONTINUES))
        return Boundaries(torch.zeros(len(symbols), dtype=torch.bool), continuing, frozenset())
    # A byte of a rare character counts as a letter.
    joins = torch.tensor([bool(letter.match(symbol)) or symbol.startswith("<0x") for symbol in symbols])
    ends = frozenset(index for index, symbol in enumerate(symbols) if letter.match(symbol[-1:]))
    return Boundaries(joins, frozenset(), ends)


class _Progress(NamedTuple):
    unmet: tuple[Phrase, ...]
    begun: Phrase = ()
    """The latest tokens, where they start an unmet phrase."""
    has_just_met: bool = False
    is_within_word: bool = False

    @property
    def missing(self) -> int:
        return sum(map(len, self.unmet)) - len(self.begun)

    @property
    def wanted(self) -> set[int]:
        count = len(self.begun)
        if not count and self.is_within_word:
            return set()
        return {phrase[count] for phrase in self.unmet if phrase[:count] == self.begun}

    def after(self, token: int, boundaries: Boundaries) -> "_Progress":
        is_within_word = token in boundaries.joins_next
        for begun in ((*self.begun, token), (token,)) if self.begun or not self.is_within_word else ():
            if begun in self.unmet:
                place = self.unmet.index(begun)
                return _Progress(self.unmet[:place] + self.unmet[place + 1 :], (), token in boundaries.ends_open)
            if any(phrase[: len(begun)] == begun for phrase in self.unmet):
                return _Progress(self.unmet, begun, False, is_within_word)
            if self.is_within_word:
                break
        return _Progress(self.unmet, (), False, is_within_word)


class _Path(NamedTuple):
    total: float
    parent: int
    tokens: tuple[int, ...]
    scores: tuple[float, ...]
    progress: _Progress


def _allocate(candidates: list[_Path], beam: int) -> list[_Path]:
    """The best at each degree of progress, furthest first; then each one's second best; and so on."""
    banks = defaultdict(list)
    for path in sorted(candidates, key=lambda path: -path.total):
        banks[path.progress.missing].append(path)
    ranked = [(rank, missing, path) for missing, bank in banks.items() for rank, path in enumerate(bank)]
    return [path for *_, path in sorted(ranked, key=lambda entry: entry[:2])[:beam]]


def _options(log_probs: Tensor, paths: list[_Path], count: int, boundaries: Boundaries) -> list[dict[int, float]]:
    """For each row of [rows, ids]: its likeliest next tokens, and those that advance a phrase."""
    wanted = [(row, token) for row, path in enumerate(paths) for token in path.progress.wanted]
    wanted += [(row, EOS) for row, path in enumerate(paths) if not path.progress.unmet]
    rows, tokens = [row for row, _ in wanted], [token for _, token in wanted]
    scores = log_probs[rows, tokens].tolist()
    if met := [row for row, path in enumerate(paths) if path.progress.has_just_met]:
        log_probs[met] = log_probs[met].masked_fill(boundaries.joins_previous, -math.inf)
    best, choices = log_probs.topk(min(count, log_probs.shape[1]))
    options = [dict(zip(*row, strict=True)) for row in zip(choices.tolist(), best.tolist(), strict=True)]
    for (row, token), score in zip(wanted, scores, strict=True):
        options[row][token] = score if token == EOS else max(score, _BANNED)
    return options


def constrained_search(
    decoding: Decoding, phrases: Sequence[Sequence[Phrase]], boundaries: Boundaries
) -> list[list[Hypothesis]]:
    """The best hypotheses that hold all of their sentence's phrases. There are none if those do not fit in."""
    search, limits, beam = decoding.search, decoding.limits, decoding.search.beam
    boundaries = boundaries._replace(joins_previous=boundaries.joins_previous.to(decoding.source.device))
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    beams = [[_Path(0.0, 0, (), (), _Progress(tuple(own)))] for own in phrases]
    for step in range(max(limits) + 1):
        paths, width = [path for own in beams for path in own], len(beams[0])
        tokens = np.array([(EOS, *path.tokens) for path in paths])
        options = _options(decoding.log_probabilities(tokens), paths, beam, boundaries)
        going, beams = [], []
        for row, sentence in enumerate(decoding.live):
            left, is_forced = limits[sentence] - step - 1, step < len(decoding.prefixes[sentence])
            scored = [
                (paths[parent].total + score, parent, token, score)
                for parent in range(row * width, (row + 1) * width)
                for token, score in options[parent].items()
                if paths[parent].total + score > -math.inf and not (is_forced and score == _BANNED)
            ]
            scored.sort(reverse=True)
            candidates, advanced, complete = [], set(), 0
            for rank, (total, parent, token, score) in enumerate(scored):
                path = paths[parent]
                complete += not path.progress.unmet
                if token == EOS:
                    if not path.progress.unmet and complete <= beam:
                        ids, scores = [*path.tokens, EOS], [*path.scores, score]
                        finished[sentence].append(Hypothesis(ids, search.score(total, step + 1), scores, left < 0))
                elif rank < 2 * beam or parent not in advanced or token in path.progress.wanted:
                    advanced.add(parent)
                    progress = path.progress.after(token, boundaries)
                    if progress.missing <= left:
                        candidates.append(_Path(total, parent, (*path.tokens, token), (*path.scores, score), progress))
            found = finished[sentence] = best_first(finished[sentence], beam)
            kept = _allocate(candidates, beam)
            # A hypothesis that has yet to pay for its phrases may always look better, so only complete ones count.
            leader = max((path.total for path in kept if not path.progress.unmet), default=-math.inf)
            if kept and (len(found) < beam or search.score(leader, step + 1) > found[0].score):
                filler = kept[0]._replace(total=-math.inf, tokens=(*kept[0].tokens[:-1], PAD))
                going.append(row)
                beams.append(kept + [filler] * (beam - len(kept)))
        if not going:
            break
        decoding.select(np.array([path.parent for own in beams for path in own]), going)
    return [found[: search.nbest] for found in finished]
