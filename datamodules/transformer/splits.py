"""Where each split comes from: rows in memory, a path of its own, the data folder, or the built-in set."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from lightning_models.datamodules.base import absolute, given_rows
from lightning_models.datamodules.transformer import builtin, layout
from lightning_models.datamodules.transformer.corpora import InMemory
from lightning_models.datamodules.transformer.layout import AnyCorpus
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_KINDS
from lightning_models.transformer.parallel.pairs import Languages

Split = Literal["train", "val", "test"]
FILE_NAMES = {"train": ["train"], "val": ["valid", "val", "validation", "dev"], "test": ["test"]}


class Splits:
    """What the user has named for each split. The data folder and the languages may change, so they are given later."""

    def __init__(
        self,
        paths: Mapping[str, str | Path | None],
        lists: Mapping[str, Any],
        subsets: Mapping[str, str | Sequence[str] | None],
        has_data_dir: bool,
    ) -> None:
        self._paths = {split: absolute(path) for split, path in paths.items() if path is not None}
        self._lists = given_rows(lists, self._paths, "pairs")
        self.subsets = {key: [names] if isinstance(names, str) else [*names] for key, names in subsets.items() if names}
        for split in self.subsets:
            if split in self._paths | self._lists or not has_data_dir:
                raise InputError(
                    f"{split}_subset{'s' * (split == 'val')} names what is in data_dir, so give data_dir, and neither "
                    f"{split}_path nor {split}_pairs."
                )

    def locate(
        self, split: Split, data_dir: Path | None, languages: Languages, dataset: str | None
    ) -> AnyCorpus | None:
        is_training = split == "train"
        if split in self._lists:
            return InMemory(self._lists[split], f"{split}_pairs", languages)
        if split in self._paths:
            return layout.open_path(self._paths[split], languages, sharded=is_training)
        if data_dir is None:
            if dataset == "numbers" and "train" not in self._paths | self._lists:
                return InMemory(builtin.number_words(FILE_NAMES[split][0]), "the synthetic number words")
            return None
        if data_dir.is_file():
            return layout.open_path(data_dir, languages, sharded=True) if is_training else None
        if split in self.subsets:
            return layout.open_path(data_dir / self.subsets[split][0], languages, sharded=is_training)
        corpus = layout.find_split(data_dir, FILE_NAMES[split], languages, sharded=is_training)
        if corpus is None and is_training:
            others = [*FILE_NAMES["val"], *FILE_NAMES["test"], *itertools.chain(*self.subsets.values())]
            return layout.only_corpus(data_dir, languages, others)
        return corpus


def missing(split: Split, data_dir: Path | None, languages: Languages, dataset: str | None) -> InputError:
    name, (source, target) = FILE_NAMES[split][0], languages
    kind = SPLIT_KINDS[split]
    if data_dir is None:
        fetch = " To fetch Multi30k, add --data.download true." if dataset == "multi30k" else ""
        return InputError(f"There is no {kind} data. Give --data.data_dir or --data.{split}_path.{fetch}")
    if data_dir.is_file():
        return InputError(f"{data_dir} is taken as training data. Give the {kind} set as --data.{split}_path.")
    if not data_dir.exists():
        several = " For several corpora, give --data.train_path a list." * data_dir.as_posix().endswith("]")
        return InputError(f"The data folder {data_dir} does not exist. Check --data.data_dir.{several}")
    return InputError(
        f"There is no {kind} split: expected {name}.{source} and {name}.{target}, a file such as {name}.csv or "
        f"{name}.tmx, or {name}.{source}-{target}.*.idx. Add it, give --data.{split}_subset{'s' * (split == 'val')} or "
        f"--data.{split}_path, or set --data.source_lang and --data.target_lang. "
        f"{layout.describe_folder(data_dir)}"
    )
