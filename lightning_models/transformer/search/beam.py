"""Beam search. Each sentence gets what it would get alone, whatever shares its batch."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.transformer.network.caches import stacked_to_the_right
from lightning_models.transformer.search.decoding import DAMAGED, Decoding, Hypothesis, Search, best_first
from lightning_models.transformer.text.vocabulary import EOS, PAD

_DRAINED = 0.5  # The share of a batch's sentences at which the rest move into the next batch.
_Candidate = tuple[float, int, int]  # Its summed log-probability, its parent's row, and its last token.


def _extended(history: np.ndarray, rows: np.ndarray, column: Sequence[float]) -> np.ndarray:
    longer = np.empty((len(rows), history.shape[1] + 1), history.dtype)
    longer[:, :-1], longer[:, -1] = history.take(rows, 0), column
    return longer


class _Beams:
    """One batch's search. The device only picks the candidates."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding, self.search, count = decoding, decoding.search, len(decoding.limits)
        self.finished: list[list[Hypothesis]] = [[] for _ in range(count)]
        self.going = count
        # One row per hypothesis: a sentence has one at first, and up to `beam` after that.
        self._tokens = np.full((count, 1), EOS)
        self._sums = np.zeros((count, 1), np.float32)  # Log-probability after each token.
        # Where the text is cut at the limit, its last token need not be `</s>`, and none follows it.
        self._cuts = self.search.beam_rules.at_limit == "cut"
        sizes = zip(decoding.limits, decoding.prefixes, strict=True)
        self._limits = [min(max(limit - self._cuts, len(prefix)), limit) for limit, prefix in sizes]

    def advance(self) -> None:
        """By one token."""
        decoding, search = self.decoding, self.search
        log_probs = decoding.log_probabilities(self._tokens)
        found = kernels.best_sums(
            log_probs, self._sums[:, -1].copy(), decoding.starts, 2 * search.beam, decoding.ceilings
        )
        going, kept = list[int](), list[list[_Candidate]]()
        sentences = zip(decoding.live, decoding.steps, *(part.tolist() for part in found), strict=True)
        for place, (sentence, step, sums, parents, words) in enumerate(sentences):
            finished, limit = self.finished[sentence], self._limits[sentence]
            alive = self._sift(sentence, step - 1, sums, parents, words)
            if alive and step <= limit and _may_improve(finished, alive[0][0], step - 1, limit, search):
                going.append(place)
                kept.append(alive)
            elif finished:
                del finished[search.nbest :]
            else:
                raise InputError(DAMAGED)
        self.going = len(going)
        if not going:
            return
        if not decoding.is_ragged:  # A hypothesis that is ruled out keeps its row.
            width = max(map(len, kept))
            kept = [alive + [(-math.inf, *alive[0][1:])] * (width - len(alive)) for alive in kept]
        sums, parents, words = zip(*chain.from_iterable(kept), strict=True)
        decoding.select(rows := np.array(parents), going)
        self._tokens, self._sums = _extended(self._tokens, rows, words), _extended(self._sums, rows, sums)

    def _sift(
        self, sentence: int, step: int, sums: list[float], parents: list[int], words: list[int]
    ) -> list[_Candidate]:
        """Of a sentence's candidates, best first: finish those that end, and give those that go on."""
        beam, floor, alive = self.search.beam, self._floor(sentence, step, sums), list[_Candidate]()
        is_cut = self._cuts and step == self._limits[sentence]
        for rank, candidate in enumerate(zip(sums, parents, words, strict=True)):
            if not candidate[0] > floor or len(alive) == beam:
                break
            if candidate[2] != EOS and not is_cut:
                alive.append(candidate)
            elif rank < beam:
                self._finish(sentence, step, *candidate)
        return alive

    def _floor(self, sentence: int, step: int, sums: list[float]) -> float:
        """`beam_margin` below the best candidate or finished hypothesis, after Freitag and Al-Onaizan (2017).

        An n-best list measures from its last place, so that it fills.
        """
        search, finished, last = self.search, self.finished[sentence], self.search.nbest - 1
        if search.beam_margin is None or last >= len(sums):
            return -math.inf
        # The sum that would score the same at this length.
        implied = finished[last].score / search.score(1.0, step + 1) if last < len(finished) else -math.inf
        return max(sums[last], implied) - search.beam_margin

    def advance_until(self, left: float) -> None:
        """Until at most so many sentences are going."""
        while self.going > left:
            self.advance()

    def _finish(self, sentence: int, step: int, total: float, parent: int, word: int) -> None:
        search, found, first = self.search, self.finished[sentence], self._tokens.shape[1] - step
        if len(found) == search.beam and not search.no_early_stop and search.beam_rules.stop == "fairseq":
            return
        path, sums = [*self._tokens[parent, first:].tolist(), word], self._sums[parent, first - 1 :]
        parts = [*(sums[1:] - sums[:-1]).tolist(), float(total - sums[-1])]
        if word != EOS:
            path, parts = [*path, EOS], [*parts, 0.0]
        truncated = word != EOS or step == self.decoding.limits[sentence]
        found.append(Hypothesis(path, search.score(total, step + 1), parts, truncated))
        found[:] = best_first(found, search.beam)

    def take_over(self, other: "_Beams") -> None:
        """Go on with the sentences of `other` too. Their hypotheses still go into its own lists."""
        columns = max(other.decoding.steps) + 1
        self._limits += [other._limits[sentence] for sentence in other.decoding.live]
        self.finished += [other.finished[sentence] for sentence in other.decoding.live]
        self.going += other.going
        self.decoding.take_over(other.decoding)
        self._tokens[:, 0] = PAD  # A ban on repeats must not take this `</s>` for part of the text.
        self._tokens = stacked_to_the_right(self._tokens, other._tokens[:, -columns:], PAD)
        self._sums = stacked_to_the_right(self._sums, other._sums[:, -columns:], 0)


def beam_search(batches: Iterable[Decoding]) -> list[list[Hypothesis]]:
    """The best hypotheses for each sentence of each batch, best first.

    Every step reads all weights, however few its rows. So on a CPU, a batch's stragglers join the next batch.
    """
    results: list[list[Hypothesis]] = []
    earlier = None
    for decoding in batches:
        beams, size = _Beams(decoding), len(decoding.limits)
        results += beams.finished
        beams.advance()
        if earlier is not None and beams.going:
            beams.take_over(earlier)
        elif earlier is not None:
            earlier.advance_until(0)
        earlier = None  # Its caches are large.
        beams.advance_until(_DRAINED * size if decoding.is_ragged else 0)
        earlier = beams if beams.going else None
        del beams, decoding  # A device must not hold a finished batch beside the next.
    if earlier is not None:
        earlier.advance_until(0)
    return results


def _may_improve(finished: list[Hypothesis], leading_sum: float, step: int, limit: int, search: Search) -> bool:
    if len(finished) >= search.nbest and search.unkpen >= 0:  # Sums only fall, so this is the most that is in reach.
        reach = search.score(leading_sum, limit + 1 if search.lenpen > 0 else step + 2)
        if finished[search.nbest - 1].score > reach:
            return False
    if len(finished) < search.beam:
        return leading_sum > -math.inf
    stop = search.beam_rules.stop
    if search.no_early_stop:
        length = limit if stop == "fairseq" else limit + 1 if search.lenpen > 0 else step + 1
        return finished[-1].score < search.score(leading_sum, length)
    return stop == "heuristic" and finished[-1].score < search.score(leading_sum, step + 1)
