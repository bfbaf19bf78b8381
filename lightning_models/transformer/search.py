"""Beam search. Each sentence gets what it would get alone, whatever shares its batch."""

import math

import torch
from torch import Tensor

from lightning_models.errors import InputError
from lightning_models.transformer.decoding import DAMAGED, Decoding, Hypothesis, Search, best_first
from lightning_models.transformer.vocabulary import EOS

_GROUP = 128


def best_continuations(log_probs: Tensor, sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top `count` of `(log_probs + sums).flatten(1)`, where the sum is [sentences, hypotheses, ids].

    A maximum is ten times faster than `topk`, and the best can only lie in the groups with the best maxima.
    """
    (sentences, width, ids), groups = log_probs.shape, log_probs.shape[2] // _GROUP
    if groups < 2 * count:
        return (log_probs + sums).flatten(1).topk(min(count, width * ids))
    whole, device = groups * _GROUP, log_probs.device
    maxima = log_probs[:, :, :whole].unflatten(2, (groups, _GROUP)).amax(3).add_(sums)
    leading = maxima.flatten(1).topk(count, sorted=False).indices[:, :, None]
    members = leading // groups * ids + leading % groups * _GROUP + torch.arange(_GROUP, device=device)
    rest = torch.arange(width, device=device)[:, None] * ids + torch.arange(whole, ids, device=device)
    places = torch.cat([members.flatten(1), rest.flatten().expand(sentences, -1)], dim=1)
    best, picks = (log_probs.flatten(1).gather(1, places) + sums[:, :, 0].gather(1, places // ids)).topk(count)
    return best, places.gather(1, picks)


def beam_search(decoding: Decoding) -> list[list[Hypothesis]]:
    """The best hypotheses for each sentence, best first."""
    search, limits, device = decoding.search, decoding.limits, decoding.source.device
    beam, keeps_best = search.beam, search.no_early_stop or search.beam_rules.stop != "fairseq"
    cuts = search.beam_rules.at_limit == "cut"  # Then the last token need not be `</s>`, and none follows it.
    limits = [max(limit - cuts, len(prefix)) for limit, prefix in zip(limits, decoding.prefixes, strict=True)]
    limits = list(map(min, limits, decoding.limits))
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    # One row per hypothesis: a sentence has one at first, and up to `beam` after that.
    tokens = decoding.source.new_full((len(limits), 1), EOS)
    sums = torch.zeros(len(limits), 1, device=device)  # Log-probability after each token.

    for step in range(max(limits) + 1):
        live, log_probs = decoding.live, decoding.log_probabilities(tokens)
        _, width, ids = log_probs.shape
        best, choices = best_continuations(log_probs, sums[:, -1].view(-1, width, 1), 2 * beam)
        parents = choices // ids + torch.arange(len(live), device=device)[:, None] * width
        words = choices % ids

        ends = words == EOS
        if cuts:
            ends[[row for row, sentence in enumerate(live) if step == limits[sentence]]] = True
        rows, ranks = (ends & (best > -math.inf))[:, :beam].nonzero(as_tuple=True)
        if len(rows):
            origins = parents[rows, ranks]
            paths = torch.cat([sums[origins], best[rows, ranks, None]], dim=1)
            ids_so_far = torch.cat([tokens[origins, 1:], words[rows, ranks, None]], dim=1)
            endings = ids_so_far.tolist(), paths[:, -1].tolist(), paths.diff().tolist()
            for row, path, total, parts in zip(rows.tolist(), *endings, strict=True):
                if len(found := finished[live[row]]) < beam or keeps_best:
                    truncated = path[-1] != EOS or step == decoding.limits[live[row]]
                    if path[-1] != EOS:
                        path, parts = [*path, EOS], [*parts, 0.0]
                    found.append(Hypothesis(path, search.score(total, step + 1), parts, truncated))
                    found[:] = best_first(found, beam)

        best, picks = best.masked_fill(ends, -math.inf).topk(min(beam, best.shape[1]))
        parents, words = parents.gather(1, picks), words.gather(1, picks)
        going = [
            row
            for row, (sentence, leader) in enumerate(zip(live, best[:, 0].tolist(), strict=True))
            if step < limits[sentence] and _may_improve(finished[sentence], leader, step, limits[sentence], search)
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


def _may_improve(finished: list[Hypothesis], leading_sum: float, step: int, limit: int, search: Search) -> bool:
    if len(finished) < search.beam:
        return leading_sum > -math.inf
    stop = search.beam_rules.stop
    if search.no_early_stop:
        length = limit if stop == "fairseq" else limit + 1 if search.lenpen > 0 else step + 1
        return finished[-1].score < search.score(leading_sum, length)
    return stop == "heuristic" and finished[-1].score < search.score(leading_sum, step + 1)
