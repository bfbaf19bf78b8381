"""From any number of sentences to their translations: checking, batching, and lines that are blank or too long."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_models.errors import InputError
from lightning_models.reporting import first_few, progress_bar
from lightning_models.storage.text import MAX_LINE_LENGTH
from lightning_models.transformer.batch import pad
from lightning_models.transformer.network import TransformerNetwork
from lightning_models.transformer.search import Hypothesis, Search, beam_search
from lightning_models.transformer.vocabulary import EOS, PAD, Vocabulary

_TOKENS_PER_BATCH = 8192  # Source tokens times beam.
_SENTENCE_ENDS = tuple(".!?。！？")


@dataclass(frozen=True)
class Translation:
    text: str
    truncated: bool
    """The length limit ended it."""
    split: bool
    """The source was longer than the network takes, and was translated in parts."""


def checked_ids(sources: Iterable[Any], network: TransformerNetwork) -> list[list[int]]:
    """Lists of source ids from lists, arrays or tensors, without their padding."""
    size, limit = network.encoder.embedding.tokens.num_embeddings, network.architecture.max_positions
    checked = []
    for number, source in enumerate(sources):
        try:
            ids = [operator.index(token) for token in (source.tolist() if hasattr(source, "tolist") else source)]
        except TypeError:
            raise InputError(f"source_ids[{number}] is not a list of integers. For text, use `translate`.") from None
        ids = [token for token in ids if token != PAD]
        if not ids or ids[-1] != EOS:
            raise InputError(f"source_ids[{number}] must end in </s>, which is id {EOS}.")
        if min(ids) < 0 or max(ids) >= size:
            raise InputError(f"source_ids[{number}] has an id outside 0 to {size - 1}. Use this model's vocabulary.")
        if len(ids) > limit:
            raise InputError(f"source_ids[{number}] has {len(ids):,} ids, and the model takes {limit:,}. Split it.")
        checked.append(ids)
    return checked


def search_all(network: TransformerNetwork, sources: list[list[int]], search: Search) -> list[list[Hypothesis]]:
    """Search in batches of similar length, and answer in the order given."""
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    found: dict[int, list[Hypothesis]] = {}
    with progress_bar("Translating", len(sources), "sentences") as bar:
        while len(found) < len(order):
            size = max(_TOKENS_PER_BATCH // (search.beam * max(len(sources[order[len(found)]]), 16)), 1)
            indices = order[len(found) : len(found) + size]
            source = pad([sources[index] for index in indices]).to(network.output.weight.device)
            found.update(zip(indices, beam_search(network, source, search), strict=True))
            bar.update(len(indices))
    return [found[index] for index in range(len(sources))]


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


def translate_all(
    network: TransformerNetwork, vocabulary: Vocabulary, sentences: Sequence[str], search: Search
) -> list[Translation]:
    """Exactly one translation for each sentence; a blank sentence gives a blank one."""
    for number, sentence in enumerate(sentences):
        if not isinstance(sentence, str):
            raise InputError(f"sentences[{number}] is a {type(sentence).__name__}, not text. For ids, use `generate`.")
        if len(sentence) > MAX_LINE_LENGTH:
            raise InputError(f"sentences[{number}] has over {MAX_LINE_LENGTH:,} characters. Split it into sentences.")
    limit = network.architecture.max_positions
    lines = [list(_parts(ids, limit, vocabulary.source_symbols)) for ids in vocabulary.encode(sentences, "source")]
    results = iter(search_all(network, [part for parts in lines for part in parts], search))
    translations = []
    for parts in lines:
        best = [next(results)[0] for _ in parts]
        text = vocabulary.decode([token for hypothesis in best for token in hypothesis.tokens])
        translations.append(Translation(text, any(hypothesis.truncated for hypothesis in best), len(parts) > 1))
    return translations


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
