"""A training set, whatever form it came in."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lightning_models.datamodules.transformer import project
from lightning_models.datamodules.transformer.batching import Sentences
from lightning_models.datamodules.transformer.binary import BinaryCorpus
from lightning_models.datamodules.transformer.corpora import Corpus, InMemory
from lightning_models.datamodules.transformer.evaluation import EvaluationSet
from lightning_models.datamodules.transformer.layout import AnyCorpus, Languages
from lightning_models.datamodules.transformer.preparation import TrainingText
from lightning_models.errors import InputError
from lightning_models.reporting import first_few, say, warn
from lightning_models.transformer.vocabulary import Vocabulary

_Encoded = tuple[Sentences, Sentences, NDArray[np.bool_] | None]


class TrainingSet(ABC):
    name: str

    @abstractmethod
    def check(self) -> str:
        """Read it all, say what is skipped, and give its fingerprint."""

    @abstractmethod
    def held_out(self) -> EvaluationSet: ...

    @abstractmethod
    def vocabulary(self, size: int) -> Vocabulary:
        """For a new model: the set's dictionaries, or else at most `size` subwords learnt from it."""

    @abstractmethod
    def encode(self, vocabulary: Vocabulary) -> _Encoded:
        """The sources, the targets, and which pairs among them are not to be trained on."""


def _report_empty(count: int, first_lines: list[int]) -> None:
    if count:
        lines = first_few(first_lines) + (", ..." if count > len(first_lines) else "")
        say(f"Skipping {count:,} training pairs with an empty side (lines {lines}).")


def _report_held_out(count: int, usable: int) -> None:
    say(f"With no validation set, {count:,} of {usable:,} pairs are held out.")


class _FromText(TrainingSet):
    def __init__(self, corpus: Corpus, languages: Languages, cache_dir: Path, hold_out: bool) -> None:
        self.corpus, self.name, self.languages = corpus, corpus.name, languages
        self.text = TrainingText(corpus, cache_dir, hold_out)

    def check(self) -> str:
        _report_empty(self.text.survey.empty, self.text.survey.first_empty_lines)
        return self.corpus.digest

    def held_out(self) -> EvaluationSet:
        survey = self.text.survey
        _report_held_out(len(survey.held_out), survey.usable)
        return EvaluationSet(InMemory(survey.held_out, "the held-out pairs", self.corpus.pre_split), self.languages)

    def vocabulary(self, size: int) -> Vocabulary:
        if self.corpus.pre_split:
            return project.read_vocabulary(self.corpus.place, self.name, self.languages)
        vocabulary = self.text.learn_vocabulary(size)
        if (learnt := len(vocabulary.target_symbols)) < size:
            say(f"The vocabulary has {learnt:,} subwords: the text is too small for {size:,}.")
        return vocabulary

    def encode(self, vocabulary: Vocabulary) -> _Encoded:
        sources, targets, unknown = self.text.encode(vocabulary)
        if unknown:
            warn(
                f"{unknown:,} training tokens are not in the model's vocabulary, and become <unk>. "
                "When fine-tuning, --model.new_vocabulary true learns one for this text."
            )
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

    def held_out(self) -> EvaluationSet:
        numbers, _ = self.corpus.hold_out
        _report_held_out(len(numbers), int((~self.corpus.is_empty).sum()))
        return EvaluationSet(self.corpus, self.languages, numbers)

    def vocabulary(self, size: int) -> Vocabulary:
        return project.read_vocabulary(self.corpus.place, self.name, self.languages)

    def encode(self, vocabulary: Vocabulary) -> _Encoded:
        corpus = self.corpus
        project.check_ids(corpus, vocabulary, self.languages)
        return corpus.sources, corpus.targets, corpus.is_empty | (self.hold_out and corpus.hold_out[1])


def training_set(corpus: AnyCorpus, languages: Languages, cache_dir: Path, hold_out: bool) -> TrainingSet:
    """With `hold_out`, some of its pairs are for validation."""
    if isinstance(corpus, BinaryCorpus):
        return _FromIds(corpus, languages, hold_out)
    return _FromText(corpus, languages, cache_dir, hold_out)
