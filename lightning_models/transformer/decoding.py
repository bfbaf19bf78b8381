"""What beam search and sampling share: their settings, their results, and the next token's distribution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_models.errors import InputError
from lightning_models.settings import check_range
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.vocabulary import BOS, EOS, PAD, UNK

DAMAGED = "The model gives no finite probabilities, so its weights are damaged. Use another checkpoint."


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
    no_early_stop: bool = False
    sampling: bool = False
    sampling_topk: int | None = None
    sampling_temperature: float = 1.0
    sampling_seed: int = 0

    def __post_init__(self) -> None:
        check_range(self, "beam", "nbest", low=1, below=1025)
        check_range(self, "min_len", "max_len_a", "max_len_b", "sampling_seed", low=0)
        check_range(self, "lenpen", low=-10, below=10)
        check_range(self, "sampling_topk", low=1)
        check_range(self, "sampling_temperature", low=1e-6)
        if self.nbest > self.beam:
            raise InputError(f"nbest ({self.nbest}) cannot exceed beam ({self.beam}). Widen the beam.")
        if not self.sampling and (self.sampling_topk or self.sampling_temperature != 1 or self.sampling_seed):
            raise InputError("sampling_topk, sampling_temperature and sampling_seed need sampling. Set it to true.")
        if self.sampling and self.no_early_stop:
            raise InputError("no_early_stop is for beam search, and sampling replaces that. Turn one of them off.")

    def score(self, log_probability: float, length: int) -> float:
        return log_probability if self.unnormalized else log_probability / math.pow(length, self.lenpen)


@dataclass(frozen=True)
class Hypothesis:
    """One translation: its ids ending in `</s>`, its score, and whether the length limit ended it."""

    tokens: list[int]
    score: float
    positional_scores: list[float]
    truncated: bool


def best_first(found: list[Hypothesis], count: int) -> list[Hypothesis]:
    return sorted(found, key=lambda hypothesis: -hypothesis.score)[:count]


class Decoding:
    """A batch of sources [sentences, length] being decoded by one network, or by the mean of several."""

    def __init__(
        self,
        networks: Sequence[TransformerNetwork],
        source: Tensor,
        search: Search,
        prefixes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.networks, self.source, self.search = networks, source, search
        self.prefixes = prefixes or [()] * len(source)
        longest = min(network.architecture.max_positions for network in networks) - 1
        self.limits = [
            min(max(int(search.max_len_a * length + search.max_len_b), len(prefix)), longest)
            for length, prefix in zip((source != PAD).sum(1).tolist(), self.prefixes, strict=True)
        ]
        """The step at which each sentence must end."""
        self.live = list(range(len(source)))
        """The sentences that are still in the batch."""
        self._states = [network.start(source) for network in networks]

    def log_probabilities(self, latest: Tensor, step: int) -> Tensor:
        """From each hypothesis's `latest` token [rows, 1] to [live sentences, hypotheses, ids]."""
        pairs = zip(self.networks, self._states, strict=True)
        logits = (network.output(network.decoder(latest, state)).float() for network, state in pairs)
        log_probs, *others = (torch.log_softmax(values, 2, out=values) for values in logits)
        if others:
            log_probs = torch.stack([log_probs, *others]).logsumexp(0) - math.log(len(self.networks))
        return self._constrained(log_probs.view(len(self.live), -1, log_probs.shape[2]), step)

    def _constrained(self, log_probs: Tensor, step: int) -> Tensor:
        """Apply bans and penalties in place. A prefix or the limit overrides `min_len`; nothing is renormalised."""
        search, forced = self.search, {}
        for row, sentence in enumerate(self.live):
            if step == self.limits[sentence] or step < len(self.prefixes[sentence]):
                forced[row] = EOS if step == self.limits[sentence] else self.prefixes[sentence][step]
        if search.unkpen:
            log_probs[:, :, UNK] -= search.unkpen
        rows, words = list(forced), list(forced.values())
        kept = log_probs[rows, :, words] if forced else None
        log_probs[:, :, BOS if search.sampling else PAD : PAD + 1] = -math.inf
        if step < search.min_len:
            log_probs[:, :, EOS] = -math.inf
        if kept is not None:
            log_probs[rows] = -math.inf
            log_probs[rows, :, words] = kept
        return log_probs

    def select(self, parents: Tensor, going: list[int]) -> None:
        """Go on with the rows `going` of the live sentences, and with these rows of hypotheses."""
        kept = torch.tensor(going, device=parents.device) if len(going) < len(self.live) else None
        for state in self._states:
            state.select(parents, kept)
        self.live = [self.live[row] for row in going]
