"""Translating and scoring with a trained Transformer. None of it needs a Trainer."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

from lightning_models import kernels
from lightning_models.checkpoints.format import RECORD, class_path, read_checkpoint, stored_class
from lightning_models.core import catalog
from lightning_models.core.persistent import PersistentModule
from lightning_models.core.reporting import first_few, warn_on_this_rank
from lightning_models.core.settings import fields_among, with_changes
from lightning_models.errors import InputError
from lightning_models.files.characters import as_it_looks
from lightning_models.files.remote import AnyLocation
from lightning_models.transformer.documents.lines import DocumentTranslator, Line
from lightning_models.transformer.documents.protection import Documents
from lightning_models.transformer.documents.terms import Glossary, Terms
from lightning_models.transformer.network.architecture import Architecture
from lightning_models.transformer.network.encoder_decoder import TransformerNetwork
from lightning_models.transformer.search.decoding import Hypothesis, Search
from lightning_models.transformer.search.searcher import Speed, Translation, Translator, checked_text, report_limits
from lightning_models.transformer.text.directions import Direction, Directions
from lightning_models.transformer.text.vocabulary import SIDES, Vocabulary

_MANY_LINES = 10


class TranslatingModule(PersistentModule[Architecture]):
    """`Transformer` without its training. Each method's `settings` override the model's own, for that call."""

    network: TransformerNetwork
    vocabulary: Vocabulary
    search: Search
    documents: Documents
    int8: bool
    _directions: Directions
    _ensemble: list[Self]
    _glossary: Terms | None
    _read_glossaries: dict[tuple[str | None, str | None], Glossary]

    @property
    def languages(self) -> tuple[str, str] | None:
        """The source and target language that the model translates unless told otherwise, if they are known."""
        return tuple(self.assets["languages"]) if self.assets and self.assets["languages"] else None

    @classmethod
    def _members(cls, ensemble: Any) -> list[Any]:
        listed = [ensemble] if isinstance(ensemble, str | os.PathLike | TranslatingModule) else ensemble
        return [one if isinstance(one, TranslatingModule) else cls._member(one) for one in listed]

    @classmethod
    def _member(cls, path: AnyLocation) -> Any:
        """A subclass may compute other things from the same weights, and a checkpoint never chooses code to run."""
        if (own := stored_class(read_checkpoint(path, cls.name)[RECORD])) not in (None, class_path(cls)):
            raise InputError(f"{path} was written by {own}. Load it with that class, and put the model in `ensemble`.")
        return (cls if own else catalog.model_class(cls.name)).load_from_checkpoint(path)

    def _direction(self, settings: Mapping[str, Any]) -> Direction:
        self.require_network()
        return self._directions.choose(Direction(*map(settings.get, Direction._fields)))

    @contextmanager
    def _translator(self, direction: Direction, settings: Mapping[str, Any], speed: Speed) -> Iterator[Translator]:
        changes = {name: value for name, value in settings.items() if name not in Direction._fields}
        others = self._members(changes.pop("ensemble")) if "ensemble" in changes else self._ensemble
        with ExitStack() as modes:
            for model in (self, *others):
                modes.enter_context(model.inference())
            for number, model in enumerate(others):
                if any(model.vocabulary.symbols(side) != self.vocabulary.symbols(side) for side in SIDES):
                    raise InputError(f"ensemble[{number}] has other dictionaries than this model. Leave it out.")
            networks = [self.network, *(model.to(self.device).network for model in others)]
            if changes.pop("int8", self.int8):
                networks = [kernels.in_int8(network) for network in networks]
            modes.enter_context(kernels.side_by_side(not self._is_being_fitted))
            vocabulary = self._directions.vocabulary_for(direction)
            yield Translator(networks, vocabulary, with_changes(self.search, changes), speed)

    def _glossaries(self, terms: Terms | Sequence[Terms] | None, direction: Direction, count: int) -> list[Any]:
        """One for each line, or None."""
        languages = direction[:2]
        if terms is None:
            if self._glossary is not None and languages not in self._read_glossaries:
                self._read_glossaries[languages] = Glossary.of(self._glossary, languages)
            return [self._read_glossaries.get(languages)] * count
        if not isinstance(terms, list | tuple):
            return [Glossary.of(terms, languages)] * count  # type: ignore[arg-type]
        if len(terms) != count or not all(isinstance(own, Mapping) for own in terms):
            raise InputError(f"terms must be one dict, or a list with a dict for each of the {count:,} sentences.")
        return [Glossary.of(own, languages) for own in terms]

    def _translate_text(
        self, translator: Translator, direction: Direction, lines: list[Line], documents: Documents
    ) -> list[list[Translation]]:
        """Marian's users start a line with its target's token, so the lines are taken target by target."""
        groups: dict[Direction, dict[int, Line]] = defaultdict(dict)
        found: dict[int, list[Translation]] = {}
        for number, line in enumerate(lines):
            own, text = self._directions.of_line(direction, line.text)
            groups[own][number] = replace(line, text=text)
        for own, group in groups.items():
            directed = replace(translator, vocabulary=self._directions.vocabulary_for(own))
            found |= zip(group, DocumentTranslator(directed, documents, own).translate([*group.values()]), strict=True)
        return [found[number] for number in range(len(lines))]

    def _report(self, sources: Sequence[str], lists: list[list[Translation]], numbers: Iterable[int]) -> None:
        report_limits([found[0] for found in lists], numbers, warn_on_this_rank)
        copied = sum(
            found[0] == Translation(text.strip()) and bool(found[0].text)
            for text, found in zip(sources, lists, strict=False)
        )
        if copied >= _MANY_LINES and copied == sum(bool(text.strip()) for text in sources):
            warn_on_this_rank("No line has words, so all are copied. To translate them, set protect_spans to false.")

    def translate_nbest(
        self,
        sentences: Iterable[str],
        *,
        prefixes: Iterable[str] | None = None,
        pre_split: bool = False,
        terms: Terms | Sequence[Terms] | None = None,
        **settings: Any,
    ) -> list[list[Translation]]:
        """Like `translate`, but the `nbest` best translations of each line, best first, with `.text` and `.score`."""
        texts, direction = checked_text(sentences, "sentences"), self._direction(settings)
        own = {name: settings.pop(name) for name in fields_among(Documents, settings)}
        glossaries = self._glossaries(terms, direction, len(texts))
        with self._translator(direction, settings, Speed()) as translator:
            encode, starts = translator.vocabulary.starting().encode, None
            if prefixes is not None:
                starts = [ids[:-1] for ids in encode(checked_text(prefixes, "prefixes"), "target", pre_split=pre_split)]
            if not pre_split:
                lines = list(map(Line, texts, translator.checked_prefixes(starts, len(texts)), glossaries))
                lists = self._translate_text(translator, direction, lines, with_changes(self.documents, own))
            elif any(glossaries):
                raise InputError("Terms are sought in raw text, and this is pre_split. Leave out one of the two.")
            else:
                lists = translator.translate(encode(texts, "source", pre_split=True), starts)
        self._report(texts, lists, range(len(lists)))
        return lists

    def translate(
        self,
        sentences: Iterable[str],
        *,
        prefixes: Iterable[str] | None = None,
        pre_split: bool = False,
        terms: Terms | Sequence[Terms] | None = None,
        **settings: Any,
    ) -> list[str]:
        """One translation for each line of text, in order.

        Args:
            sentences: Lines of one sentence or several.
            prefixes: For each line, the words that its translation begins with.
            pre_split: The text is subwords, with spaces between them.
            terms: What must stand for each source term: a dict, a list with one for each line, or a glossary file.
            settings: `beam` and the other search settings, those of `documents`, `source_lang`, `target_lang`, `tag`.
        """
        if settings.setdefault("nbest", 1) != 1:
            raise InputError(
                "`translate` gives one translation a line. For lists, use `translate_nbest` or `generate`."
            )
        lists = self.translate_nbest(sentences, prefixes=prefixes, pre_split=pre_split, terms=terms, **settings)
        return [found[0].text for found in lists]

    def generate(
        self, source_ids: Iterable[Any], *, prefixes: Iterable[Any] | None = None, **settings: Any
    ) -> list[list[Hypothesis]]:
        """The `nbest` best hypotheses for each list of ids, which must end in `</s>`, each beginning with its prefix.

        `settings` are those of the search, and `target_lang`. Here `ensemble` takes models as well as paths.
        """
        with self._translator(self._direction(settings), settings, Speed()) as translator:
            return translator.generate(source_ids, prefixes)

    def score_pairs(self, sources: Iterable[str], targets: Iterable[str], **settings: Any) -> list[float]:
        """Each target's mean log-probability a token, `</s>` included, in nats. Higher is likelier.

        `settings` may give `source_lang`, `target_lang`, `tag`, `ensemble` and `int8`.
        """
        if strays := settings.keys() - {*Direction._fields, "ensemble", "int8"}:
            raise InputError(f"score_pairs has no setting {min(strays)!r}. Leave it out.")
        sources, targets = checked_text(sources, "sources"), checked_text(targets, "targets")
        if len(sources) != len(targets):
            raise InputError(f"There are {len(sources):,} sources and {len(targets):,} targets. Give them in pairs.")
        with self._translator(self._direction(settings), settings, Speed()) as translator:
            return self._score_text(translator, sources, targets, range(len(sources)))

    def _score_text(
        self, translator: Translator, sources: list[str], targets: list[str], numbers: Iterable[int]
    ) -> list[float]:
        source_ids = translator.encode([*map(as_it_looks, sources)])
        target_ids = translator.vocabulary.encode([*map(as_it_looks, targets)], "target")
        sizes = zip(numbers, source_ids, target_ids, strict=True)
        if long := [number + 1 for number, *sides in sizes if max(map(len, sides)) > self.architecture.max_positions]:
            warn_on_this_rank(f"Pairs longer than max_positions are scored by their beginnings: {first_few(long)}.")
        return [*map(statistics.fmean, translator.token_scores(source_ids, target_ids))]
