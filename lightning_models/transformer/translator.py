"""From any number of sentences to their translations: checking, batching, and lines that are blank or too long."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from lightning_models import kernels
from lightning_models.errors import InputError
from lightning_models.reporting import first_few, progress_bar
from lightning_models.storage.text import MAX_LINE_LENGTH
from lightning_models.transformer.batch import pad
from lightning_models.transformer.decoding import Decoding, Hypothesis, Search
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.sampling import sample
from lightning_models.transformer.search import beam_search
from lightning_models.transformer.vocabulary import EOS, PAD, Vocabulary

_TOKENS_PER_BATCH = 8192  # Source tokens times beam.
_SENTENCE_ENDS = tuple(".!?。！？")
_Ids = list[list[int]]


@dataclass(frozen=True)
class Translation:
    text: str
    truncated: bool
    """The length limit ended it."""
    split: bool
    """The source was longer than the network takes, and was translated in parts."""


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
class Translator:
    """Networks that share a vocabulary, and how to search with them."""

    networks: Sequence[TransformerNetwork]
    vocabulary: Vocabulary
    search: Search
    speed: Speed = field(default_factory=Speed)
    is_in_training: bool = False

    @property
    def _limit(self) -> int:
        return min(network.architecture.max_positions for network in self.networks)

    def generate(self, source_ids: Iterable[Any], prefixes: Iterable[Any] | None) -> list[list[Hypothesis]]:
        sources = _checked_ids(source_ids, "source_ids", len(self.vocabulary.source_symbols), self._limit)
        for number, ids in enumerate(sources):
            if ids[-1:] != [EOS]:
                raise InputError(f"source_ids[{number}] must end in </s>, which is id {EOS}.")
        return self._search(sources, self._checked_prefixes(prefixes, len(sources)))

    def _checked_prefixes(self, prefixes: Iterable[Any] | None, count: int) -> _Ids:
        if prefixes is None:
            return [[]] * count
        checked = _checked_ids(prefixes, "prefixes", len(self.vocabulary.target_symbols), self._limit)
        if len(checked) != count:
            raise InputError(
                f"There are {count:,} sources and {len(checked):,} prefixes. Give each one, if only empty."
            )
        return checked

    def _search(self, sources: _Ids, prefixes: _Ids) -> list[list[Hypothesis]]:
        """Search in batches of similar length, and answer in the order given."""
        search, start = self.search, time.perf_counter()
        batches, device = list(_batches(sources, search.beam)), next(self.networks[0].parameters()).device

        def search_batch(indices: list[int]) -> list[list[Hypothesis]]:
            source = pad([sources[index] for index in indices]).to(device)
            decoding = Decoding(self.networks, source, search, [prefixes[index] for index in indices])
            hypotheses = sample(decoding) if search.sampling else beam_search(decoding)
            bar.update(len(indices))
            return hypotheses

        with progress_bar("Translating", len(sources), "sentences") as bar, kernels.packing(self.networks):
            if self.is_in_training:
                results = [search_batch(indices) for indices in batches]
            else:
                results = kernels.map_in_threads(search_batch, batches, device)
        found = dict(zip(chain(*batches), chain(*results), strict=True))
        self.speed.sentences += len(sources)
        self.speed.tokens += sum(len(hypotheses[0].tokens) for hypotheses in found.values())
        self.speed.seconds += time.perf_counter() - start
        return [found[index] for index in range(len(sources))]

    def translate(self, sources: _Ids, prefixes: _Ids | None = None) -> list[Translation]:
        """Exactly one translation for each source, of any length; a blank one gives a blank one."""
        lines = [list(_parts(ids, self._limit, self.vocabulary.source_symbols)) for ids in sources]
        starts = zip(lines, self._checked_prefixes(prefixes, len(lines)), strict=True)
        forced = [[] if number else prefix for parts, prefix in starts for number in range(len(parts))]
        results = iter(self._search([part for parts in lines for part in parts], forced))
        translations = []
        for parts in lines:
            best = [next(results)[0] for _ in parts]
            text = self.vocabulary.decode([token for hypothesis in best for token in hypothesis.tokens])
            translations.append(Translation(text, any(hypothesis.truncated for hypothesis in best), len(parts) > 1))
        return translations


def _batches(sources: _Ids, beam: int) -> Iterator[list[int]]:
    """The sources' indices, longest first."""
    order, start = sorted(range(len(sources)), key=lambda index: -len(sources[index])), 0
    while start < len(order):
        size = max(_TOKENS_PER_BATCH // (beam * max(len(sources[order[start]]), 16)), 1)
        yield order[start : start + size]
        start += size


def _parts(ids: list[int], limit: int, symbols: list[str]) -> Iterator[list[int]]:
    """A source as it is or, if too long, cut after each sentence's end and wherever else it must be."""
    if len(ids) <= limit:
        yield from [ids] if len(ids) > 1 else []
        return
    part: list[int] = []
    for token in ids[:-1]:
        part.append(token)
        if len(part) == limit - 1 or symbols[token].endswith(_SENTENCE_ENDS):
            yield [*part, EOS]
            part = []
    yield from [[*part, EOS]] if part else []


def report_limits(translations: Sequence[Translation], numbers: Iterable[int], warn: Callable[[str], object]) -> None:
    """Name the lines, numbered from 0 in `numbers`, that met a limit."""
    lines = dict(zip((number + 1 for number in numbers), translations, strict=True))
    if truncated := [line for line, translation in lines.items() if translation.truncated]:
        warn(
            f"{len(truncated):,} of {len(lines):,} translations reached the length limit "
            f"(lines {first_few(truncated)}). If the model is well trained, raise max_len_a or max_len_b."
        )
    if split := [line for line, translation in lines.items() if translation.split]:
        warn(f"Lines longer than max_positions were translated in parts: {first_few(split)}.")
