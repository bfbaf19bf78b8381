"""Beam search. Each sentence gets what it would get alone, whatever shares its batch."""

import math

import torch

from lightning_models.errors import InputError
from lightning_models.transformer.decoding import DAMAGED, Decoding, Hypothesis, Search, best_first
from lightning_models.transformer.vocabulary import EOS


def beam_search(decoding: Decoding) -> list[list[Hypothesis]]:
    """The best hypotheses for each sentence, best first."""
    search, limits, device = decoding.search, decoding.limits, decoding.source.device
    beam = search.beam
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    # One row per hypothesis: a sentence has one at first, and up to `beam` after that.
    tokens = decoding.source.new_full((len(limits), 1), EOS)
    sums = torch.zeros(len(limits), 1, device=device)  # Log-probability after each token.

    for step in range(max(limits) + 1):
        live, log_probs = decoding.live, decoding.log_probabilities(tokens[:, -1:], step)
        _, width, ids = log_probs.shape
        totals = log_probs.add_(sums[:, -1].view(-1, width, 1)).flatten(1)
        best, choices = totals.topk(min(2 * beam, totals.shape[1]))  # [sentences, candidates]
        parents = choices // ids + torch.arange(len(live), device=device)[:, None] * width
        words = choices % ids

        ends = words == EOS
        rows, ranks = (ends & (best > -math.inf))[:, :beam].nonzero(as_tuple=True)
        if len(rows):
            origins = parents[rows, ranks]
            paths = torch.cat([sums[origins], best[rows, ranks, None]], dim=1)
            endings = tokens[origins, 1:].tolist(), paths[:, -1].tolist(), paths.diff().tolist()
            for row, start, total, parts in zip(rows.tolist(), *endings, strict=True):
                if len(found := finished[live[row]]) < beam or search.no_early_stop:
                    score = search.score(total, step + 1)
                    found.append(Hypothesis([*start, EOS], score, parts, truncated=step == limits[live[row]]))
                    found[:] = best_first(found, beam)

        best, picks = best.masked_fill(ends, -math.inf).topk(min(beam, best.shape[1]))
        parents, words = parents.gather(1, picks), words.gather(1, picks)
        going = [
            row
            for row, (sentence, leader) in enumerate(zip(live, best[:, 0].tolist(), strict=True))
            if step < limits[sentence] and _may_improve(finished[sentence], leader, limits[sentence], search)
        ]
        if not going:
            break
        if len(going) < len(live):
            kept = torch.tensor(going, device=device)
            best, parents, words = best[kept], parents[kept], words[kept]
        parents = parents.flatten()
        decoding.select(parents, going)
        tokens = torch.cat([tokens[parents], words.view(-1, 1)], dim=1)
        sums = torch.cat([sums[parents], best.view(-1, 1)], dim=1)

    if not all(finished):
        raise InputError(DAMAGED)
    return [found[: search.nbest] for found in finished]


def _may_improve(finished: list[Hypothesis], leading_sum: float, limit: int, search: Search) -> bool:
    if len(finished) < search.beam:
        return leading_sum > -math.inf
    return search.no_early_stop and finished[-1].score < search.score(leading_sum, limit)
