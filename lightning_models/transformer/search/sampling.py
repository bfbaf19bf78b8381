"""Drawing translations at random. A sentence's draws follow from the seed and its own ids, and not from its batch."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_models.core.randomness import derive_seed
from lightning_models.errors import InputError
from lightning_models.transformer.search.decoding import DAMAGED, Decoding, Hypothesis, Search, best_first
from lightning_models.transformer.text.vocabulary import EOS, PAD


def _draw(log_probs: Tensor, uniform: Tensor, search: Search) -> Tensor:
    """From [sentences, samples, ids] and [sentences, samples, 1] in [0, 1) to ids [sentences, samples, 1]."""
    choices = None
    if search.sampling_topk is not None or search.sampling_topp < 1:
        log_probs, choices = log_probs.topk(min(search.sampling_topk or log_probs.shape[2], log_probs.shape[2]))
    weights = (log_probs / search.sampling_temperature).softmax(2)
    if search.sampling_topp < 1:  # The nucleus ends with the token that takes it to that share.
        weights = weights * (weights.cumsum(2) - weights < search.sampling_topp)
    ends = weights.cumsum(2)
    # The first id whose share ends past the draw. Should rounding leave none, the likeliest stands in.
    is_past = (ends > uniform * ends[:, :, -1:]) & (weights > 0)
    picks = torch.where(is_past, 2.0, weights).argmax(2, keepdim=True)
    return picks if choices is None else choices.gather(2, picks)


def sample(decoding: Decoding) -> list[list[Hypothesis]]:
    """The best of `beam` independent samples for each sentence, best first."""
    search, source, count = decoding.search, decoding.source, decoding.search.beam
    generators = [
        np.random.default_rng(derive_seed(search.sampling_seed, *(token for token in ids if token != PAD)))
        for ids in source.tolist()
    ]
    paths: list[list[list[tuple[int, float]]]] = [[[] for _ in range(count)] for _ in generators]
    history = np.full((len(source), 1), EOS)
    for _ in range(max(decoding.limits) + 1):
        live, log_probs = decoding.live, decoding.log_probabilities(history)
        log_probs = log_probs.view(len(live), -1, log_probs.shape[1]).expand(
            -1, count, -1
        )  # At first one row serves all.
        uniform = np.stack([generators[sentence].random((count, 1), np.float32) for sentence in live])
        words = _draw(log_probs, torch.from_numpy(uniform).to(source.device), search)
        drawn = words.squeeze(2).tolist(), log_probs.gather(2, words).squeeze(2).tolist()
        for sentence, tokens, scores in zip(live, *drawn, strict=True):
            for path, token, score in zip(paths[sentence], tokens, scores, strict=True):
                if not path or path[-1][0] != EOS:
                    if not math.isfinite(score):
                        raise InputError(DAMAGED)
                    path.append((token, score))
        going = [row for row, sentence in enumerate(live) if any(path[-1][0] != EOS for path in paths[sentence])]
        if not going:
            break
        width = len(history) // len(live)
        rows = (np.array(going)[:, None] * width + np.arange(count) % width).ravel()
        decoding.select(rows, going)
        history = np.column_stack([history[rows], np.ravel([drawn[0][row] for row in going])])
    return [
        best_first([_hypothesis(path, limit, search) for path in samples], search.nbest)
        for samples, limit in zip(paths, decoding.limits, strict=True)
    ]


def _hypothesis(path: list[tuple[int, float]], limit: int, search: Search) -> Hypothesis:
    tokens, scores = [token for token, _ in path], [score for _, score in path]
    return Hypothesis(tokens, search.score(sum(scores), len(path)), scores, truncated=len(path) > limit)
