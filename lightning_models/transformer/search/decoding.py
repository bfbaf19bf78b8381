"""What beam search and sampling share: their settings, their results, and the next token's distribution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor

from lightning_models import kernels
from lightning_models.core.settings import check_choices, check_range
from lightning_models.errors import InputError
from lightning_models.transformer.network.stepping import ArraySteps, Stepper
from lightning_models.transformer.text.vocabulary import BOS, EOS, PAD, UNK

DAMAGED = "The model gives no finite probabilities, so its weights are damaged. Use another checkpoint."


@dataclass(frozen=True)
class BeamRules:
    """Where programs differ in their beam search. Importing a model of Transformers sets its own rules.

    Args:
        stop: `fairseq` and `early` stop once `beam` hypotheses have ended; `early` keeps the best of that last step's.
            `heuristic` goes on while a live hypothesis, scored as it stands, beats the worst of them.
        at_limit: At the length limit `</s>` is `scored` like any token, or `forced` at no cost, or the text is `cut`.
        renormalize: Share the probability of banned tokens among the others.
    """

    stop: Literal["fairseq", "early", "heuristic"] = "fairseq"
    at_limit: Literal["scored", "forced", "cut"] = "scored"
    renormalize: bool = False

    def __post_init__(self) -> None:
        check_choices(self)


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
    sampling_topp: float = 1.0
    no_repeat_ngram_size: int = 0
    beam_rules: BeamRules = field(default_factory=BeamRules)
    beam_margin: float | None = None

    def __post_init__(self) -> None:
        check_range(self, "beam", "nbest", low=1, below=1025)
        check_range(self, "min_len", "max_len_a", "max_len_b", "sampling_seed", "no_repeat_ngram_size", low=0)
        check_range(self, "lenpen", low=-10, below=10)
        check_range(self, "sampling_topk", low=1)
        check_range(self, "sampling_temperature", "beam_margin", low=1e-6)
        if self.nbest > self.beam:
            raise InputError(f"nbest ({self.nbest}) cannot exceed beam ({self.beam}). Widen the beam.")
        if isinstance(self.sampling_topp, str) or not 0 < self.sampling_topp <= 1:
            raise InputError(f"sampling_topp must be above 0 and at most 1, but it is {self.sampling_topp!r}.")
        for name in ("sampling_topk", "sampling_topp", "sampling_temperature", "sampling_seed"):
            if not self.sampling and getattr(self, name) != getattr(Search, name):
                raise InputError(f"{name} needs sampling. Set it to true.")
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


def _ban_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """In [rows, ids], rule out what would repeat `size` of a row's `tokens` [rows, length]."""
    earlier = tokens.unfold(1, size, 1)  # [rows, places, size]
    matches = (earlier[:, :, :-1] == tokens[:, None, tokens.shape[1] - size + 1 :]).all(2)
    log_probs.scatter_(1, earlier[:, :, -1].masked_fill(~matches, PAD), -math.inf)


class Decoding:
    """A batch of sources [sentences, length] being decoded by one network, or by the mean of several."""

    def __init__(
        self,
        networks: Sequence[Stepper],
        source: Tensor,
        search: Search,
        prefixes: Sequence[Sequence[int]] | None = None,
        *,
        given: int = 0,
        room: Sequence[int] | None = None,
    ) -> None:
        """The first `given` tokens of each prefix cost nothing. `room` lengthens each sentence's limit."""
        self.networks, self.source, self.search, self.given = networks, source, search, given
        self.prefixes = list(prefixes or [()] * len(source))
        longest = min(network.architecture.max_positions for network in networks) - 1
        sizes = zip((source != PAD).sum(1).tolist(), self.prefixes, room or [0] * len(source), strict=True)
        self.limits = [
            min(max(int(search.max_len_a * length + search.max_len_b), len(prefix)) + more, longest)
            for length, prefix, more in sizes
        ]
        """The step at which each sentence must end."""
        self.live = list(range(len(source)))
        """The sentences that are still in the batch."""
        self.steps = [0] * len(source)
        """How many tokens each live sentence has. They differ only after `take_over`."""
        self.starts = np.arange(len(source) + 1)
        """Each live sentence's first row of hypotheses, and then the number of rows."""
        self.ceilings: np.ndarray | None = None
        """Bounds on the latest log-probabilities, for `kernels.best_sums`."""
        self._states = [network.start(source) for network in networks]
        self.is_ragged = all(isinstance(state, ArraySteps) for state in self._states)
        """Whether sentences may differ in their number of hypotheses, and in their steps."""

    def log_probabilities(self, tokens: np.ndarray) -> Tensor:
        """From the hypotheses so far, `</s>` first [rows, step + 1], to [rows, ids].

        Where the steps differ, shorter rows begin with padding in place of `</s>`.
        """
        log_probs, *others = each = [state.logits(tokens[:, -1]) for state in self._states]
        self.ceilings, *_ = map(kernels.log_softmax_, each)
        if others:
            log_probs = torch.stack(each).logsumexp(0) - math.log(len(self.networks))
        if others or self.search.unkpen < 0 or self.search.beam_rules.renormalize:
            self.ceilings = None
        log_probs = self._with_bans(log_probs, tokens)
        self.steps = [step + 1 for step in self.steps]
        if self.search.beam_rules.renormalize:
            log_probs -= log_probs.logsumexp(1, keepdim=True).nan_to_num_(neginf=0)
        return log_probs

    def _rows(self, place: int) -> range:
        return range(self.starts[place], self.starts[place + 1])

    def _with_bans(self, log_probs: Tensor, tokens: np.ndarray) -> Tensor:
        """Apply bans and penalties in place. A prefix or the limit overrides them."""
        search, forced, free = self.search, dict[int, int](), list[bool]()
        for place, (sentence, step) in enumerate(zip(self.live, self.steps, strict=True)):
            if step == self.limits[sentence] or step < len(self.prefixes[sentence]):
                word = EOS if step == self.limits[sentence] else self.prefixes[sentence][step]
                is_free = step < self.given or (word == EOS and search.beam_rules.at_limit != "scored")
                forced |= dict.fromkeys(self._rows(place), word)
                free += [is_free] * len(self._rows(place))
        if search.unkpen:
            log_probs[:, UNK] -= search.unkpen
        rows, words = map(self.on_device, (list(forced), list(forced.values()))) if forced else (None, None)
        kept = log_probs[rows, words] if forced else None
        log_probs.select(1, PAD).fill_(-math.inf)
        if search.sampling and self.networks[0].architecture.variant.start_token != "pad":  # Marian has no `<s>`.
            log_probs[:, BOS].fill_(-math.inf)
        if 0 < search.no_repeat_ngram_size < tokens.shape[1]:
            _ban_repeats(log_probs, self.on_device(tokens[:, 1:]), search.no_repeat_ngram_size)
        if min(self.steps) < search.min_len:
            short = [row for place, step in enumerate(self.steps) if step < search.min_len for row in self._rows(place)]
            log_probs[:, EOS].index_fill_(0, self.on_device(short), -math.inf)
        if kept is not None and rows is not None:
            if any(free):
                kept[self.on_device(np.flatnonzero(free))] *= 0  # Damaged weights still show as NaN.
                self.ceilings = None
            log_probs.index_fill_(0, rows, -math.inf)
            log_probs[rows, words] = kept
        return log_probs

    def on_device(self, values: list[int] | np.ndarray) -> Tensor:
        return kernels.on_device(values, self.source.device)

    def select(self, parents: np.ndarray, going: list[int]) -> None:
        """Go on with these rows of hypotheses, in their sentences' order. `going` are those sentences' places."""
        owners = self.starts.searchsorted(parents, "right") - 1
        for state in self._states:
            state.select(parents, going if len(going) < len(self.live) else None)
        self.starts = owners.searchsorted([*going, len(self.live)])
        self.live, self.steps = [self.live[place] for place in going], [self.steps[place] for place in going]

    def take_over(self, other: "Decoding") -> None:
        """Add the live sentences of `other` after these. Both are ragged, and have begun."""
        self.live += range(len(self.limits), len(self.limits) + len(other.live))
        self.limits += [other.limits[sentence] for sentence in other.live]
        self.prefixes += [other.prefixes[sentence] for sentence in other.live]
        self.steps += other.steps
        self.starts = np.concatenate([self.starts[:-1], other.starts + self.starts[-1]])
        for ours, theirs in zip(self._states, other._states, strict=True):
            cast(ArraySteps, ours).take_over(cast(ArraySteps, theirs))
