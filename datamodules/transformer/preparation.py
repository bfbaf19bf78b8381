"""From a training corpus to its vocabulary and memory-mapped ids. Each step streams the text, and is cached."""

import itertools
import json
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightning_models.core.reporting import progress_bar, say
from lightning_models.datamodules.transformer.corpora import Corpus, Pair
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken
from lightning_models.files.cache import cached_folder, digest
from lightning_models.transformer.text.subwords import learn_subwords
from lightning_models.transformer.text.vocabulary import SIDES, UNK, Vocabulary, normalize

_CACHE_VERSION = 2
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 1000
_SAMPLE_CHARACTERS = 20_000_000  # Bounds the time and memory of learning a vocabulary.
_ENCODING_CHUNK = 5000


def _source_hash(source: str) -> int:
    return zlib.crc32(normalize(source, "source").encode())


def _is_empty(pair: Pair) -> bool:
    return not (pair[0].strip() and pair[1].strip())


def held_out_bound(source_hashes: ArrayLike, corpus: str) -> int:
    """The hash below which sources are kept for validation."""
    distinct = np.unique(source_hashes)
    if len(distinct) < 2:
        raise InputError(f"{corpus}: at least 2 different pairs are needed, one being for validation.")
    return int(distinct[min(max(round(len(distinct) * _HELD_OUT_SHARE), 1), _MOST_HELD_OUT)])


@dataclass(frozen=True)
class _Survey:
    usable: int
    empty: int
    first_empty_lines: list[int]
    characters: int
    held_out_below: int
    """Pairs whose source hashes to less are held out, so no copy of a validation source is trained on."""
    held_out: list[list[str]]
    broken: list[tuple[int, int, str]] = field(default_factory=list)
    """For each line that was read as blank: which of the corpus's files, its number, and what follows the name."""


class Sentences:
    """One side's ids, end to end in a memory-mapped file."""

    def __init__(self, folder: Path, side: str, dtype: type[np.integer[Any]]) -> None:
        self._place = folder, side, dtype
        self.lengths: NDArray[np.int32] = np.fromfile(folder / f"{side}.lengths", dtype=np.int32)
        self._ends = self.lengths.cumsum(dtype=np.int64)
        self._ids = np.asarray(np.memmap(folder / f"{side}.ids", dtype=dtype, mode="r"))

    def __reduce__(self) -> tuple[Any, ...]:  # A spawned worker maps the file again, and is not sent its contents.
        return type(self), self._place

    def __getitem__(self, index: int) -> NDArray[np.integer[Any]]:
        end = self._ends[index]
        return self._ids[end - self.lengths[index] : end]


class TrainingText:
    """A training corpus without its empty pairs and, if `hold_out` is set, without its validation pairs.

    Nor has it pairs with one of the `excluded` sentences on either side: those are another corpus's validation pairs.
    """

    def __init__(self, corpus: Corpus, cache_dir: Path, hold_out: bool, excluded: Iterable[str] = ()) -> None:
        self.corpus, self._cache_dir, self._hold_out = corpus, cache_dir, hold_out
        self._excluded = {normalize(sentence, "source") for sentence in excluded}

    @property
    def key(self) -> str:
        return digest(_CACHE_VERSION, self.corpus.digest, self._hold_out, sorted(self._excluded))

    def _folder(self, step: str, *inputs: object) -> Path:
        return self._cache_dir / f"{step}-{digest(self.key, *inputs)}"

    def _read(self, description: str, total: int | None = None) -> Iterator[Pair]:
        yield from progress_bar(description, total, "pairs", iterable=iter(self.corpus))

    @cached_property
    def survey(self) -> _Survey:
        """Reading it checks every line."""
        folder = cached_folder(self._folder("survey"), self._write_survey)
        return _Survey(**json.loads((folder / "survey.json").read_bytes()))

    def _write_survey(self, folder: Path) -> None:
        hashes, empty_lines, characters = array("I"), array("q"), 0
        files = self.corpus.files
        with gathering_broken() as items:
            for line, pair in enumerate(self._read("Checking"), 1):
                if _is_empty(pair):
                    empty_lines.append(line)
                else:
                    hashes.append(_source_hash(pair[0]))
                    characters += len(pair[0]) + len(pair[1])
            broken = [
                (files.index(x[0]), x[1], text.removeprefix(x[0]))
                for x, text in items.found.items()
                if isinstance(x, tuple) and x[0] in files
            ]
        if not hashes:
            raise InputError(f"There is no pair with text on both sides in {self.corpus.name}. Give a parallel corpus.")
        below = 0
        held_out: dict[int, list[str]] = {}
        if self._hold_out:
            below = held_out_bound(hashes, self.corpus.name)
            for pair in self._read("Holding out", len(hashes) + len(empty_lines)):
                if not _is_empty(pair) and _source_hash(pair[0]) < below:
                    held_out.setdefault(_source_hash(pair[0]), list(pair))
        survey = _Survey(
            len(hashes), len(empty_lines), list(empty_lines[:5]), characters, below, [*held_out.values()], broken
        )
        (folder / "survey.json").write_text(json.dumps(vars(survey)))

    def _pairs(self, description: str) -> Iterator[Pair]:
        below = self.survey.held_out_below
        for pair in self._read(description, self.survey.usable + self.survey.empty):
            is_excluded = self._excluded and any(normalize(side, "source") in self._excluded for side in pair)
            if not (_is_empty(pair) or is_excluded or (below and _source_hash(pair[0]) < below)):
                yield pair

    def learn_vocabulary(self, size: int, others: Sequence["TrainingText"] = ()) -> Vocabulary:
        """One vocabulary for all languages, from an even sample of these pairs and of the `others`."""

        def build(folder: Path) -> None:
            sentences = []
            for text in (self, *others):
                stride = text.survey.characters * (len(others) + 1) // _SAMPLE_CHARACTERS + 1
                for pair in itertools.islice(text._pairs("Sampling for the vocabulary"), 0, None, stride):
                    sentences += [normalize(x, side, cleans_text=True) for x, side in zip(pair, SIDES, strict=True)]
            say(f"Learning up to {size:,} subwords from {len(sentences):,} sentences.")
            (folder / "sentencepiece.model").write_bytes(learn_subwords(sentences, size))

        folder = cached_folder(self._folder("vocabulary", size, *(text.key for text in others)), build)
        return Vocabulary.from_sentencepiece((folder / "sentencepiece.model").read_bytes(), cleans_text=True)

    def encode(self, vocabulary: Vocabulary) -> tuple[Sentences, Sentences, int]:
        """The sources, the targets, and how many of their tokens are unknown to `vocabulary`."""
        largest = max(len(vocabulary.source_symbols), len(vocabulary.target_symbols))
        dtype = np.uint16 if largest <= 1 << 16 else np.uint32

        def build(folder: Path) -> None:
            pairs, unknown = self._pairs("Encoding"), 0
            while chunk := list(itertools.islice(pairs, _ENCODING_CHUNK)):
                for side, texts in zip(SIDES, zip(*chunk, strict=True), strict=True):
                    sentences = vocabulary.encode(texts, side, pre_split=self.corpus.pre_split)
                    ids = np.fromiter(itertools.chain.from_iterable(sentences), dtype=dtype)
                    unknown += int((ids == UNK).sum())
                    for ending, values in (("ids", ids), ("lengths", np.array([*map(len, sentences)], dtype=np.int32))):
                        with (folder / f"{side}.{ending}").open("ab") as stream:
                            stream.write(values.tobytes())
            if not (folder / "source.ids").exists():
                raise InputError(f"Every pair in {self.corpus.name} is held out for validation. Give a validation set.")
            (folder / "unknown").write_text(str(unknown))

        folder = cached_folder(self._folder("ids", vocabulary.digest, vocabulary.starts, self.corpus.pre_split), build)
        unknown = int((folder / "unknown").read_text())
        return Sentences(folder, "source", dtype), Sentences(folder, "target", dtype), unknown
