"""The Transformer's LightningDataModule."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_models.checkpoints.seen import Contents
from lightning_models.core.loops import scaled_setting
from lightning_models.core.reporting import say
from lightning_models.core.settings import OrChanges, check_range, is_list, plain
from lightning_models.datamodules.base import BaseDataModule, Rows, absolute
from lightning_models.datamodules.loader import ResumableLoader
from lightning_models.datamodules.transformer import builtin, layout, mixing
from lightning_models.datamodules.transformer.batching import TokenBatches
from lightning_models.datamodules.transformer.corpora import Corpus
from lightning_models.datamodules.transformer.documents import DocumentFile
from lightning_models.datamodules.transformer.evaluation import EvaluationSet
from lightning_models.datamodules.transformer.layout import AnyCorpus
from lightning_models.datamodules.transformer.mixing import MixedBatches, TrainingCorpus
from lightning_models.datamodules.transformer.prediction import (
    Item,
    OutputFormat,
    PredictionBatches,
    StreamLoader,
    stream_at,
    warning_if_split,
    writing,
)
from lightning_models.datamodules.transformer.splits import FILE_NAMES, Split, Splits, missing
from lightning_models.datamodules.transformer.training import TrainingSet, training_sets
from lightning_models.errors import InputError
from lightning_models.files.broken import report_broken
from lightning_models.files.cache import digest
from lightning_models.files.remote import AnyPath
from lightning_models.files.tables.delimited import Delimited
from lightning_models.files.text import read_lines
from lightning_models.kernels import runs_behind_host
from lightning_models.transformer import Transformer, Vocabulary
from lightning_models.transformer.batch import Lines, Pairs
from lightning_models.transformer.documents.formats import Format, format_of
from lightning_models.transformer.parallel.pairs import Languages
from lightning_models.transformer.parallel.tables import ROLES, PairTable
from lightning_models.transformer.text.directions import NO_TAG, Direction, Directions, tag_symbol

_SCALE_ON_DEVICE = 3  # Of evaluation batches. Their loss then takes about as many tokens as a training batch.


class TransformerDataModule(BaseDataModule):
    """Parallel text, one sentence a line, or a data folder of fairseq or of NVIDIA's Transformer.

    Args:
        data_dir: A folder with `train`, and perhaps `valid` and `test`, each as `.<language>` files, as binary
            files, or as one file of pairs: a table, TMX, XLIFF, PO or a zip from OPUS. Or one such file.
        source_lang: The ending of the source files. Null means the model's language, the binary files', or `en`.
        target_lang: The ending of the target files. Null means the model's language, the binary files', or `de`.
        train_path: The training set: a file of pairs, or the common start of two files' paths. Or a list of those.
        val_path: The validation set, likewise. With none here or in `data_dir`, part of the training set is held out.
        test_path: The test set, likewise.
        corpora: Several training sets, each with its `path`, and perhaps a `weight`, a `tag` and languages of its own.
        temperature: Without weights, a corpus's share is its size to the power of 1 / temperature.
        tag: The tag to validate, test and translate with. Null means the first corpus's, and `none` no tag.
        train_subset: The name of the training set in `data_dir`, if it is not `train`.
        val_subsets: The names of validation sets in `data_dir`. Each is reported, and the first steers training.
        test_subset: The name of the test set in `data_dir`, if it is not `test`.
        report_test: Score the test set at each validation too, as `val/test/bleu`. It steers nothing.
        pre_split: Whether the sets' text is split into subwords already. Null tells by the subwords' marks.
        pre_split_input: Whether the input of `predict` is.
        task: What `predict` does: `translate` lines, or `score` the pairs of a corpus.
        input_format: What `predict` translates: lines of `text`, or a document. Null goes by the file's ending.
        output_format: How `predict` writes. Null means text, but JSON lines for lists or scores in a `.jsonl` file.
        train_pairs: The training set from Python: a DataFrame, a `Dataset`, or rows such as (source, target).
        val_pairs: The validation set, likewise.
        test_pairs: The test set, likewise.
        columns: A table's `source` and `target` columns, by header or by number from 1, if its header does not tell.
        encoding: That of text files without a byte-order mark.
        clean: Leave out training pairs that are surely useless, and refuse a corpus whose sides have slipped.
        dataset: What to use when no data is given: `numbers` is synthetic, and `multi30k` needs `download`.
        download: Download `dataset` into `data_dir`, or else into the cache.
        vocab_size: The most subwords in a newly learnt vocabulary, for both languages together.
        max_tokens: The most tokens in a training batch on one device: pairs times the longest sentence.
        batch_size: The most pairs in a training batch on one device.
        batch_multiple: Training batches hold a multiple of this many pairs, where as many fit. Tensor cores like 8.
        max_length: Training pairs with more tokens on a side are skipped. Null means the model's `max_positions`.
        skip_broken: Leave out lines that cannot be read, and list them.
        cache_dir: Where prepared data is kept. Null means `LIGHTNING_MODELS_CACHE` or the user's cache.
        num_workers: Loader processes for each device.
    """

    model_class = Transformer
    _model: Transformer | None
    _document: DocumentFile | None
    column_roles = ROLES
    data_dir_settings = (
        *BaseDataModule.data_dir_settings,
        "train_subset",
        "val_subsets",
        "test_subset",
        "pre_split",
        "report_test",
        "corpora",
        "temperature",
    )
    path_lists = ("train_path",)
    build_settings = ("vocab_size",)
    in_memory = ("train_pairs", "val_pairs", "test_pairs")

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        train_path: list[str] | str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        corpora: Sequence[OrChanges[TrainingCorpus]] = (),
        temperature: float = 1.0,
        tag: str | None = None,
        train_subset: str | None = None,
        val_subsets: Sequence[str] = (),
        test_subset: str | None = None,
        report_test: bool = False,
        pre_split: bool | None = None,
        pre_split_input: bool = False,
        task: Literal["translate", "score"] = "translate",
        input_format: Literal["text", Format] | None = None,
        output_format: OutputFormat | None = None,
        train_pairs: Rows | None = None,
        val_pairs: Rows | None = None,
        test_pairs: Rows | None = None,
        columns: Mapping[str, str | int] | None = None,
        encoding: str = "utf-8",
        clean: bool = True,
        dataset: Literal["numbers", "multi30k"] | None = None,
        download: bool = False,
        vocab_size: int = 32_000,
        max_tokens: int = 4096,
        batch_size: int | None = None,
        batch_multiple: int = 1,
        max_length: int | None = None,
        skip_broken: bool = False,
        cache_dir: str | Path | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(
            data_dir=data_dir,
            cache_dir=cache_dir,
            batch_size=batch_size,
            num_workers=num_workers,
            skip_broken=skip_broken,
            columns=columns,
            encoding=encoding,
        )
        self.source_lang, self.target_lang, self.tag = source_lang, target_lang, tag
        self.task, self.output_format, self.temperature = task, output_format, temperature
        self.input_format, self._document = input_format, None
        if task not in ("translate", "score") or output_format not in (None, "text", "jsonl"):
            raise InputError("task is translate or score, and output_format is text or jsonl. Check both.")
        if corpora and any(other is not None for other in (train_path, train_pairs, train_subset)):
            raise InputError("corpora names the training sets. Leave out train_path, train_pairs and train_subset.")
        self._corpora = mixing.checked(plain(train_path) if is_list(train_path) else corpora, temperature)
        self.hparams["corpora"] = plain(self._corpora) if corpora else []
        self.report_test, self.pre_split, self.pre_split_input = report_test, pre_split, pre_split_input
        self.dataset, self.download, self.clean = dataset, download, clean
        self.vocab_size, self.max_tokens, self.max_length = vocab_size, max_tokens, max_length
        check_range(self, "vocab_size", "max_tokens", "max_length", low=2, below=1 << 30)
        self.batch_multiple = batch_multiple
        check_range(self, "batch_multiple", low=1)
        if download and dataset != "multi30k":
            raise InputError("download needs a public data set to fetch. Set --data.dataset multi30k.")
        paths: dict[str, Any] = {
            "train": None if is_list(train_path) else train_path,
            "val": val_path,
            "test": test_path,
        }
        lists = {"train": train_pairs, "val": val_pairs, "test": test_pairs}
        subsets = {"train": train_subset, "val": val_subsets, "test": test_subset}
        self._splits = Splits(paths, lists, subsets, has_data_dir=data_dir is not None)
        self._training: list[TrainingSet] = []
        self._sets: dict[str, dict[str, EvaluationSet]] = {}

    @property
    def languages(self) -> tuple[str, str]:
        usual = self._model and self._model.languages
        if not usual and self.data_dir is not None and (usual := layout.languages_in(self.data_dir)):
            usual = usual[::-1] if self.source_lang == usual[1] or self.target_lang == usual[0] else usual
        first = self._corpora[0] if self._corpora else TrainingCorpus("")
        source, target = usual or ("en", "de")
        return self.source_lang or first.source_lang or source, self.target_lang or first.target_lang or target

    def _languages_of(self, corpus: TrainingCorpus) -> Languages:
        return corpus.source_lang or self.languages[0], corpus.target_lang or self.languages[1]

    def _direction_of(self, corpus: TrainingCorpus) -> Direction:
        return Direction(*self._languages_of(corpus), corpus.tag)

    @property
    def directions(self) -> list[Direction]:
        listed = [*map(self._direction_of, self._corpora)] or [Direction(*self.languages, self._own_tag)]
        listed.sort(key=lambda one: (one[:2] != self.languages, self.tag is not None and one.tag != self._own_tag))
        return list(dict.fromkeys(listed))

    @property
    def _own_tag(self) -> str | None:
        return None if self.tag == NO_TAG else self.tag

    @property
    def asked_direction(self) -> Direction:
        return Direction(self.source_lang, self.target_lang, self.tag)

    def _locate(self, split: Split) -> AnyCorpus | None:
        return self._splits.locate(split, self.data_dir, self.languages, self.dataset)

    def _recognised(self, corpus: AnyCorpus) -> AnyCorpus:
        if isinstance(corpus, Corpus):
            corpus.options = self.table_options
            corpus.pre_split = (corpus.pre_split or corpus.looks_split()) if self.pre_split is None else self.pre_split
        return corpus

    def _find(self, split: Split) -> AnyCorpus | None:
        corpus = self._locate(split)
        return None if corpus is None else self._recognised(corpus)

    def _missing(self, split: Split) -> InputError:
        return missing(split, self.data_dir, self.languages, self.dataset)

    def _evaluation_set(self, corpus: AnyCorpus, direction: Direction | None = None) -> EvaluationSet:
        direction = direction or Direction(*self.languages, self.tag)
        return EvaluationSet(self._recognised(corpus), direction)

    def _validation_sets(self) -> dict[str, EvaluationSet]:
        if self.data_dir is not None and "val" in self._splits.subsets:
            names = self._splits.subsets["val"]
            found = {name: layout.open_path(self.data_dir / name, self.languages) for name in names}
        else:
            found = {} if (corpus := self._locate("val")) is None else {"valid": corpus}
        sets = {name: self._evaluation_set(corpus) for name, corpus in found.items()}
        for one in self._corpora:
            if one.val_path is not None:
                direction = self._direction_of(one)
                name = mixing.name_of(one, direction, direction[:2] == self.languages, taken=[*sets, "test"])
                corpus = self._open(Path(one.val_path), one, "val")
                sets[name] = self._evaluation_set(corpus, direction._replace(tag=one.tag or NO_TAG))
        return sets

    def _open(self, path: Path, entry: TrainingCorpus, split: Split) -> AnyCorpus:
        languages = self._languages_of(entry)
        found = layout.find_split(path, FILE_NAMES[split], languages, split == "train") if path.is_dir() else None
        corpus = found or layout.open_path(path, languages, split == "train")
        if isinstance(corpus, Corpus):  # A table without languages has its columns in the usual order.
            corpus.is_reversed = languages == self.languages[::-1]
        return self._recognised(corpus)

    def _training_sets(self) -> list[TrainingSet]:
        if not self._training:
            found = [(self._open(Path(x.path), x, "train"), self._languages_of(x)) for x in self._corpora]
            if not found and (corpus := self._find("train")) is not None:
                found = [(corpus, self.languages)]
            has_validation = (
                "val" in self._splits.subsets or any(one.val_path for one in self._corpora) or self._locate("val")
            )
            cache = self.cache_dir / "transformer"
            self._training = training_sets(found, cache, hold_out=not has_validation, cleans=self.clean)
        return self._training

    def prepare(self, stage: str) -> None:
        self._training, self._sets = [], {}
        if self.trainer is not None and scaled_setting(self.trainer) == "batch_size" and self.batch_size is None:
            raise InputError(
                'These batches are measured in tokens. Call scale_batch_size(..., batch_arg_name="max_tokens", '
                "init_val=1024, max_val=65536)."
            )
        if stage == "predict":
            return
        if self.languages[0] == self.languages[1] and self.data_dir is not None and self.data_dir.is_dir():
            raise InputError(f"source_lang and target_lang are both {self.languages[0]!r}. Set both of them.")
        if self.download:
            self.data_dir = self.data_dir or self.cache_dir / "multi30k"
            builtin.download_multi30k(self.data_dir)
        if stage == "fit":
            if not (digests := [training.check() for training in self._training_sets()]):
                raise self._missing("train")
            self.fingerprint = digests[0] if len(digests) == 1 else digest(digests)
        if stage in ("fit", "validate"):
            self._sets["val"] = self._validation_or_held_out()
            self.validation_fingerprint = digest([one.digest for one in self._sets["val"].values()])
        if stage in ("fit", "test"):
            if (corpus := self._find("test")) is not None:
                self._sets["test"] = {"test": self._evaluation_set(corpus)}
            elif stage == "test" or self.report_test:
                raise self._missing("test")
        if stage == "fit" and self.report_test:
            self._sets["val"] |= self._sets["test"]

    def _validation_or_held_out(self) -> dict[str, EvaluationSet]:
        if sets := self._validation_sets():
            return sets
        if not (training := self._training_sets()):
            raise self._missing("val")
        return {"valid": training[0].held_out(self._corpora[0].tag or NO_TAG if self._corpora else self.tag)}

    def learn_vocabulary(self) -> Vocabulary | None:
        tags = {tag_symbol(one.tag): None for one in self.directions if one.tag}
        with self._broken.gathering():
            sets = self._training_sets()
            return sets[0].vocabulary(self.vocab_size - len(tags), sets[1:]).with_tags(tags) if sets else None

    def _vocabulary(self) -> Vocabulary:
        """The model's, wherever that came from, without its usual language tokens."""
        vocabulary = self._model.vocabulary if self._model else self.learn_vocabulary()
        if vocabulary is None:
            raise self._missing("train")
        return vocabulary.starting()

    def _made_for(self, training: bool) -> str | None:
        return self._vocabulary().description if training else None  # The other batches hold text.

    def training_batches(self) -> TokenBatches:
        model, sets, vocabulary = self._model, self._training_sets(), self._vocabulary()
        if not sets:
            raise self._missing("train")
        for one in itertools.chain.from_iterable(named.values() for named in self._sets.values()):
            one.check(vocabulary)
        directions = [*map(self._direction_of, self._corpora)] or self.directions
        views = [*map(Directions(vocabulary, self.directions).vocabulary_for, directions)]
        mixing.check_distinct(directions, views)
        tests = [*self._sets.get("test", {}).values()]
        scored = {"val": [one for one in self._sets.get("val", {}).values() if one not in tests], "test": tests}
        scored = {split: some for split, some in scored.items() if some}
        encoded = [training.encode(view, scored) for training, view in zip(sets, views, strict=True)]
        limit = min(
            filter(None, [self.max_tokens, self.max_length, model.architecture.max_positions if model else None])
        )
        limits: dict[str, Any] = {"max_tokens": self.max_tokens, "max_pairs": self.batch_size, "max_length": limit}
        limits["multiple"] = self.batch_multiple
        if len(sets) == 1:
            batches = TokenBatches(*encoded[0][:2], is_left_out=encoded[0][2], **limits)
            sizes = counts = [len(batches.kept)]
        else:
            batches = mixed = MixedBatches(encoded, mixing.weights(self._corpora), self.temperature, **limits)
            sizes, counts = mixed.sizes, mixed.counts
        cure = "Split the text into sentences, or raise --data.max_tokens, --data.max_length or --model.max_positions."
        if not all(sizes):
            raise InputError(f"Every pair in {sets[sizes.index(0)].name} is longer than {limit:,} tokens. {cure}")
        if batches.too_long:
            say(f"Skipping {batches.too_long:,} training pairs that are longer than {limit:,} tokens. {cure}")
        origin = sets[0].name if len(sets) == 1 else f"{len(sets)} corpora"
        say(f"Training on {len(batches.kept):,} pairs from {origin}, in {len(batches):,} batches.")
        for training, direction, size, count in zip(sets, directions, sizes, counts, strict=True) if sets[1:] else ():
            share, times = count / sum(counts), count / size
            say(f"  {share:.1%} from {training.name}, {direction}: {size:,} pairs, {times:.3g} times an epoch.")
        return batches

    def left_out(self) -> Iterator[Sequence[str | int]]:
        """Once there is a training loader: a header, and each pair of text that it lacks as dirt or as a leak."""
        yield "reason", "line", "source", "target", "corpus"
        for training in self._training:
            yield from ((*row, Path(training.name).name) for row in training.left_out())

    def training_contents(self) -> Contents:
        return {"sources": np.concatenate([one.source_keys() for one in self._training])} if self._training else {}

    def scored_contents(self) -> dict[str, Contents]:
        return {
            f"{split}/{name}" if number else split: {"sources": one.source_keys}
            for split, sets in self._sets.items()
            for number, (name, one) in enumerate(sets.items())
        }

    def largest_batches(self) -> list[Pairs]:
        batches = self._training_batches
        return batches.largest() if isinstance(batches, TokenBatches) else []

    def _evaluation_loader(self, one: EvaluationSet) -> ResumableLoader[Lines]:
        is_on_device = self.trainer is not None and runs_behind_host(self.trainer.strategy.root_device)
        return self.loader(one.batches(self._vocabulary, _SCALE_ON_DEVICE if is_on_device else 1))

    def val_dataloader(self) -> dict[str, ResumableLoader[Lines]]:
        return {name: self._evaluation_loader(one) for name, one in self._sets["val"].items()}

    def test_dataloader(self) -> ResumableLoader[Lines]:
        return self._evaluation_loader(self._sets["test"]["test"])

    def predict_dataloader(self) -> ResumableLoader[Lines] | StreamLoader:
        """The lines or pairs of `predict_input` or, if that is not set, of the test set."""
        wanted = "score" if self.task == "score" else "nbest" if self.output_format == "jsonl" else "text"
        like = Lines([], [], direction=self.asked_direction, wanted=wanted)  # type: ignore[arg-type]
        if file := self._open_document():
            batches = PredictionBatches(file.document.texts, like, file.document.line_numbers)
            return self.prediction_loader(batches, file.files, num_workers=0)
        if (stream := stream_at(self.predict_input)) is not None:
            if self.trainer is not None and self.trainer.world_size > 1:
                raise InputError(f"{stream.name} cannot feed several devices. Give a file, or --trainer.devices 1.")
            self.claim_output(None)
            return StreamLoader(stream, self.table_options.encoding, self._parse, like, self._broken)
        with self._broken.gathering():
            batches = PredictionBatches(items := self._stored_items(), like)
        reads = items.files if isinstance(items, Corpus) else ()
        return self.prediction_loader(batches, reads, num_workers=0)  # Workers would share the spool's file position.

    def _open_document(self) -> DocumentFile | None:
        path = None if self.predict_input in (None, "-") else absolute(self.predict_input or "")
        format, self._document = self.input_format or (format_of(path) if path else None), None
        if self.task != "translate" or self.predict_input is None or format is None or format == "text":
            return None
        model = self._model
        if (
            self.output_format
            or self.pre_split_input
            or (model and (model.search.nbest > 1 or not model.documents.protect_spans))
        ):
            raise InputError(
                f"A document keeps its form, so it takes no nbest, output_format or pre_split_input, and needs "
                f"protect_spans. To translate {path or 'the input'} line by line, set --data.input_format text."
            )
        if path is None and self.trainer is not None and self.trainer.world_size > 1:
            raise InputError("Standard input cannot feed several devices. Give a file, or --trainer.devices 1.")
        self._document = DocumentFile(path, format, self.table_options.encoding)
        return self._document

    def _stored_items(self) -> Iterable[Item]:
        if self.predict_input is None:
            if (corpus := self._find("test")) is None:
                raise InputError("There is nothing to translate. Set the datamodule's predict_input to a text file.")
            test = self._evaluation_set(corpus).batches(self._vocabulary)
            return test.pairs if self.task == "score" else [pair[0] for pair in test.ids or test.pairs]
        if self.task == "translate":
            return self._parse(read_lines(absolute(self.predict_input), self.table_options.encoding, are_items=True))
        corpus = self._recognised(layout.open_path(absolute(self.predict_input), self.languages))
        if not isinstance(corpus, Corpus) or corpus.pre_split:
            raise InputError(
                f"Pairs are scored as raw text, and {corpus.name} is split into subwords. Give the raw one."
            )
        return corpus

    def _parse(self, lines: Iterator[str]) -> Iterator[Item]:
        if self.task == "score":
            return self._pairs_in(lines)
        if not self.pre_split_input:
            return self._with_known_targets(warning_if_split(lines))
        vocabulary = self._vocabulary()
        return (vocabulary.encode([line], "source", pre_split=True)[0] for line in lines)

    def _pairs_in(self, lines: Iterator[str]) -> Iterator[Item]:
        table = Delimited.of_stream("The input", lines, self.table_options)
        yield from (row[1:] for row in PairTable(table, self.languages))

    def _with_known_targets(self, lines: Iterator[str]) -> Iterator[str]:
        """A line with a target token that the model lacks is broken, and so is found before the work starts."""
        for number, line in enumerate(lines, 1):
            try:
                if self._model is not None:
                    self._model.vocabulary.typed_language(line)
            except InputError as error:
                report_broken(("input", number), f"The input, line {number}: {error}")
                line = ""
            yield line

    def prediction_writer(self, output: AnyPath) -> AbstractContextManager[Callable[[list[Any]], object]]:
        assert self.destination is not None
        if self._document is not None:
            return self._document.writing(self.destination, self.journal())
        return writing(self.destination, self.journal(), self.output_format)

    @property
    def batch_budget(self) -> tuple[int, str]:
        return self.max_tokens, "tokens"
