"""Beam search. Each sentence gets what it would get alone, whatever shares its batch."""

import math
from collections.abc import Iterable

import numpy as np

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.transformer.network.caches import stacked_to_the_right
from lightning_models.transformer.search.decoding import DAMAGED, Decoding, Hypothesis, Search, best_first
from lightning_models.transformer.text.vocabulary import EOS, PAD

_DRAINED = 0.5  # The share of a batch's sentences at which the rest move into the next batch.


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

    @property
    def width(self) -> int:
        return len(self._tokens) // len(self.decoding.live)

    def advance(self) -> None:
        """By one token."""
        decoding, beam, width = self.decoding, self.search.beam, self.width
        live, steps = decoding.live, decoding.steps
        log_probs = decoding.log_probabilities(decoding.on_device(self._tokens))
        offsets = decoding.on_device(self._sums[:, -1]).view(-1, width, 1)
        best, places = kernels.best_sums(log_probs, offsets, 2 * beam, decoding.ceilings)
        parents, words = np.divmod(places, log_probs.shape[2])
        parents += np.arange(len(live))[:, None] * width

        ends, limits = words == EOS, [self._limits[sentence] for sentence in live]
        if self._cuts:
            ends[np.equal(steps, limits)] = True
        rows, ranks = (ends & (best > -math.inf))[:, :beam].nonzero()
        for row, rank in zip(rows.tolist(), ranks.tolist(), strict=True):
            self._finish(live[row], steps[row], parents[row, rank], int(words[row, rank]), best[row, rank])

        best[ends] = -math.inf
        picks = ends.argsort(1, kind="stable")[:, :beam]  # The candidates come best first.
        going = []
        for row, (sentence, leader) in enumerate(zip(live, best.max(1).tolist(), strict=True)):
            found = self.finished[sentence]
            if steps[row] < limits[row] and _may_improve(found, leader, steps[row], limits[row], self.search):
                going.append(row)
            elif found:
                del found[self.search.nbest :]
            else:
                raise InputError(DAMAGED)
        self.going = len(going)
        if going:
            best, parents, words = (np.take_along_axis(x, picks, 1)[going].ravel() for x in (best, parents, words))
            decoding.select(decoding.on_device(parents), going)
            self._tokens = np.column_stack([self._tokens[parents], words])
            self._sums = np.column_stack([self._sums[parents], best])

    def advance_until(self, left: float) -> None:
        """Until at most so many sentences are going."""
        while self.going > left:
            self.advance()

    def _finish(self, sentence: int, step: int, parent: int, word: int, total: np.float32) -> None:
        search, found, first = self.search, self.finished[sentence], self._tokens.shape[1] - step
        if len(found) == search.beam and not search.no_early_stop and search.beam_rules.stop == "fairseq":
            return
        path, sums = [*self._tokens[parent, first:].tolist(), word], self._sums[parent, first - 1 :]
        parts = [*(sums[1:] - sums[:-1]).tolist(), float(total - sums[-1])]
        if word != EOS:
            path, parts = [*path, EOS], [*parts, 0.0]
        truncated = word != EOS or step == self.decoding.limits[sentence]
        found.append(Hypothesis(path, search.score(float(total), step + 1), parts, truncated))
        found[:] = best_first(found, search.beam)

    def take_over(self, other: "_Beams") -> None:
        """Go on with the sentences of `other` too. Their hypotheses still go into its own lists."""
        columns = max(other.decoding.steps) + 1
        self._limits += [other._limits[sentence] for sentence in other.decoding.live]
        self.finished += [other.finished[sentence] for sentence in other.decoding.live]
        self.going += other.going
        self.decoding.take_over(other.decoding, self.width)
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
        if earlier is not None and beams.going and earlier.width == beams.width:
            beams.take_over(earlier)
        elif earlier is not None:
            earlier.advance_until(0)
        earlier = None  # Its caches are large.
        beams.advance_until(_DRAINED * size if decoding.can_take_over else 0)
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
