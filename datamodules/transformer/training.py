"""A training set, whatever form it came in."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_models.core.reporting import first_few, say, warn
from lightning_models.datamodules.transformer import project
from lightning_models.datamodules.transformer.batching import Sentences
from lightning_models.datamodules.transformer.binary import BinaryCorpus
from lightning_models.datamodules.transformer.corpora import Corpus, InMemory
from lightning_models.datamodules.transformer.evaluation import EvaluationSet
from lightning_models.datamodules.transformer.layout import AnyCorpus, Languages
from lightning_models.datamodules.transformer.mixing import Encoded
from lightning_models.datamodules.transformer.preparation import TrainingText
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken, report_broken
from lightning_models.transformer.text.directions import Direction
from lightning_models.transformer.text.vocabulary import SIDES, Vocabulary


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
    def encode(self, vocabulary: Vocabulary) -> Encoded:
        """With the `vocabulary`'s language tokens and tag."""


def _report_empty(count: int, first_lines: list[int]) -> None:
    if count:
        lines = first_few(first_lines) + (", ..." if count > len(first_lines) else "")
        say(f"Skipping {count:,} training pairs with an empty side (lines {lines}).")


def _report_held_out(count: int, usable: int) -> None:
    say(f"With no validation set, {count:,} of {usable:,} pairs are held out.")


class _Started:
    """Sentences with a language token or a tag before each."""

    def __init__(self, sentences: Sentences, start: list[int]) -> None:
        self.sentences, self.start, self.lengths = sentences, start, sentences.lengths + len(start)

    def __getitem__(self, number: int) -> NDArray[np.int64]:
        return np.concatenate([self.start, self.sentences[number]])


class _FromText(TrainingSet):
    def __init__(
        self, corpus: Corpus, languages: Languages, cache_dir: Path, hold_out: bool, excluded: Sequence[str]
    ) -> None:
        self.corpus, self.name, self.languages = corpus, corpus.name, languages
        self.text = TrainingText(corpus, cache_dir, hold_out, excluded)

    def check(self) -> str:
        with gathering_broken():
            for file, number, problem in self.text.survey.broken:
                report_broken((self.corpus.files[file], number), self.corpus.files[file] + problem)
        _report_empty(self.text.survey.empty, self.text.survey.first_empty_lines)
        return self.corpus.digest

    def held_out(self, tag: str | None) -> EvaluationSet:
        survey = self.text.survey
        _report_held_out(len(survey.held_out), survey.usable)
        return EvaluationSet(
            InMemory(survey.held_out, "the held-out pairs", self.corpus.pre_split), Direction(*self.languages, tag)
        )

    def vocabulary(self, size: int, others: Sequence[TrainingSet] = ()) -> Vocabulary:
        if self.corpus.pre_split:
            return project.read_vocabulary(self.corpus.place, self.name, self.languages)
        raw = [one.text for one in others if isinstance(one, _FromText) and not one.corpus.pre_split]
        vocabulary = self.text.learn_vocabulary(size, raw)
        if (learnt := len(vocabulary.target_symbols)) < size:
            say(f"The vocabulary has {learnt:,} subwords: the text is too small for {size:,}.")
        return vocabulary

    def encode(self, vocabulary: Vocabulary) -> Encoded:
        sources, targets, unknown = self.text.encode(vocabulary)
        problem = (
            f"{unknown:,} tokens of {self.name} are not in the model's vocabulary, and become <unk>. "
            "When fine-tuning, --model.new_vocabulary true learns one for this text."
        )
        if 2 * unknown > sources.lengths.sum() + targets.lengths.sum():
            raise InputError(f"Most of the text would be lost: {problem}")
        if unknown:
            warn(problem)
        return sources, targets, None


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

    def encode(self, vocabulary: Vocabulary) -> Encoded:
        corpus = self.corpus
        project.check_ids(corpus, vocabulary, self.languages)
        sources, targets = (
            _Started(ids, start) if (start := vocabulary.starts.get(side)) else ids
            for side, ids in zip(SIDES, (corpus.sources, corpus.targets), strict=True)
        )
        return sources, targets, corpus.is_empty | (self.hold_out and corpus.hold_out[1])


def training_sets(corpora: Sequence[tuple[AnyCorpus, Languages]], cache_dir: Path, hold_out: bool) -> list[TrainingSet]:
    """With `hold_out`, some pairs of the first are for validation, and no set trains on their sentences."""
    if hold_out and len(corpora) > 1 and any(isinstance(corpus, BinaryCorpus) for corpus, _ in corpora):
        raise InputError("Several corpora with a binary one among them need a validation set. Give --data.val_path.")
    sets: list[TrainingSet] = []
    for corpus, languages in corpora:
        if isinstance(corpus, BinaryCorpus):
            sets.append(_FromIds(corpus, languages, hold_out))
        else:
            first = sets[0] if sets and hold_out else None
            held = [source for source, _ in first.text.survey.held_out] if isinstance(first, _FromText) else []
            sets.append(_FromText(corpus, languages, cache_dir, hold_out and not sets, held))
    return sets
