"""Translating and scoring text with trained networks. None of it needs a Trainer."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from torch import nn

from lightning_models.checkpoints.format import RECORD, class_path, read_checkpoint, stored_class
from lightning_models.checkpoints.loading import from_checkpoint
from lightning_models.core import catalog
from lightning_models.core.reporting import first_few, warn_on_this_rank
from lightning_models.core.settings import OrChanges, suggest
from lightning_models.errors import InputError
from lightning_models.files.characters import as_it_looks
from lightning_models.transformer.batch import Lines
from lightning_models.transformer.documents.formats import Format, parse
from lightning_models.transformer.documents.lines import DocumentTranslator, Line
from lightning_models.transformer.documents.protection import WHOLE_LINES, Documents
from lightning_models.transformer.documents.terms import Glossary, Terms
from lightning_models.transformer.search.decoding import BeamRules
from lightning_models.transformer.search.searcher import Searcher, Translation, checked_text, report_limits
from lightning_models.transformer.text.directions import Direction, Directions

_MANY_LINES = 10
_Lists = list[list[Translation]]


class ScoringSettings(TypedDict, total=False):
    """What a call may set in place of the model's own. `Transformer` describes each."""

    source_lang: str | None
    target_lang: str | None
    tag: str | None
    ensemble: Any
    int8: bool


class SearchSettings(ScoringSettings, total=False):
    beam: int
    beam_margin: float | None
    nbest: int
    lenpen: float
    unkpen: float
    unnormalized: bool
    min_len: int
    max_len_a: float
    max_len_b: int
    no_early_stop: bool
    no_repeat_ngram_size: int
    beam_rules: OrChanges[BeamRules]
    sampling: bool
    sampling_topk: int | None
    sampling_topp: float
    sampling_temperature: float
    sampling_seed: int


class TextSettings(SearchSettings, total=False):
    split_sentences: bool
    protect_spans: bool
    spell_numbers: bool
    localize_numbers: bool
    normalize_case: bool


def checked_settings(settings: Mapping[str, Any], kind: type) -> Mapping[str, Any]:
    if strays := settings.keys() - kind.__annotations__:
        raise InputError(f"This call has no setting {min(strays)!r}. {suggest(min(strays), kind.__annotations__)}")
    return settings


def ensemble_members(kind: Any, ensemble: Any) -> list[Any]:
    """Models of one or several paths or models. A checkpoint never chooses code, so a subclass's must be `kind`'s."""

    def load(path: Any) -> Any:
        checkpoint = read_checkpoint(path, kind.name)
        if (own := stored_class(checkpoint[RECORD])) not in (None, class_path(kind)):
            raise InputError(f"{path} was written by {own}. Load it with that class, and put the model in `ensemble`.")
        return from_checkpoint(kind if own else catalog.model_class(kind.name), checkpoint, str(path), {})

    listed = [ensemble] if isinstance(ensemble, str | os.PathLike | nn.Module) else ensemble
    return [one if isinstance(one, nn.Module) else load(one) for one in listed]


@dataclass(frozen=True)
class Translator:
    """A search in one `direction`, and how text is prepared for it. The networks are in eval mode."""

    searcher: Searcher
    directions: Directions
    direction: Direction
    documents: Documents
    glossary: Glossary | None

    def translate(
        self,
        sentences: Iterable[str],
        prefixes: Iterable[str] | None,
        pre_split: bool,
        terms: Terms | Sequence[Terms] | None,
    ) -> _Lists:
        """See `Transformer.translate_nbest`."""
        texts, encode, starts = checked_text(sentences, "sentences"), self.searcher.vocabulary.starting().encode, None
        glossaries = self._glossaries(terms, len(texts))
        if prefixes is not None:
            starts = [ids[:-1] for ids in encode(checked_text(prefixes, "prefixes"), "target", pre_split=pre_split)]
        if not pre_split:
            lists = self._translate_lines(
                [*map(Line, texts, self.searcher.checked_prefixes(starts, len(texts)), glossaries)]
            )
        elif any(glossaries):
            raise InputError("Terms are sought in raw text, and this is pre_split. Leave out one of the two.")
        else:
            lists = self.searcher.translate(encode(texts, "source", pre_split=True), starts)
        _report(texts, lists, range(len(lists)))
        return lists

    def translate_document(self, text: str, format: Format, terms: Terms | None) -> str:
        if not self.documents.protect_spans or self.searcher.search.nbest > 1:
            raise InputError("A document needs protect_spans for its markup, and has no room for an nbest above 1.")
        document, (glossary,) = parse(text, format), self._glossaries(terms, 1)
        lists = self._translate_lines([Line(source, [], glossary) for source in document.texts])
        _report(document.texts, lists, document.line_numbers)
        return document.written([found[0].text for found in lists])

    def _glossaries(self, terms: Terms | Sequence[Terms] | None, count: int) -> list[Glossary | None]:
        """One for each line."""
        if not isinstance(terms, list | tuple):
            return [self.glossary if terms is None else Glossary.of(terms, self.direction[:2])] * count  # type: ignore[arg-type]
        if len(terms) != count or not all(isinstance(own, Mapping) for own in terms):
            raise InputError(f"terms must be one dict, or a list with a dict for each of the {count:,} sentences.")
        return [Glossary.of(own, self.direction[:2]) for own in terms]

    def _translate_lines(self, lines: list[Line]) -> _Lists:
        """Marian's users start a line with its target's token, so the lines are taken target by target."""
        groups: dict[Direction, dict[int, Line]] = defaultdict(dict)
        found: dict[int, list[Translation]] = {}
        for number, line in enumerate(lines):
            own, text = self.directions.of_line(self.direction, line.text)
            groups[own][number] = replace(line, text=text)
        settings = self.documents if self.searcher.vocabulary.reads_words else WHOLE_LINES
        for own, group in groups.items():
            searcher = replace(self.searcher, vocabulary=self.directions.vocabulary_for(own))
            lists = DocumentTranslator(searcher, settings, own).translate([*group.values()])
            found |= zip(group, lists, strict=True)
        return [found[number] for number in range(len(lines))]

    def translate_for_scoring(self, lines: Lines, sides: tuple[Any, Any], prefix_size: int) -> list[Translation]:
        """With so many tokens of each reference forced. `sides` are the ids. Lines that came as ids stay whole."""
        starts = (self.searcher.vocabulary.split_start(ids, "target") for ids in sides[1])
        prefixes = [ids[: min(prefix_size, self.searcher.max_positions - len(start))] for start, ids in starts]
        is_whole = bool(lines.source_ids) or not self.documents.in_scoring
        if is_whole and self.glossary is None:
            return [found[0] for found in self.searcher.translate(sides[0], prefixes)]
        text = [Line(source, prefix, self.glossary) for source, prefix in zip(lines.sources, prefixes, strict=True)]
        return [
            found[0] for found in (replace(self, documents=WHOLE_LINES) if is_whole else self)._translate_lines(text)
        ]

    def predict(self, lines: Lines) -> list[str] | _Lists | list[float | None]:
        """What the lines have `wanted`."""
        if lines.wanted == "score":
            rows = zip(
                self.score(lines.sources, lines.references, lines.numbers), lines.sources, lines.references, strict=True
            )
            return [score if as_it_looks(source + target) else None for score, source, target in rows]
        if lines.source_ids and self.glossary is None:
            lists = self.searcher.translate(lines.source_ids)
        else:
            sources = lines.sources or [self.searcher.vocabulary.decode(ids, "source") for ids in lines.source_ids]
            lists = self._translate_lines([Line(source, [], self.glossary) for source in sources])
        _report(lines.sources, lists, lines.numbers)
        return (
            lists if lines.wanted == "nbest" or self.searcher.search.nbest > 1 else [found[0].text for found in lists]
        )

    def score(self, sources: Iterable[str], targets: Iterable[str], numbers: list[int] | None = None) -> list[float]:
        """See `Transformer.score_pairs`. `numbers` name the lines in a warning."""
        sources, targets = checked_text(sources, "sources"), checked_text(targets, "targets")
        if len(sources) != len(targets):
            raise InputError(f"There are {len(sources):,} sources and {len(targets):,} targets. Give them in pairs.")
        source_ids = self.searcher.encode([*map(as_it_looks, sources)])
        target_ids = self.searcher.vocabulary.encode([*map(as_it_looks, targets)], "target")
        sizes = zip(numbers or range(len(sources)), source_ids, target_ids, strict=True)
        if long := [number + 1 for number, *sides in sizes if max(map(len, sides)) > self.searcher.max_positions]:
            warn_on_this_rank(f"Pairs longer than max_positions are scored by their beginnings: {first_few(long)}.")
        return [*map(statistics.fmean, self.searcher.token_scores(source_ids, target_ids))]


def _report(sources: Sequence[str], lists: _Lists, numbers: Iterable[int]) -> None:
    report_limits([found[0] for found in lists], numbers, warn_on_this_rank)
    pairs = zip(sources, lists, strict=False)
    copied = sum(found[0] == Translation(text.rstrip()) and bool(found[0].text) for text, found in pairs)
    if copied >= _MANY_LINES and copied == sum(bool(text.strip()) for text in sources):
        warn_on_this_rank("No line has words, so all are copied. To translate them, set protect_spans to false.")
