"""A validation or test set, whatever form it came in, with its raw references."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lightning_models.core.reporting import first_few, say, warn
from lightning_models.datamodules.transformer import project
from lightning_models.datamodules.transformer.batching import EvaluationBatches
from lightning_models.datamodules.transformer.binary import BinaryCorpus
from lightning_models.datamodules.transformer.cleaning import Keys, is_mojibake, sentence_keys
from lightning_models.datamodules.transformer.corpora import Corpus
from lightning_models.errors import InputError
from lightning_models.files.cache import digest
from lightning_models.files.text import LineEnds, read_lines
from lightning_models.transformer.parallel.slips import find_slips
from lightning_models.transformer.text.directions import Direction
from lightning_models.transformer.text.vocabulary import EOS, SIDES, UNK, Vocabulary

_UNKNOWN_IN_REFERENCE = "UNKNOWNWORD"  # A translation's `<unk>` must not count as a match.
_MANY_UNKNOWN, _MOST_UNKNOWN = 0.2, 0.5


class EvaluationSet:
    """Making it reads and checks the files. `held_out` picks pairs from a binary training corpus."""

    def __init__(self, corpus: Corpus | BinaryCorpus, direction: Direction, held_out: Sequence[int] = ()) -> None:
        self._corpus, self.direction = corpus, direction
        self._languages = languages = str(direction.source_lang), str(direction.target_lang)
        rows = list(corpus.numbered()) if isinstance(corpus, Corpus) else []
        self._text, self._encoding = (
            [row[1:] for row in rows],
            corpus.options.encoding if isinstance(corpus, Corpus) else None,
        )
        if slips := find_slips(*([len(pair[side]) for pair in self._text] for side in range(2))):
            where = slips[0].describe(rows[slips[0].start][0])
            raise InputError(
                f"The two sides of {corpus.name} have slipped. {where}. Find the line that was lost there."
            )
        if garbled := [number for number, *pair in rows if any(map(is_mojibake, map(str, pair)))]:
            warn(
                f"{corpus.name} has mojibake in line {first_few(garbled, 5)}. Check --data.encoding, or mend the text."
            )
        self._ids: list[tuple[list[int], list[int]]] = []
        if isinstance(corpus, BinaryCorpus):
            numbers = held_out or range(len(corpus.sources.lengths))
            self._ids = [(corpus.sources[number].tolist(), corpus.targets[number].tolist()) for number in numbers]
        has_source = [bool(source.strip()) for source, _ in self._text] + [len(source) > 1 for source, _ in self._ids]
        if not any(has_source):
            raise InputError(f"There are no sentences in {corpus.name}. Fill that set in, or remove it.")
        place = None if held_out else corpus.place
        paths = project.find_references(place, languages[1], look_around=not self._is_raw) if place else []
        self._references = [self._read_references(path, has_source) for path in paths]
        self._paths, self.digest = paths, digest(self._text, self._ids, self._references)
        self._batches: EvaluationBatches | None = None

    def _read_references(self, path: Path, has_source: list[bool]) -> list[str]:
        ends, count = LineEnds.of(path, self._encoding), len(has_source)
        has_strays = ends.without_returns().fits(LineEnds(count, count - has_source[::-1].index(True), ()))
        lines = list(read_lines(path, self._encoding, returns_end_lines=not (has_strays and ends.returns)))
        if any(line.strip() for line in lines[count:]) or any(has_source[len(lines) :]):
            raise InputError(
                f"{path} has {len(lines):,} lines but {self._corpus.name} has {count:,} pairs, so line "
                f"{min(len(lines), count) + 1:,} has no partner. Give one reference for each pair, in order. If the "
                "preprocessing dropped pairs, run it again without dropping any."
            )
        return lines[:count] + [""] * (count - len(lines))

    @property
    def _is_raw(self) -> bool:
        return isinstance(self._corpus, Corpus) and not self._corpus.pre_split

    @property
    def source_keys(self) -> Keys:
        """A binary set has them once its batches are made."""
        pairs = self._text or (self._batches.pairs if self._batches else [])
        return sentence_keys(source for source, _ in pairs if source.strip())

    def source_ids(self, vocabulary: Vocabulary) -> list[list[int]]:
        """As a binary corpus would hold them."""
        sources = [source for source, _ in self._text]
        encoded = vocabulary.starting().encode(sources, "source", pre_split=not self._is_raw)
        return encoded or [source for source, _ in self._ids]

    def check(self, vocabulary: Vocabulary) -> None:
        """Raise now what would otherwise be raised after an epoch."""
        self.batches(lambda: vocabulary)
        if self._is_raw:
            vocabulary.decode(vocabulary.encode([""], "target")[0])

    def batches(self, get_vocabulary: Callable[[], Vocabulary], scale: int = 1) -> EvaluationBatches:
        """Made once: a set serves one stage, and by its first batch the model has its vocabulary."""
        if self._batches is None:
            self._batches = self._make_batches(None if self._is_raw else get_vocabulary(), scale)
            self._batches.direction = self.direction
        return self._batches

    def _make_batches(self, vocabulary: Vocabulary | None, scale: int) -> EvaluationBatches:
        pairs, ids = (self._text, []) if vocabulary is None else self._joined_up(vocabulary)
        if self._references:
            say(f"References for {self._corpus.name}: {', '.join(map(str, self._paths))}")
            pairs = [(source, reference) for (source, _), reference in zip(pairs, self._references[0], strict=True)]
        elif vocabulary is not None:
            split = self._corpus.place.split if self._corpus.place else "<split>"
            warn(
                f"There is no {split}.raw.{self._languages[1]} for {self._corpus.name}, so its own targets, joined up, "
                "are the references. Such BLEU is not comparable with published scores."
            )
        return EvaluationBatches(pairs, self._references[1:], ids, scale)

    def _joined_up(self, vocabulary: Vocabulary) -> tuple[list[tuple[str, str]], list[tuple[list[int], list[int]]]]:
        """The pairs as raw text, and as ids."""
        if isinstance(self._corpus, BinaryCorpus):
            project.check_ids(self._corpus, vocabulary, self._languages)
            symbols = [*vocabulary.target_symbols[:UNK], _UNKNOWN_IN_REFERENCE, *vocabulary.target_symbols[UNK + 1 :]]
            targets = (vocabulary.join([symbols[token] for token in ids if token > EOS]) for _, ids in self._ids)
            sources = (vocabulary.decode(ids, "source") for ids, _ in self._ids)
            return list(zip(sources, targets, strict=True)), self._ids
        sides = zip(zip(*self._text, strict=True), SIDES, strict=True)
        source_ids, target_ids = (vocabulary.encode(lines, side, pre_split=True) for lines, side in sides)
        if (share := sum(ids.count(UNK) for ids in source_ids) / sum(map(len, source_ids))) > _MANY_UNKNOWN:
            problem = f"{share:.0%} of the source subwords in {self._corpus.name} are unknown."
            if share > _MOST_UNKNOWN:
                raise InputError(f"{problem} Split it with this model's tokenizer, or give the raw text.")
            warn(f"{problem} Was it split for this model?")
        text = [(vocabulary.join(one.split(), "source"), vocabulary.join(other.split())) for one, other in self._text]
        return text, list(zip(source_ids, target_ids, strict=True))
