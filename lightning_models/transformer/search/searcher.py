"""From any number of sentences to their translations: checking, batching, and lines that are blank or too long."""

import math
import operator
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch

from lightning_models import kernels
from lightning_models.core.reporting import first_few, progress_bar
from lightning_models.errors import InputError
from lightning_models.files.text import MAX_LINE_LENGTH
from lightning_models.transformer.batch import Pairs, pad
from lightning_models.transformer.network.encoder_decoder import TransformerNetwork
from lightning_models.transformer.network.stepping import Stepper
from lightning_models.transformer.search.beam import beam_search
from lightning_models.transformer.search.constraints import Phrase, constrained_search, word_boundaries
from lightning_models.transformer.search.decoding import Decoding, Hypothesis, Search
from lightning_models.transformer.search.sampling import sample
from lightning_models.transformer.text.vocabulary import EOS, PAD, Vocabulary

_TOKENS_PER_BATCH, _TOKENS_ON_DEVICE = 8192, 1 << 17  # Source tokens times beam.
_SHORTEST = 16  # A shorter sentence counts as this long.
_LOGITS_PER_BATCH = 1 << 24
_CONSTRAINED_BEAM = 10  # The beam is shared among the degrees of progress, so a narrow one leaves each too little.
_SENTENCE_ENDS = tuple(".!?。！？")
_Ids = list[list[int]]


@dataclass(frozen=True)
class Translation:
    """A text's translation, with the search's score for it. That of several sentences is their mean."""

    text: str
    score: float = 0.0
    truncated: bool = False
    """The length limit ended it."""
    split: bool = False
    """A sentence was longer than the network takes, and was translated in parts."""
    mended: bool = False
    """The model could not be brought to keep its source's numbers or placeholders, so they were set right for it."""


def best_combinations(
    parts: Sequence[Sequence[Translation]], count: int, join: Callable[[list[str]], str]
) -> list[Translation]:
    """The best ways to take one from each n-best list."""
    best: list[tuple[float, list[Translation]]] = [(0.0, [])]
    for choices in parts:
        longer = [(total + one.score, [*chosen, one]) for total, chosen in best for one in choices]
        best = sorted(longer, key=lambda entry: -entry[0])[:count]
    return [
        Translation(
            join([one.text for one in chosen]),
            total / max(len(chosen), 1),
            any(one.truncated for one in chosen),
            any(one.split for one in chosen),
            any(one.mended for one in chosen),
        )
        for total, chosen in best
    ]


@dataclass
class Speed:
    """What has been searched for, and how long that took."""

    sentences: int = 0
    tokens: int = 0
    seconds: float = 0.0

    @classmethod
    def over_ranks(cls, ranks: Sequence["Speed"]) -> "Speed":
        counts = sum(rank.sentences for rank in ranks), sum(rank.tokens for rank in ranks)
        return cls(*counts, max(rank.seconds for rank in ranks))

    def __str__(self) -> str:
        return (
            f"Translated {self.sentences:,} sentences into {self.tokens:,} tokens in {self.seconds:.1f} s: "
            f"{self.sentences / self.seconds:,.1f} sentences/s, {self.tokens / self.seconds:,.0f} tokens/s."
        )


def checked_text(sentences: Iterable[str], name: str) -> list[str]:
    listed = [sentences] if isinstance(sentences, str) else list(sentences)
    for number, sentence in enumerate(listed):
        if not isinstance(sentence, str):
            raise InputError(f"{name}[{number}] is a {type(sentence).__name__}, not text. For ids, use `generate`.")
        if len(sentence) > MAX_LINE_LENGTH:
            raise InputError(f"{name}[{number}] has over {MAX_LINE_LENGTH:,} characters. Split it into sentences.")
    return listed


def _checked_ids(lists: Iterable[Any], name: str, size: int, limit: int) -> _Ids:
    """From lists, arrays or tensors, without their padding."""
    checked = []
    for number, given in enumerate(lists):
        try:
            ids = [operator.index(token) for token in (given.tolist() if hasattr(given, "tolist") else given)]
        except TypeError:
            raise InputError(f"{name}[{number}] is not a list of integers. For text, use `translate`.") from None
        ids = [token for token in ids if token != PAD]
        if ids and (min(ids) < 0 or max(ids) >= size):
            raise InputError(f"{name}[{number}] has an id outside 0 to {size - 1}. Use this model's vocabulary.")
        if len(ids) > limit:
            raise InputError(f"{name}[{number}] has {len(ids):,} ids, and the model takes {limit:,}. Split it.")
        checked.append(ids)
    return checked


@dataclass
class Searcher:
    """Networks that share a vocabulary, and how to search with them."""

    networks: Sequence[TransformerNetwork]
    vocabulary: Vocabulary
    search: Search
    speed: Speed = field(default_factory=Speed)
    is_second_try: bool = False  # Then only its time counts in `speed`.

    @property
    def max_positions(self) -> int:
        return min(network.architecture.max_positions for network in self.networks)

    @property
    def _device(self) -> torch.device:
        return next(self.networks[0].parameters()).device

    @property
    def _target_start(self) -> list[int]:
        return self.vocabulary.starts.get("target", [])

    def encode(self, sentences: Sequence[str]) -> _Ids:
        return self.vocabulary.encode([*map(self.vocabulary.in_known_characters, sentences)], "source")

    def generate(self, source_ids: Iterable[Any], prefixes: Iterable[Any] | None) -> list[list[Hypothesis]]:
        sources = _checked_ids(source_ids, "source_ids", len(self.vocabulary.source_symbols), self.max_positions)
        for number, ids in enumerate(sources):
            if ids[-1:] != [EOS]:
                raise InputError(f"source_ids[{number}] must end in </s>, which is id {EOS}.")
        return self._search(sources, self.checked_prefixes(prefixes, len(sources)))

    def checked_prefixes(self, prefixes: Iterable[Any] | None, count: int) -> _Ids:
        if prefixes is None:
            return [[]] * count
        checked = _checked_ids(prefixes, "prefixes", len(self.vocabulary.target_symbols), self.max_positions)
        if len(checked) != count:
            raise InputError(
                f"There are {count:,} sources and {len(checked):,} prefixes. Give each one, if only empty."
            )
        return checked

    @property
    def _batch_tokens(self) -> int:
        """On a device, as many as keep the search within a quarter of its memory."""
        if (memory := kernels.device_memory_bytes(self._device)) is None:
            return _TOKENS_PER_BATCH
        length = self.search.max_len_a + self.search.max_len_b / _SHORTEST  # Of the target, for each source token.
        decoders = [network.architecture.of_decoder() for network in self.networks]
        # Keys and values are there twice while they are reordered, and so are the logits of an ensemble.
        cache = sum(sizes.decoder_layers * sizes.dim for sizes in decoders) * (4 * length + 2)
        logits = 2 * len(decoders) * len(self.vocabulary.target_symbols) / _SHORTEST
        return min(int(memory / 4 / (4 * (cache + logits))), _TOKENS_ON_DEVICE)

    def _search(
        self, sources: _Ids, prefixes: _Ids, phrases: Sequence[Sequence[Phrase]] | None = None
    ) -> list[list[Hypothesis]]:
        """Search in batches of similar length, and answer in the order given."""
        search, given, start = self.search, self._target_start, time.perf_counter()
        if phrases is not None:
            search = replace(search, beam=max(search.beam, _CONSTRAINED_BEAM))
            boundaries = word_boundaries(self.vocabulary)
        lengths, tokens, device = [*map(len, sources)], self._batch_tokens // search.beam, self._device
        prefixes = (
            [[*chain(*self.vocabulary.split_start(prefix, "target"))] for prefix in prefixes] if given else prefixes
        )

        def start_batch(indices: list[int]) -> Decoding:
            source, forced = pad([sources[index] for index in indices]).to(device), [prefixes[n] for n in indices]
            room = None if phrases is None else [sum(map(len, phrases[index])) for index in indices]
            return Decoding(steppers, source, search, forced, given=len(given), room=room)

        def search_share(share: Iterator[int]) -> dict[int, list[Hypothesis]]:
            order, lists = list[int](), list[list[Hypothesis]]()

            def batches() -> Iterator[Decoding]:
                for indices in _batches(share, lengths, tokens):
                    order.extend(indices)
                    yield start_batch(indices)
                    bar.update(len(indices))

            if phrases is None and not search.sampling:
                lists = beam_search(batches())
            elif phrases is None:
                lists = [*chain.from_iterable(map(sample, batches()))]
            else:
                for batch in batches():
                    lists += constrained_search(batch, [phrases[n] for n in order[len(lists) :]], boundaries)
                    del batch  # A device must not hold it beside the next.
            return dict(zip(order, lists, strict=True))

        with progress_bar("Translating", len(sources), "sentences") as bar, torch.inference_mode():
            steppers = [*map(Stepper, self.networks)]
            found = ChainMap(*kernels.deal_to_threads(search_share, _longest_first(lengths), device))
        if not self.is_second_try:
            self.speed.sentences += len(sources)
            self.speed.tokens += sum(len(hypotheses[0].tokens) for hypotheses in found.values() if hypotheses)
        self.speed.seconds += time.perf_counter() - start
        return [found[index] for index in range(len(sources))]

    def _as_text(self, hypotheses: list[Hypothesis], split: bool = False) -> list[Translation]:
        return [Translation(self.vocabulary.decode(one.tokens), one.score, one.truncated, split) for one in hypotheses]

    def translate(self, sources: _Ids, prefixes: _Ids | None = None) -> list[list[Translation]]:
        """An n-best list for each source, of any length; a blank one gives a blank one."""
        lines = [list(_parts(ids, self.max_positions, self.vocabulary)) for ids in sources]
        starts = zip(lines, self.checked_prefixes(prefixes, len(lines)), strict=True)
        forced = [[] if number else prefix for parts, prefix in starts for number in range(len(parts))]
        results = iter(self._search([part for parts in lines for part in parts], forced))
        lists = [[self._as_text(next(results), len(parts) > 1) for _ in parts] for parts in lines]
        return [best_combinations(parts, self.search.nbest, lambda texts: " ".join(texts).strip()) for parts in lists]

    def translate_with(
        self, sources: _Ids, prefixes: _Ids, phrases: Sequence[Sequence[Phrase]]
    ) -> list[list[Translation]]:
        """N-best lists that hold each source's phrases. A list is empty if the network has no room for them."""
        fitting = [number for number, ids in enumerate(sources) if len(ids) <= self.max_positions]
        lists = self._search(
            [sources[n] for n in fitting], [prefixes[n] for n in fitting], [phrases[n] for n in fitting]
        )
        found = dict(zip(fitting, lists, strict=True))
        return [self._as_text(found.get(number, [])) for number in range(len(sources))]

    def token_scores(self, sources: _Ids, targets: _Ids) -> list[list[float]]:
        """The log-probability of each target token after the language's. Long sides are cut to `max_positions`."""
        sources, targets = ([ids[: self.max_positions] for ids in side] for side in (sources, targets))
        lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
        budget = min(_TOKENS_PER_BATCH, _LOGITS_PER_BATCH // len(self.vocabulary.target_symbols))
        scores: dict[int, list[float]] = {}
        with torch.inference_mode():
            for indices in _batches(iter(_longest_first(lengths)), lengths, budget):
                pairs = Pairs.of([sources[n] for n in indices], [targets[n] for n in indices]).to(self._device)
                logits = (network(pairs.source, pairs.previous) for network in self.networks)
                each = torch.stack(
                    [values.float().log_softmax(2).gather(2, pairs.target[:, :, None]) for values in logits]
                )
                rows = (each.logsumexp(0)[:, :, 0] - math.log(len(self.networks))).tolist()
                scores |= {
                    n: row[len(self._target_start) : len(targets[n])] for n, row in zip(indices, rows, strict=True)
                }
        return [scores[index] for index in range(len(sources))]


def _longest_first(lengths: list[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def _batches(order: Iterator[int], lengths: list[int], tokens: int) -> Iterator[list[int]]:
    """Runs of `order`, which has the indices of `lengths` with the longest first."""
    for first in order:
        yield [first, *islice(order, max(tokens // max(lengths[first], _SHORTEST) - 1, 0))]


def _parts(ids: list[int], limit: int, vocabulary: Vocabulary) -> Iterator[list[int]]:
    """A source as it is or, if too long, cut after each sentence's end and wherever else it must be."""
    start, body = vocabulary.split_start(ids[:-1], "source")
    if len(start) + len(body) < limit:
        yield from [[*start, *body, EOS]] if body else []
        return
    part: list[int] = []
    for token in body:
        part.append(token)
        if len(start) + len(part) >= limit - 1 or vocabulary.source_symbols[token].endswith(_SENTENCE_ENDS):
            yield [*start, *part, EOS]
            part = []
    yield from [[*start, *part, EOS]] if part else []


def report_limits(translations: Sequence[Translation], numbers: Iterable[int], warn: Callable[[str], object]) -> None:
    """Name the lines, numbered from 0 in `numbers`, that met a limit or were mended."""
    lines = list(zip((number + 1 for number in numbers), translations, strict=True))
    if truncated := [line for line, translation in lines if translation.truncated]:
        warn(
            f"{len(truncated):,} of {len(lines):,} translations reached the length limit "
            f"(lines {first_few(truncated)}). If the model is well trained, raise max_len_a or max_len_b."
        )
    if split := [line for line, translation in lines if translation.split]:
        warn(f"Lines longer than max_positions were translated in parts: {first_few(split)}.")
    if mended := [*dict.fromkeys(line for line, translation in lines if translation.mended)]:
        warn(
            f"The model lost or invented numbers, names or placeholders in {len(mended):,} of {len(lines):,} lines. "
            f"They are mended, so check their wording: {first_few(mended, 50)}."
        )
