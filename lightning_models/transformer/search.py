"""Beam search. Each sentence gets what it would get alone, whatever shares its batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_models.errors import InputError
from lightning_models.settings import check_range
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.vocabulary import EOS, PAD, UNK


@dataclass(frozen=True)
class Search:
    """How translations are searched for."""

    beam: int = 4
    nbest: int = 1
    lenpen: float = 1.0
    unkpen: float = 0.0
    unnormalized: bool = False
    min_len: int = 1
    max_len_a: float = 2.0
    max_len_b: int = 30

    def __post_init__(self) -> None:
        check_range(self, "beam", "nbest", low=1, below=1025)
        check_range(self, "min_len", "max_len_a", "max_len_b", low=0)
        check_range(self, "lenpen", low=-10, below=10)
        if self.nbest > self.beam:
            raise InputError(f"nbest ({self.nbest}) cannot exceed beam ({self.beam}). Widen the beam.")

    def score(self, log_probability: float, length: int) -> float:
        return log_probability if self.unnormalized else log_probability / math.pow(length, self.lenpen)


@dataclass(frozen=True)
class Hypothesis:
    """One translation: its ids ending in `</s>`, its score, and whether the length limit ended it."""

    tokens: list[int]
    score: float
    positional_scores: list[float]
    truncated: bool


def beam_search(network: TransformerNetwork, source: Tensor, search: Search) -> list[list[Hypothesis]]:
    """The best hypotheses, best first, for each row of `source` [sentences, length]."""
    device, beam = source.device, search.beam
    longest = network.architecture.max_positions - 1
    limits = [min(int(search.max_len_a * n + search.max_len_b), longest) for n in (source != PAD).sum(1).tolist()]
    finished: list[list[Hypothesis]] = [[] for _ in limits]
    live = list(range(len(limits)))  # The sentences that are still in the batch.
    state = network.start(source)
    # One row per hypothesis: a sentence has one at first, and up to `beam` after that.
    tokens = source.new_full((len(live), 1), EOS)
    sums = torch.zeros(len(live), 1, device=device)  # Log-probability after each token.

    for step in range(max(limits) + 1):
        log_probs = network.output(network.decoder(tokens[:, -1:], state)).log_softmax(2, dtype=torch.float32)
        ids = log_probs.shape[2]
        log_probs = log_probs.view(len(live), -1, ids)  # [sentences, hypotheses, ids]
        width = log_probs.shape[1]
        _constrain(log_probs, search, step, [row for row, sentence in enumerate(live) if limits[sentence] == step])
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
            for row, prefix, total, parts in zip(rows.tolist(), *endings, strict=True):
                if len(found := finished[live[row]]) < beam:
                    score = search.score(total, step + 1)
                    found.append(Hypothesis([*prefix, EOS], score, parts, truncated=step == limits[live[row]]))

        going = [row for row, sentence in enumerate(live) if len(finished[sentence]) < beam and step < limits[sentence]]
        if not going:
            break
        best, picks = best.masked_fill(ends, -math.inf).topk(min(beam, best.shape[1]))
        parents, words = parents.gather(1, picks), words.gather(1, picks)
        kept = None
        if len(going) < len(live):
            kept = torch.tensor(going, device=device)
            best, parents, words = best[kept], parents[kept], words[kept]
            live = [live[row] for row in going]
        parents = parents.flatten()
        state.select(parents, kept)
        tokens = torch.cat([tokens[parents], words.view(-1, 1)], dim=1)
        sums = torch.cat([sums[parents], best.view(-1, 1)], dim=1)

    if not all(finished):
        raise InputError("The model gives no finite probabilities, so its weights are damaged. Use another checkpoint.")
    return [sorted(found, key=lambda hypothesis: -hypothesis.score)[: search.nbest] for found in finished]


def _constrain(log_probs: Tensor, search: Search, step: int, rows_at_limit: list[int]) -> None:
    """Apply bans and penalties in place. The length limit overrides `min_len`; nothing is renormalised."""
    endings = log_probs[rows_at_limit, :, EOS] if rows_at_limit else None
    log_probs[:, :, PAD] = -math.inf
    if search.unkpen:
        log_probs[:, :, UNK] -= search.unkpen
    if step < search.min_len:
        log_probs[:, :, EOS] = -math.inf
    if endings is not None:
        log_probs[rows_at_limit] = -math.inf
        log_probs[rows_at_limit, :, EOS] = endings
