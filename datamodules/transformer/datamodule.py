"""The Transformer's LightningDataModule."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Literal

from lightning_models.datamodules.base import AnyPath, BaseDataModule, absolute
from lightning_models.datamodules.loader import ResumableLoader
from lightning_models.datamodules.transformer import builtin, layout
from lightning_models.datamodules.transformer.batching import PredictionBatches, TokenBatches
from lightning_models.datamodules.transformer.corpora import Corpus, InMemory, looks_split
from lightning_models.datamodules.transformer.evaluation import EvaluationSet
from lightning_models.datamodules.transformer.layout import AnyCorpus
from lightning_models.datamodules.transformer.training import TrainingSet, training_set
from lightning_models.errors import InputError
from lightning_models.loops import scaled_setting
from lightning_models.reporting import say, warn
from lightning_models.settings import check_range
from lightning_models.storage.atomic import atomic_write
from lightning_models.storage.listing import SPLIT_KINDS
from lightning_models.storage.text import decode_lines, read_lines
from lightning_models.transformer import Transformer, Vocabulary
from lightning_models.transformer.batch import Lines, Pairs

_Split = Literal["train", "val", "test"]
_FILE_NAMES = {"train": ["train"], "val": ["valid", "val", "validation", "dev"], "test": ["test"]}


class TransformerDataModule(BaseDataModule):
    """Parallel text, one sentence a line, or a data folder of fairseq or of NVIDIA's Transformer.

    Args:
        data_dir: A folder with `train`, and perhaps `valid` and `test`, each as `.<language>` files or one `.tsv`,
            gzipped or not, or as binary files. Or one tab-separated file.
        source_lang: The ending of the source files. Null means the model's language, the binary files', or `en`.
        target_lang: The ending of the target files. Null means the model's language, the binary files', or `de`.
        train_path: The training set: a tab-separated file, or the common start of two files' paths.
        val_path: The validation set, likewise. With none here or in `data_dir`, part of the training set is held out.
        test_path: The test set, likewise.
        train_subset: The name of the training set in `data_dir`, if it is not `train`.
        val_subsets: The names of validation sets in `data_dir`. Each is reported, and the first steers training.
        test_subset: The name of the test set in `data_dir`, if it is not `test`.
        report_test: Score the test set at each validation too, as `val/test/bleu`. It steers nothing.
        pre_split: Whether the sets' text is split into subwords already. Null tells by the subwords' marks.
        pre_split_input: Whether the input of `predict` is.
        train_pairs: The training set as (source, target) strings, from Python.
        val_pairs: The validation set, likewise.
        test_pairs: The test set, likewise.
        dataset: What to use when no data is given: `numbers` is synthetic, and `multi30k` needs `download`.
        download: Download `dataset` into `data_dir`, or else into the cache.
        vocab_size: The most subwords in a newly learnt vocabulary, for both languages together.
        max_tokens: The most tokens in a training batch on one device: pairs times the longest sentence.
        batch_size: The most pairs in a training batch on one device.
        batch_multiple: Training batches hold a multiple of this many pairs, where as many fit. Tensor cores like 8.
        max_length: Training pairs with more tokens on a side are skipped. Null means the model's `max_positions`.
        cache_dir: Where prepared data is kept. Null means `LIGHTNING_MODELS_CACHE` or the user's cache.
        num_workers: Loader processes for each device.
    """

    data_dir_settings = ("download", "train_subset", "val_subsets", "test_subset", "pre_split", "report_test")
    build_settings = ("vocab_size",)
    in_memory = ("train_pairs", "val_pairs", "test_pairs")

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        train_path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        train_subset: str | None = None,
        val_subsets: Sequence[str] = (),
        test_subset: str | None = None,
        report_test: bool = False,
        pre_split: bool | None = None,
        pre_split_input: bool = False,
        train_pairs: Sequence[tuple[str, str]] | None = None,
        val_pairs: Sequence[tuple[str, str]] | None = None,
        test_pairs: Sequence[tuple[str, str]] | None = None,
        dataset: Literal["numbers", "multi30k"] | None = None,
        download: bool = False,
        vocab_size: int = 32_000,
        max_tokens: int = 4096,
        batch_size: int | None = None,
        batch_multiple: int = 1,
        max_length: int | None = None,
        cache_dir: str | Path | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(data_dir=data_dir, cache_dir=cache_dir, batch_size=batch_size, num_workers=num_workers)
        self.source_lang, self.target_lang = source_lang, target_lang
        self.report_test, self.pre_split, self.pre_split_input = report_test, pre_split, pre_split_input
        self.dataset, self.download = dataset, download
        self.vocab_size, self.max_tokens, self.max_length = vocab_size, max_tokens, max_length
        check_range(self, "vocab_size", "max_tokens", "max_length", low=2, below=1 << 30)
        self.batch_multiple = batch_multiple
        check_range(self, "batch_multiple", low=1)
        if download and dataset != "multi30k":
            raise InputError("download needs a public data set to fetch. Set --data.dataset multi30k.")
        paths = {"train": train_path, "val": val_path, "test": test_path}
        lists = {"train": train_pairs, "val": val_pairs, "test": test_pairs}
        self._paths = {split: absolute(path) for split, path in paths.items() if path is not None}
        self._lists = {split: InMemory(pairs, f"{split}_pairs") for split, pairs in lists.items() if pairs is not None}
        if both := self._paths.keys() & self._lists.keys():
            raise InputError(f"Give {min(both)}_path or {min(both)}_pairs, not both.")
        subsets = {"train": train_subset, "val": val_subsets, "test": test_subset}
        self._subsets = {
            key: [names] if isinstance(names, str) else [*names] for key, names in subsets.items() if names
        }
        for split in self._subsets:
            if split in self._paths | self._lists or data_dir is None:
                raise InputError(
                    f"{split}_subset{'s' * (split == 'val')} names what is in data_dir, so give data_dir, and neither "
                    f"{split}_path nor {split}_pairs."
                )
        self._training: TrainingSet | None = None
        self._sets: dict[str, dict[str, EvaluationSet]] = {}

    @property
    def _model(self) -> Transformer | None:
        model = self.trainer and self.trainer.lightning_module
        return model if isinstance(model, Transformer) else None

    @property
    def languages(self) -> tuple[str, str]:
        usual = self._model and self._model.languages
        if not usual and self.data_dir is not None and (usual := layout.languages_in(self.data_dir)):
            usual = usual[::-1] if self.source_lang == usual[1] or self.target_lang == usual[0] else usual
        source, target = usual or ("en", "de")
        return self.source_lang or source, self.target_lang or target

    def _locate(self, split: _Split) -> AnyCorpus | None:
        is_training = split == "train"
        if split in self._lists:
            return self._lists[split]
        if split in self._paths:
            return layout.open_path(self._paths[split], self.languages, sharded=is_training)
        if self.data_dir is None:
            if self.dataset == "numbers" and "train" not in self._paths | self._lists:
                return InMemory(builtin.number_words(_FILE_NAMES[split][0]), "the synthetic number words")
            return None
        if self.data_dir.is_file():
            return layout.open_path(self.data_dir, self.languages, sharded=True) if is_training else None
        if split in self._subsets:
            return layout.open_path(self.data_dir / self._subsets[split][0], self.languages, sharded=is_training)
        corpus = layout.find_split(self.data_dir, _FILE_NAMES[split], self.languages, sharded=is_training)
        if corpus is None and is_training:
            others = [*_FILE_NAMES["val"], *_FILE_NAMES["test"], *itertools.chain(*self._subsets.values())]
            return layout.only_table(self.data_dir, self.languages, others)
        return corpus

    def _recognised(self, corpus: AnyCorpus) -> AnyCorpus:
        if isinstance(corpus, Corpus):
            corpus.pre_split = (corpus.pre_split or corpus.looks_split()) if self.pre_split is None else self.pre_split
        return corpus

    def _find(self, split: _Split) -> AnyCorpus | None:
        corpus = self._locate(split)
        return None if corpus is None else self._recognised(corpus)

    def _missing(self, split: _Split) -> InputError:
        name, (source, target) = _FILE_NAMES[split][0], self.languages
        kind = SPLIT_KINDS[split]
        if self.data_dir is None:
            fetch = " To fetch Multi30k, add --data.download true." if self.dataset == "multi30k" else ""
            return InputError(f"There is no {kind} data. Give --data.data_dir or --data.{split}_path.{fetch}")
        if self.data_dir.is_file():
            return InputError(f"{self.data_dir} is taken as training data. Give the {kind} set as --data.{split}_path.")
        if not self.data_dir.exists():
            return InputError(f"The data folder {self.data_dir} does not exist. Check --data.data_dir.")
        return InputError(
            f"There is no {kind} split: expected {name}.{source} and {name}.{target}, {name}.tsv, or "
            f"{name}.{source}-{target}.*.idx. Add it, give --data.{split}_subset{'s' * (split == 'val')} or "
            f"--data.{split}_path, or set --data.source_lang and --data.target_lang. "
            f"{layout.describe_folder(self.data_dir)}"
        )

    def _validation_corpora(self) -> dict[str, AnyCorpus]:
        if self.data_dir is not None and "val" in self._subsets:
            found = {name: layout.open_path(self.data_dir / name, self.languages) for name in self._subsets["val"]}
            return {name: self._recognised(corpus) for name, corpus in found.items()}
        corpus = self._find("val")
        return {} if corpus is None else {"valid": corpus}

    def _training_set(self) -> TrainingSet | None:
        if self._training is None and (corpus := self._find("train")) is not None:
            folder, hold_out = self.cache_dir / "transformer", not self._validation_corpora()
            self._training = training_set(corpus, self.languages, folder, hold_out)
        return self._training

    def prepare(self, stage: str) -> None:
        self._training, self._sets = None, {}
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
            if (training := self._training_set()) is None:
                raise self._missing("train")
            self.fingerprint = training.check()
        if stage in ("fit", "validate"):
            self._sets["val"] = self._validation_or_held_out()
        if stage in ("fit", "test"):
            if (corpus := self._find("test")) is not None:
                self._sets["test"] = {"test": EvaluationSet(corpus, self.languages)}
            elif stage == "test" or self.report_test:
                raise self._missing("test")
        if stage == "fit" and self.report_test:
            self._sets["val"] |= self._sets["test"]

    def _validation_or_held_out(self) -> dict[str, EvaluationSet]:
        if corpora := self._validation_corpora():
            return {name: EvaluationSet(corpus, self.languages) for name, corpus in corpora.items()}
        if (training := self._training_set()) is None:
            raise self._missing("val")
        return {"valid": training.held_out()}

    def learn_vocabulary(self) -> Vocabulary | None:
        training = self._training_set()
        return None if training is None else training.vocabulary(self.vocab_size)

    def _vocabulary(self) -> Vocabulary:
        """The model's, wherever that came from."""
        vocabulary = self._model.vocabulary if self._model else self.learn_vocabulary()
        if vocabulary is None:
            raise self._missing("train")
        return vocabulary

    def training_batches(self) -> TokenBatches:
        model, training, vocabulary = self._model, self._training_set(), self._vocabulary()
        if training is None:
            raise self._missing("train")
        for one in itertools.chain.from_iterable(sets.values() for sets in self._sets.values()):
            one.check(vocabulary)
        sources, targets, is_left_out = training.encode(vocabulary)
        limits = [self.max_tokens, self.max_length, model.architecture.max_positions if model else None]
        limit = min(filter(None, limits))
        batches = TokenBatches(
            sources,
            targets,
            max_tokens=self.max_tokens,
            max_pairs=self.batch_size,
            max_length=limit,
            multiple=self.batch_multiple,
            is_left_out=is_left_out,
        )
        cure = "Split the text into sentences, or raise --data.max_tokens, --data.max_length or --model.max_positions."
        if not len(batches):
            raise InputError(f"Every pair in {training.name} is longer than {limit:,} tokens. {cure}")
        if batches.too_long:
            say(f"Skipping {batches.too_long:,} training pairs that are longer than {limit:,} tokens. {cure}")
        say(f"Training on {len(batches.kept):,} pairs from {training.name}, in {len(batches):,} batches.")
        return batches

    def largest_batches(self) -> list[Pairs]:
        batches = self._training_batches
        return batches.largest() if isinstance(batches, TokenBatches) else []

    def val_dataloader(self) -> dict[str, ResumableLoader[Lines]]:
        return {name: self.loader(one.batches(self._vocabulary)) for name, one in self._sets["val"].items()}

    def test_dataloader(self) -> ResumableLoader[Lines]:
        return self.loader(self._sets["test"]["test"].batches(self._vocabulary))

    def predict_dataloader(self) -> ResumableLoader[Lines]:
        """The lines of `predict_input` or, if that is not set, the test set's sources."""
        lines: Iterable[str | list[int]]
        if self.predict_input is not None:
            path = Path(self.predict_input)
            text = decode_lines(sys.stdin.buffer, "Standard input") if self.predict_input == "-" else read_lines(path)
            lines = self._sources(text)
        elif (corpus := self._find("test")) is not None:
            test = EvaluationSet(corpus, self.languages).batches(self._vocabulary)
            lines = [source for source, _ in test.ids] or [source for source, _ in test.pairs]
        else:
            raise InputError("There is nothing to translate. Set the datamodule's predict_input to a text file.")
        loader = self.loader(PredictionBatches(lines))
        loader.num_workers = 0  # Workers would share the spool's file position.
        return loader

    def _sources(self, lines: Iterator[str]) -> Iterable[str | list[int]]:
        if self.pre_split_input:
            vocabulary = self._vocabulary()
            return (vocabulary.encode([line], "source", pre_split=True)[0] for line in lines)
        if looks_split(head := list(itertools.islice(lines, 100))):
            warn(
                "The input is taken as raw text, but looks split into subwords. If so, set --data.pre_split_input true."
            )
        return itertools.chain(head, lines)

    @contextmanager
    def prediction_writer(self, output: AnyPath) -> Iterator[Callable[[list[str]], object]]:
        with nullcontext(sys.stdout.buffer) if output == "-" else atomic_write(Path(output)) as stream:

            def write(lines: list[str]) -> None:
                stream.writelines(f"{line}\n".encode() for line in lines)
                stream.flush()

            yield write

    @property
    def batch_budget(self) -> tuple[int, str]:
        return self.max_tokens, "tokens"
