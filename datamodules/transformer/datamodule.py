"""The Transformer's LightningDataModule."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Literal

from lightning_models.datamodules.base import AnyPath, BaseDataModule, absolute
from lightning_models.datamodules.loader import ResumableLoader
from lightning_models.datamodules.transformer import builtin, layout
from lightning_models.datamodules.transformer.batching import EvaluationBatches, PredictionBatches, TokenBatches
from lightning_models.datamodules.transformer.corpora import Corpus, InMemory
from lightning_models.datamodules.transformer.preparation import TrainingText
from lightning_models.errors import InputError
from lightning_models.reporting import first_few, say, warn
from lightning_models.settings import check_range
from lightning_models.storage.atomic import atomic_write
from lightning_models.storage.listing import SPLIT_KINDS
from lightning_models.storage.text import decode_lines, read_lines
from lightning_models.transformer import Transformer, Vocabulary
from lightning_models.transformer.batch import Lines

_Split = Literal["train", "val", "test"]
_FILE_NAMES = {"train": ["train"], "val": ["valid", "val", "validation", "dev"], "test": ["test"]}


class TransformerDataModule(BaseDataModule):
    """Raw parallel text, one sentence a line.

    Args:
        data_dir: A folder with `train`, and perhaps `valid` and `test`, each as `.<language>` files or one `.tsv`,
            gzipped or not. Or one tab-separated file.
        source_lang: The ending of the source files. Null means the model's language, or else `en`.
        target_lang: The ending of the target files. Null means the model's language, or else `de`.
        train_path: The training set: a tab-separated file, or the common start of two files' paths.
        val_path: The validation set, likewise. With none here or in `data_dir`, part of the training set is held out.
        test_path: The test set, likewise.
        val_subsets: The names of validation sets in `data_dir`. Each is reported, and the first steers training.
        train_pairs: The training set as (source, target) strings, from Python.
        val_pairs: The validation set, likewise.
        test_pairs: The test set, likewise.
        dataset: What to use when no data is given: `numbers` is synthetic, and `multi30k` needs `download`.
        download: Download `dataset` into `data_dir`, or else into the cache.
        vocab_size: The most subwords in a newly learnt vocabulary, for both languages together.
        max_tokens: The most tokens in a training batch on one device: pairs times the longest sentence.
        batch_size: The most pairs in a training batch on one device.
        max_length: Training pairs with more tokens on a side are skipped. Null means the model's `max_positions`.
        cache_dir: Where prepared data is kept. Null means `LIGHTNING_MODELS_CACHE` or the user's cache.
        num_workers: Loader processes for each device.
    """

    data_dir_settings = ("download", "val_subsets")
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
        val_subsets: Sequence[str] = (),
        train_pairs: Sequence[tuple[str, str]] | None = None,
        val_pairs: Sequence[tuple[str, str]] | None = None,
        test_pairs: Sequence[tuple[str, str]] | None = None,
        dataset: Literal["numbers", "multi30k"] | None = None,
        download: bool = False,
        vocab_size: int = 32_000,
        max_tokens: int = 4096,
        batch_size: int | None = None,
        max_length: int | None = None,
        cache_dir: str | Path | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(data_dir=data_dir, cache_dir=cache_dir, batch_size=batch_size, num_workers=num_workers)
        self.source_lang, self.target_lang = source_lang, target_lang
        self.val_subsets = [val_subsets] if isinstance(val_subsets, str) else list(val_subsets)
        self.dataset, self.download = dataset, download
        self.vocab_size, self.max_tokens, self.max_length = vocab_size, max_tokens, max_length
        check_range(self, "vocab_size", "max_tokens", "max_length", low=2, below=1 << 30)
        if download and dataset != "multi30k":
            raise InputError("download needs a public data set to fetch. Set --data.dataset multi30k.")
        paths = {"train": train_path, "val": val_path, "test": test_path}
        lists = {"train": train_pairs, "val": val_pairs, "test": test_pairs}
        self._paths = {split: absolute(path) for split, path in paths.items() if path is not None}
        self._lists = {split: InMemory(pairs, f"{split}_pairs") for split, pairs in lists.items() if pairs is not None}
        if both := self._paths.keys() & self._lists.keys():
            raise InputError(f"Give {min(both)}_path or {min(both)}_pairs, not both.")
        if self.val_subsets and ("val" in self._paths | self._lists or data_dir is None):
            raise InputError(
                "val_subsets names sets in data_dir, so give data_dir, and neither val_path nor val_pairs."
            )
        self._text: TrainingText | None = None
        self._sets: dict[str, dict[str, EvaluationBatches]] = {}

    @property
    def _model(self) -> Transformer | None:
        model = self.trainer and self.trainer.lightning_module
        return model if isinstance(model, Transformer) else None

    @property
    def languages(self) -> tuple[str, str]:
        source, target = (self._model and self._model.languages) or ("en", "de")
        return self.source_lang or source, self.target_lang or target

    def _find(self, split: _Split) -> Corpus | None:
        if split in self._lists:
            return self._lists[split]
        if split in self._paths:
            return layout.open_path(self._paths[split], self.languages)
        if self.data_dir is None:
            if self.dataset == "numbers" and "train" not in self._paths | self._lists:
                return InMemory(builtin.number_words(_FILE_NAMES[split][0]), "the synthetic number words")
            return None
        if self.data_dir.is_file():
            return layout.open_path(self.data_dir, self.languages) if split == "train" else None
        corpus = layout.find_split(self.data_dir, _FILE_NAMES[split], self.languages)
        if corpus is None and split == "train":
            others = [*_FILE_NAMES["val"], *_FILE_NAMES["test"], *self.val_subsets]
            return layout.only_table(self.data_dir, self.languages, others)
        return corpus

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
            f"There is no {kind} split: expected {name}.{source} and {name}.{target}, or {name}.tsv. Add it, give "
            f"--data.{split}_path, or set --data.source_lang and --data.target_lang. "
            f"{layout.describe_folder(self.data_dir)}"
        )

    def _validation_corpora(self) -> dict[str, Corpus]:
        if self.data_dir is not None and self.val_subsets:
            return {name: layout.open_path(self.data_dir / name, self.languages) for name in self.val_subsets}
        corpus = self._find("val")
        return {} if corpus is None else {"valid": corpus}

    def _training_text(self) -> TrainingText | None:
        if self._text is None and (corpus := self._find("train")) is not None:
            self._text = TrainingText(corpus, self.cache_dir / "transformer", hold_out=not self._validation_corpora())
        return self._text

    def prepare(self, stage: str) -> None:
        self._text = None
        if stage == "predict":
            return
        if self.languages[0] == self.languages[1] and self.data_dir is not None and self.data_dir.is_dir():
            raise InputError(f"source_lang and target_lang are both {self.languages[0]!r}. Set both of them.")
        if self.download:
            self.data_dir = self.data_dir or self.cache_dir / "multi30k"
            builtin.download_multi30k(self.data_dir)
        if stage == "fit":
            self._set_up_training()
        if stage in ("fit", "validate"):
            self._sets["val"] = {name: _batches(corpus) for name, corpus in self._validation_or_held_out().items()}
        if stage in ("fit", "test"):
            if (corpus := self._find("test")) is not None:
                self._sets["test"] = {"test": _batches(corpus)}
            elif stage == "test":
                raise self._missing("test")

    def _set_up_training(self) -> None:
        if (text := self._training_text()) is None:
            raise self._missing("train")
        if empty := text.survey.empty:
            lines = first_few(text.survey.first_empty_lines) + (", ..." if empty > 5 else "")
            say(f"Skipping {empty:,} training pairs with an empty side (lines {lines}).")
        self.fingerprint = text.corpus.digest

    def _validation_or_held_out(self) -> dict[str, Corpus]:
        if corpora := self._validation_corpora():
            return corpora
        if (text := self._training_text()) is None:
            raise self._missing("val")
        say(f"With no validation set, {len(text.survey.held_out):,} of {text.survey.usable:,} pairs are held out.")
        return {"valid": InMemory(text.survey.held_out, "the held-out pairs")}

    def learn_vocabulary(self) -> Vocabulary | None:
        if (text := self._training_text()) is None:
            return None
        vocabulary = text.learn_vocabulary(self.vocab_size)
        if (size := len(vocabulary.target_symbols)) < self.vocab_size:
            say(f"The vocabulary has {size:,} subwords: the text is too small for {self.vocab_size:,}.")
        return vocabulary

    def training_batches(self) -> TokenBatches:
        """Encoded with the model's vocabulary, wherever that came from."""
        model, text = self._model, self._training_text()
        vocabulary = model.vocabulary if model else self.learn_vocabulary()
        if text is None or vocabulary is None:
            raise self._missing("train")
        sources, targets, unknown = text.encode(vocabulary)
        limits = [self.max_tokens, self.max_length, model.architecture.max_positions if model else None]
        limit = min(filter(None, limits))
        batches = TokenBatches(
            sources, targets, max_tokens=self.max_tokens, max_pairs=self.batch_size, max_length=limit
        )
        cure = "Split the text into sentences, or raise --data.max_tokens, --data.max_length or --model.max_positions."
        if not len(batches):
            raise InputError(f"Every pair in {text.corpus.name} is longer than {limit:,} tokens. {cure}")
        if skipped := len(sources.lengths) - len(batches.kept):
            say(f"Skipping {skipped:,} training pairs that are longer than {limit:,} tokens. {cure}")
        if unknown:
            warn(
                f"{unknown:,} training tokens are not in the model's vocabulary, and become <unk>. "
                "When fine-tuning, --model.new_vocabulary true learns one for this text."
            )
        say(f"Training on {len(batches.kept):,} pairs from {text.corpus.name}, in {len(batches):,} batches.")
        return batches

    def val_dataloader(self) -> dict[str, ResumableLoader[Lines]]:
        return {name: self.loader(batches) for name, batches in self._sets["val"].items()}

    def test_dataloader(self) -> ResumableLoader[Lines]:
        return self.loader(self._sets["test"]["test"])

    def predict_dataloader(self) -> ResumableLoader[Lines]:
        """The lines of `predict_input` or, if that is not set, the test set's sources."""
        if self.predict_input == "-":
            lines = decode_lines(sys.stdin.buffer, "Standard input")
        elif self.predict_input is not None:
            lines = read_lines(Path(self.predict_input))
        elif (corpus := self._find("test")) is not None:
            lines = (source for source, _ in corpus)
        else:
            raise InputError("There is nothing to translate. Set the datamodule's predict_input to a text file.")
        loader = self.loader(PredictionBatches(lines))
        loader.num_workers = 0  # Workers would share the spool's file position.
        return loader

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


def _batches(corpus: Corpus) -> EvaluationBatches:
    pairs = list(corpus)
    if not any(source.strip() for source, _ in pairs):
        raise InputError(f"There are no sentences in {corpus.name}. Fill that set in, or remove it.")
    return EvaluationBatches(pairs)
