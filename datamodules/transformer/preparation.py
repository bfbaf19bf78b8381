"""From a training corpus to its vocabulary and memory-mapped ids. Each step streams the text, and is cached."""

import itertools
import json
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightning_models.core.reporting import progress_bar, say
from lightning_models.datamodules.transformer.cleaning import Keys, Measurements, Reason
from lightning_models.datamodules.transformer.corpora import Corpus
from lightning_models.errors import InputError
from lightning_models.files.broken import noting_broken
from lightning_models.files.cache import cached_folder, digest
from lightning_models.transformer.parallel.pairs import Languages, NumberedPair
from lightning_models.transformer.parallel.slips import find_slips
from lightning_models.transformer.text.subwords import learn_subwords
from lightning_models.transformer.text.tokenizers import Side
from lightning_models.transformer.text.vocabulary import SIDES, UNK, Vocabulary, normalize

_CACHE_VERSION = 3
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 1000
_SAMPLE_CHARACTERS = 20_000_000  # Bounds the time and memory of learning a vocabulary.
_CHUNK, _NAMED_LINES = 5000, 5


def held_out_bound(source_hashes: ArrayLike, corpus: str) -> int:
    """The hash below which sources are kept for validation."""
    distinct = np.unique(source_hashes)
    if len(distinct) < 2:
        raise InputError(f"{corpus}: at least 2 different pairs are needed, one being for validation.")
    return int(distinct[min(max(round(len(distinct) * _HELD_OUT_SHARE), 1), _MOST_HELD_OUT)])


@dataclass(frozen=True)
class Survey:
    counts: list[int]
    """By `Reason`."""
    first_lines: list[list[int]]
    """Likewise."""
    characters: int
    held_out: list[list[str]]
    slips: list[tuple[str, int]]
    """Each one's description, and how many pairs it lasts."""
    has_broken: bool
    """Whether lines were read as blank because they are broken."""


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
    """A training corpus without its empty pairs, and perhaps without its dirt and some pairs to validate on."""

    def __init__(self, corpus: Corpus, languages: Languages, cache_dir: Path, *, hold_out: bool, cleans: bool) -> None:
        self.corpus, self.languages, self._cache_dir = corpus, languages, cache_dir
        self._hold_out, self.cleans = hold_out, cleans

    @property
    def key(self) -> str:
        return digest(_CACHE_VERSION, self.corpus.digest, self.languages, self._hold_out, self.cleans)

    def _folder(self, step: str, *inputs: object) -> Path:
        return self._cache_dir / f"{step}-{digest(self.key, *inputs)}"

    def _read(self, description: str, chosen: NDArray[np.bool_] | None = None) -> Iterator[NumberedPair]:
        """Up to the last of the `chosen`."""
        total = None if chosen is None else len(chosen) - int(chosen[::-1].argmax()) if chosen.any() else 0
        rows = progress_bar(description, total, "pairs", iterable=itertools.islice(self.corpus.numbered(), total))
        yield from rows if chosen is None else itertools.compress(rows, chosen.tobytes())

    @cached_property
    def _surveyed(self) -> Path:
        return cached_folder(self._folder("survey"), self._write_survey)

    @cached_property
    def survey(self) -> Survey:
        """Making it checks every line."""
        return Survey(**json.loads((self._surveyed / "survey.json").read_bytes()))

    @property
    def reasons(self) -> NDArray[np.uint8]:
        """For every pair of the corpus."""
        return np.fromfile(self._surveyed / "reasons", np.uint8)

    def keys(self, side: Side) -> Keys:
        """Of the pairs that are kept."""
        return np.fromfile(self._surveyed / f"{side}.keys", np.uint64)

    def _write_survey(self, folder: Path) -> None:
        measured, lines, hashes, rows = Measurements(self.cleans), array("q"), array("I"), self._read("Checking")
        with noting_broken() as broken:
            while chunk := list(itertools.islice(rows, _CHUNK)):
                numbers, *sides = zip(*chunk, strict=True)
                sources, targets = ([normalize(text, "source") for text in side] for side in sides)
                measured.add(sources, targets)
                lines.extend(numbers)
                hashes.extend(zlib.crc32(source.encode()) for source in sources if self._hold_out)
        if not lines or ((reasons := measured.reasons(self.languages)) == Reason.EMPTY).all():
            raise InputError(f"There is no pair with text on both sides in {self.corpus.name}. Give a parallel corpus.")
        lengths, is_kept = (measured["source lengths"], measured["target lengths"]), reasons == Reason.KEPT
        slips = [(slip.describe(lines[slip.start]), slip.length) for slip in find_slips(*lengths)]
        characters, held_out = sum(int(side[is_kept].sum()) for side in lengths), dict[int, list[str]]()
        if self._hold_out and is_kept.any():  # By hash, so that the choice is stable and takes all copies of a source.
            is_held = is_kept & (np.asarray(hashes) < held_out_bound(np.asarray(hashes)[is_kept], self.corpus.name))
            for place, (_, *pair) in zip(is_held.nonzero()[0], self._read("Holding out", is_held), strict=True):
                held_out.setdefault(hashes[place], [*map(str, pair)])
            reasons[is_held] = Reason.HELD_OUT
        reasons.tofile(folder / "reasons")
        for side in SIDES:
            measured[f"{side} keys"][reasons == Reason.KEPT].tofile(folder / f"{side}.keys")
        counts = np.bincount(reasons, minlength=len(Reason)).tolist()
        firsts = [np.asarray(lines)[reasons == reason][:_NAMED_LINES].tolist() for reason in Reason]
        survey = Survey(counts, firsts, characters, [*held_out.values()], slips, bool(broken))
        (folder / "survey.json").write_text(json.dumps(vars(survey)))

    def left_out(self, reasons: NDArray[np.uint8]) -> Iterator[tuple[str, int, str, str]]:
        """The reason, the line and the text of each pair that has one of these `reasons`. Blank rows are no pairs."""
        chosen = (reasons != Reason.KEPT) & (reasons != Reason.HELD_OUT)

        def build(folder: Path) -> None:
            with (folder / "pairs.jsonl").open("w") as stream:
                rows = zip(reasons[chosen].tolist(), self._read("Listing what is left out", chosen), strict=True)
                stream.writelines(json.dumps([str(Reason(x)), *row]) + "\n" for x, row in rows if any(row[1:]))

        def read(folder: Path) -> Iterator[Any]:
            with (folder / "pairs.jsonl").open() as stream:
                yield from map(json.loads, stream)

        return read(cached_folder(self._folder("left-out", zlib.crc32(reasons.data)), build))

    def learn_vocabulary(self, size: int, others: Sequence["TrainingText"] = ()) -> Vocabulary:
        """One vocabulary for all languages, from an even sample of these pairs and of the `others`."""

        def build(folder: Path) -> None:
            sentences = []
            for text in (self, *others):
                stride = text.survey.characters * (len(others) + 1) // _SAMPLE_CHARACTERS + 1
                kept = text._read("Sampling for the vocabulary", text.reasons == Reason.KEPT)
                for _, source, target in itertools.islice(kept, 0, None, stride):
                    sentences += [normalize(source, "source", True), normalize(target, "target", True)]
            say(f"Learning up to {size:,} subwords from {len(sentences):,} sentences.")
            (folder / "sentencepiece.model").write_bytes(learn_subwords(sentences, size))

        folder = cached_folder(self._folder("vocabulary", size, *(text.key for text in others)), build)
        return Vocabulary.from_sentencepiece((folder / "sentencepiece.model").read_bytes(), cleans_text=True)

    def encode(self, vocabulary: Vocabulary) -> tuple[Sentences, Sentences, int]:
        """The sources, the targets, and how many of their tokens are unknown to `vocabulary`."""
        largest = max(len(vocabulary.source_symbols), len(vocabulary.target_symbols))
        dtype = np.uint16 if largest <= 1 << 16 else np.uint32

        def build(folder: Path) -> None:
            pairs, unknown = self._read("Encoding", self.reasons == Reason.KEPT), 0
            while chunk := list(itertools.islice(pairs, _CHUNK)):
                for side, texts in zip(SIDES, [*zip(*chunk, strict=True)][1:], strict=True):
                    sentences = vocabulary.encode(texts, side, pre_split=self.corpus.pre_split)
                    ids = np.fromiter(itertools.chain.from_iterable(sentences), dtype=dtype)
                    unknown += int((ids == UNK).sum())
                    for ending, values in (("ids", ids), ("lengths", np.array([*map(len, sentences)], dtype=np.int32))):
                        with (folder / f"{side}.{ending}").open("ab") as stream:
                            stream.write(values.tobytes())
            (folder / "unknown").write_text(str(unknown))

        folder = cached_folder(self._folder("ids", vocabulary.digest, vocabulary.starts, self.corpus.pre_split), build)
        unknown = int((folder / "unknown").read_text())
        return Sentences(folder, "source", dtype), Sentences(folder, "target", dtype), unknown
