"""Beam search. Each sentence gets what it would get alone, whatever shares its batch."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.transformer.decoding import DAMAGED, Decoding, Hypothesis, Search, best_first
from lightning_models.transformer.vocabulary import EOS


def beam_search(decoding: Decoding) -> list[list[Hypothesis]]:
    """The best hypotheses for each sentence, best first. The device only picks the candidates."""
    search, limits, device = decoding.search, decoding.limits, decoding.source.device
    beam, keeps_best = search.beam, search.no_early_stop or search.beam_rules.stop != "fairseq"
    cuts = search.beam_rules.at_limit == "cut"  # Then the last token need not be `</s>`, and none follows it.
    limits = [max(limit - cuts, len(prefix)) for limit, prefix in zip(limits, decoding.prefixes, strict=True)]
    limits = list(map(min, limits, decoding.limits))
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    # One row per hypothesis: a sentence has one at first, and up to `beam` after that.
    tokens = np.full((len(limits), 1), EOS)
    sums = np.zeros((len(limits), 1), np.float32)  # Log-probability after each token.

    def on_device(values: np.ndarray) -> Tensor:
        return kernels.to_device(torch.from_numpy(np.ascontiguousarray(values)), device)

    for step in range(max(limits) + 1):
        live, log_probs = decoding.live, decoding.log_probabilities(on_device(tokens))
        _, width, ids = log_probs.shape
        best, places = kernels.best_sums(
            log_probs, on_device(sums[:, -1]).view(-1, width, 1), 2 * beam, decoding.ceilings
        )
        parents, words = np.divmod(places, ids)
        parents += np.arange(len(live))[:, None] * width

        ends = words == EOS
        if cuts:
            ends[[row for row, sentence in enumerate(live) if step == limits[sentence]]] = True
        rows, ranks = (ends & (best > -math.inf))[:, :beam].nonzero()
        if len(rows):
            origins = parents[rows, ranks]
            paths = np.column_stack([sums[origins], best[rows, ranks]])
            ids_so_far = np.column_stack([tokens[origins, 1:], words[rows, ranks]])
            endings = ids_so_far.tolist(), paths[:, -1].tolist(), np.diff(paths).tolist()
            for row, path, total, parts in zip(rows.tolist(), *endings, strict=True):
                if len(found := finished[live[row]]) < beam or keeps_best:
                    truncated = path[-1] != EOS or step == decoding.limits[live[row]]
                    if path[-1] != EOS:
                        path, parts = [*path, EOS], [*parts, 0.0]
                    found.append(Hypothesis(path, search.score(total, step + 1), parts, truncated))
                    found[:] = best_first(found, beam)

        best[ends] = -math.inf
        picks = ends.argsort(1, kind="stable")[:, :beam]  # The candidates come best first.
        going = [
            row
            for row, (sentence, leader) in enumerate(zip(live, best.max(1).tolist(), strict=True))
            if step < limits[sentence] and _may_improve(finished[sentence], leader, step, limits[sentence], search)
        ]
        if not going:
            break
        best, parents, words = (np.take_along_axis(part, picks, 1)[going].ravel() for part in (best, parents, words))
        decoding.select(on_device(parents), going)
        tokens, sums = np.column_stack([tokens[parents], words]), np.column_stack([sums[parents], best])

    if not all(finished):
        raise InputError(DAMAGED)
    return [found[: search.nbest] for found in finished]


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
