"""A training set, whatever form it came in."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_models.checkpoints.seen import is_among
from lightning_models.core.reporting import first_few, say, warn
from lightning_models.datamodules.transformer import project
from lightning_models.datamodules.transformer.batching import Sentences
from lightning_models.datamodules.transformer.binary import BinaryCorpus
from lightning_models.datamodules.transformer.cleaning import DIRT, Keys, Reason
from lightning_models.datamodules.transformer.corpora import InMemory
from lightning_models.datamodules.transformer.evaluation import EvaluationSet
from lightning_models.datamodules.transformer.layout import AnyCorpus
from lightning_models.datamodules.transformer.mixing import Encoded
from lightning_models.datamodules.transformer.preparation import TrainingText
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_KINDS
from lightning_models.transformer.parallel.pairs import Languages
from lightning_models.transformer.text.directions import Direction
from lightning_models.transformer.text.vocabulary import SIDES, Vocabulary

Scored = Mapping[str, Iterable[EvaluationSet]]
"""By split."""
_LEAKS = {"val": Reason.IN_VALIDATION_SET, "test": Reason.IN_TEST_SET}
_LEAST_SLIPPED = 0.001  # Large public corpora all have a few such stretches.
_AS_IT_IS = "To train on the text as it is, set --data.clean false."


class TrainingSet(ABC):
    name: str

    @abstractmethod
    def check(self) -> str:
        """Read it all, say what is skipped, and give its fingerprint."""

    @abstractmethod
    def held_out(self, tag: str | None) -> EvaluationSet: ...

    @abstractmethod
    def vocabulary(self, size: int, others: Sequence["TrainingSet"] = ()) -> Vocabulary:
        """For a new model: the set's dictionaries, or else at most `size` subwords learnt from it and the `others`."""

    @abstractmethod
    def encode(self, vocabulary: Vocabulary, scored: Scored) -> Encoded:
        """With the `vocabulary`'s language tokens and tag. Pairs with a source of the `scored` sets are left out."""

    def source_keys(self) -> Keys:
        """Of the text that is trained on, once it is encoded."""
        return np.zeros(0, np.uint64)

    def left_out(self) -> Iterator[tuple[str, int, str, str]]:
        """Likewise, the text that is not; see `TrainingText.left_out`."""
        return iter(())

    def _leaks(self, shared: Mapping[str, NDArray[np.bool_]], is_wanted: NDArray[np.bool_]) -> NDArray[np.uint8]:
        """A `Reason` for each pair, given which are `shared` with each split."""
        reasons = np.zeros(len(is_wanted), np.uint8)
        for split, is_shared in shared.items():
            reasons[is_new := is_shared & is_wanted & (reasons == Reason.KEPT)] = _LEAKS[split]
            if count := int(is_new.sum()):
                pairs = f"{count:,} pair{'s' * (count > 1)}"
                say(f"Leaving out {pairs} of {self.name} whose source is also in a {SPLIT_KINDS[split]} set.")
        if reasons[is_wanted].all():
            raise InputError(
                f"Every pair in {self.name} is also in a validation or test set, so its scores would only show what "
                "was learnt by heart. Give other pairs for those, or leave them out to have some held out."
            )
        return reasons


def _lines(count: int, first_lines: list[int]) -> str:
    return f"line{'s' * (count > 1)} {first_few(first_lines)}{', ...' * (count > len(first_lines))}"


def _report_empty(count: int, first_lines: list[int]) -> None:
    if count:
        say(f"Skipping {count:,} training pairs with an empty side ({_lines(count, first_lines)}).")


def _report_held_out(count: int, usable: int) -> None:
    say(f"With no validation set, {count:,} of {usable:,} pairs are held out.")


class _Started:
    """Sentences with a language token or a tag before each."""

    def __init__(self, sentences: Sentences, start: list[int]) -> None:
        self.sentences, self.start, self.lengths = sentences, start, sentences.lengths + len(start)

    def __getitem__(self, number: int) -> NDArray[np.int64]:
        return np.concatenate([self.start, self.sentences[number]])


class _FromText(TrainingSet):
    def __init__(self, text: TrainingText) -> None:
        self.text, self.corpus, self.name, self.languages = text, text.corpus, text.corpus.name, text.languages

    def check(self) -> str:
        survey = self.text.survey
        if survey.has_broken:  # The survey may come from the cache, and only reading names them.
            deque(self.corpus.numbered(), maxlen=0)
        _report_empty(survey.counts[Reason.EMPTY], survey.first_lines[Reason.EMPTY])
        total = sum(survey.counts) - survey.counts[Reason.EMPTY]
        if survey.slips:
            problem = f"The two sides of {self.name} have slipped. {survey.slips[0][0]}."
            if self.text.cleans and max(length for _, length in survey.slips) >= _LEAST_SLIPPED * total:
                raise InputError(f"{problem} Find the line that was lost, added or split there. {_AS_IT_IS}")
            warn(f"{problem} That lasts for about {survey.slips[0][1]:,} pairs.")
        if self.text.cleans:
            self._report_dirt(total)
        return self.corpus.digest

    def _report_dirt(self, total: int) -> None:
        counts, firsts = self.text.survey.counts, self.text.survey.first_lines
        dirty = sum(counts[reason] for reason in DIRT)
        lines = [f"  {x!s:<16}{counts[x]:>9,}" + f"  ({_lines(counts[x], firsts[x])})" * bool(counts[x]) for x in DIRT]
        report = "\n".join(
            [f"Of {total:,} pairs in {self.name}, {dirty:,} ({dirty / total:.2%}) are left out:", *lines]
        )
        if 2 * counts[Reason.MOJIBAKE] > total:
            raise InputError(
                f"{report}\nMost were read or saved in a wrong encoding. Check --data.encoding. {_AS_IT_IS}"
            )
        if dirty == total:
            raise InputError(f"{report}\nNone is left. {_AS_IT_IS}")
        say(report if dirty else f"None of {total:,} pairs in {self.name} is dirt ({', '.join(map(str, DIRT))}).")

    def held_out(self, tag: str | None) -> EvaluationSet:
        survey = self.text.survey
        _report_held_out(len(survey.held_out), survey.counts[Reason.KEPT] + survey.counts[Reason.HELD_OUT])
        corpus = InMemory(survey.held_out, "the held-out pairs")
        corpus.pre_split = self.corpus.pre_split
        return EvaluationSet(corpus, Direction(*self.languages, tag))

    def vocabulary(self, size: int, others: Sequence[TrainingSet] = ()) -> Vocabulary:
        if self.corpus.pre_split:
            return project.read_vocabulary(self.corpus.place, self.name, self.languages)
        raw = [one.text for one in others if isinstance(one, _FromText) and not one.corpus.pre_split]
        vocabulary = self.text.learn_vocabulary(size, raw)
        if (learnt := len(vocabulary.target_symbols)) < size:
            say(f"The vocabulary has {learnt:,} subwords: the text is too small for {size:,}.")
        return vocabulary

    def encode(self, vocabulary: Vocabulary, scored: Scored) -> Encoded:
        # A target counts too, since another corpus may have the same pairs the other way round.
        keys = {split: np.concatenate([one.source_keys for one in sets]) for split, sets in scored.items()}
        shared = {
            x: is_among(self.text.keys("source"), own) | is_among(self.text.keys("target"), own)
            for x, own in keys.items()
        }
        leaks = self._leaks(shared, np.ones(self.text.survey.counts[Reason.KEPT], bool))
        self._reasons = self.text.reasons
        self._reasons[self._reasons == Reason.KEPT] = leaks
        self.left_out()  # All ranks are here, and none waits in a collective.
        sources, targets, unknown = self.text.encode(vocabulary)
        problem = (
            f"{unknown:,} tokens of {self.name} are not in the model's vocabulary, and become <unk>. "
            "When fine-tuning, --model.new_vocabulary true learns one for this text."
        )
        if 2 * unknown > sources.lengths.sum() + targets.lengths.sum():
            raise InputError(f"Most of the text would be lost: {problem}")
        if unknown:
            warn(problem)
        return sources, targets, leaks != Reason.KEPT

    def source_keys(self) -> Keys:
        return self.text.keys("source").compress(self._reasons[self.text.reasons == Reason.KEPT] == Reason.KEPT)

    def left_out(self) -> Iterator[tuple[str, int, str, str]]:
        return self.text.left_out(self._reasons)


class _FromIds(TrainingSet):
    def __init__(self, corpus: BinaryCorpus, languages: Languages, hold_out: bool) -> None:
        self.corpus, self.name, self.languages, self.hold_out = corpus, corpus.name, languages, hold_out

    def check(self) -> str:
        empty = np.flatnonzero(is_empty := self.corpus.is_empty)
        if is_empty.all():
            raise InputError(f"There is no pair with text on both sides in {self.name}. Give a parallel corpus.")
        _report_empty(len(empty), (empty[:5] + 1).tolist())
        return self.corpus.digest

    def held_out(self, tag: str | None) -> EvaluationSet:
        numbers, _ = self.corpus.hold_out
        _report_held_out(len(numbers), int((~self.corpus.is_empty).sum()))
        return EvaluationSet(self.corpus, Direction(*self.languages, tag), numbers)

    def vocabulary(self, size: int, others: Sequence[TrainingSet] = ()) -> Vocabulary:
        return project.read_vocabulary(self.corpus.place, self.name, self.languages)

    def encode(self, vocabulary: Vocabulary, scored: Scored) -> Encoded:
        corpus = self.corpus
        project.check_ids(corpus, vocabulary, self.languages)
        sources, targets = (
            _Started(ids, start) if (start := vocabulary.starts.get(side)) else ids
            for side, ids in zip(SIDES, (corpus.sources, corpus.targets), strict=True)
        )
        is_wanted = ~(corpus.is_empty | (self.hold_out and corpus.hold_out[1]))
        ids = {split: [x for one in sets for x in one.source_ids(vocabulary)] for split, sets in scored.items()}
        leaks = self._leaks({split: corpus.has_source_in(own) for split, own in ids.items()}, is_wanted)
        return sources, targets, ~is_wanted | (leaks != Reason.KEPT)


def training_sets(
    corpora: Sequence[tuple[AnyCorpus, Languages]], cache_dir: Path, *, hold_out: bool, cleans: bool
) -> list[TrainingSet]:
    """With `hold_out`, some pairs of the first are for validation."""
    sets: list[TrainingSet] = []
    for corpus, languages in corpora:
        holds_out = hold_out and not sets
        if isinstance(corpus, BinaryCorpus):
            sets.append(_FromIds(corpus, languages, holds_out))
        else:
            sets.append(_FromText(TrainingText(corpus, languages, cache_dir, hold_out=holds_out, cleans=cleans)))
    return sets
