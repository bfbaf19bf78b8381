"""The base of both vocoders' LightningDataModules."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor

from lightning_models.audio.arrays import MEL_SUFFIXES
from lightning_models.audio.files import AUDIO_SUFFIXES, write_wav
from lightning_models.audio.spectra import Features
from lightning_models.checkpoints.seen import Contents
from lightning_models.core.reporting import say
from lightning_models.core.settings import check_range
from lightning_models.datamodules.base import BaseDataModule, Rows, absolute, given_rows
from lightning_models.datamodules.holdout import held_out
from lightning_models.datamodules.loader import ResumableLoader
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.readers.recordings.lists import read_list
from lightning_models.datamodules.vocoding import builtin, layout
from lightning_models.datamodules.vocoding.clips import Clips, MelFolder, WholeClips
from lightning_models.datamodules.vocoding.prediction import Inputs
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_KINDS, without_suffix
from lightning_models.files.remote import AnyPath
from lightning_models.files.tables import RowsInMemory
from lightning_models.vocoding.batch import Clip, Vocoded
from lightning_models.vocoding.inputs import MelInput
from lightning_models.vocoding.module import Vocoder


class VocoderDataModule(BaseDataModule):
    """Recordings, read with the feature settings of the model that is being trained.

    Args:
        data_dir: A folder of audio at any depth, an LJ Speech folder, or a table of recordings. In a folder, `train`,
            `val` and `test` (folders or tables) are the splits.
        train_path: The training set: a folder or a table.
        val_path: The validation set, likewise. With none here or in `data_dir`, part of the training set is held out.
        test_path: The test set, likewise.
        train_rows: The training set from Python: a DataFrame, a `Dataset`, or rows such as (samples, rate).
        val_rows: The validation set, likewise.
        test_rows: The test set, likewise.
        columns: A table's `audio` and `sample_rate` columns, by header or by number from 1.
        encoding: That of tables and lists without a byte-order mark.
        mel_dir: Your own mels (`.pt` or `.npy`), named like the recordings, to use in place of computed ones.
        val_fraction: About this share of the recordings is held out, when there is no validation set.
        test_fraction: This last share of the recordings is the test set, when there is none.
        dataset: What to use when no data is given: `librivox` is five shipped clips, and `ljspeech` needs `download`.
        download: Download LJ Speech (2.7 GB) into `data_dir`, or else into the cache.
        batch_size: The items in a training batch on one device.
        skip_broken: Leave out recordings, mels and lines of lists that cannot be read, and list them.
        cache_dir: Where prepared data is kept. Null means `LIGHTNING_MODELS_CACHE` or the user's cache.
        num_workers: Loader processes for each device.
    """

    model_class = Vocoder
    _model: Vocoder[Any] | None
    split_paths = (*BaseDataModule.split_paths, "mel_dir")
    column_roles = ("audio", "sample_rate")
    default_features: ClassVar[Features]
    """Those to use when there is no model."""
    batch_size: int

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        train_path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        train_rows: Rows | None = None,
        val_rows: Rows | None = None,
        test_rows: Rows | None = None,
        columns: Mapping[str, str | int] | None = None,
        encoding: str = "utf-8",
        mel_dir: str | Path | None = None,
        val_fraction: float = 0.01,
        test_fraction: float = 0.0,
        dataset: Literal["librivox", "ljspeech"] | None = None,
        download: bool = False,
        batch_size: int,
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
        paths = {"train": train_path, "val": val_path, "test": test_path}
        self._paths = {split: absolute(path) for split, path in paths.items() if path is not None}
        self._rows = given_rows({"train": train_rows, "val": val_rows, "test": test_rows}, self._paths)
        self.mel_dir = None if mel_dir is None else absolute(mel_dir)
        self.val_fraction, self.test_fraction = val_fraction, test_fraction
        self.dataset, self.download = dataset, download
        check_range(self, "val_fraction", "test_fraction", low=0, below=1)
        if download and dataset != "ljspeech":
            raise InputError("download needs a public data set to fetch. Set --data.dataset ljspeech.")
        self._clips: dict[str, Clips] = {}
        self._inputs: Inputs | None = None

    @property
    def mel_input(self) -> MelInput:
        return self._model.mel_input if self._model else MelInput(self.default_features)

    @property
    def features(self) -> Features:
        return self.mel_input.features

    def _made_for(self, training: bool) -> str:
        return repr(self.features)

    def clips(self, split: str) -> Clips:
        """With what the model knows of the user's mels by now: it may learn or load that after `setup`."""
        self._clips[split].mel_input = self.mel_input
        return self._clips[split]

    def mel_pairs(self) -> tuple[Tensor, Tensor] | None:
        """Some of `mel_dir`'s training frames, and ours for the same audio."""
        return None if self.mel_dir is None or "train" not in self._clips else self._clips["train"].mel_pairs()

    @property
    def evaluated_multiple(self) -> int:
        """Clips that are scored are cut to a multiple of this many samples."""
        return 1

    def prepare(self, stage: str) -> None:
        if stage == "predict":
            self._prepare_prediction()
            return
        if self.download:
            self.data_dir = builtin.download_ljspeech(self.data_dir or self.cache_dir)
        elif self.data_dir is None and self.dataset == "librivox" and "train" not in self._paths | self._rows:
            self.data_dir = builtin.LIBRIVOX
        self._check_data_dir()
        wanted = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"]}[stage]
        sets, mels = self._splits(wanted), None if self.mel_dir is None else MelFolder(self.mel_dir, stage == "fit")
        self._clips |= {split: Clips(sets[split], self.mel_input, mels, self.cache_dir) for split in wanted}
        if stage == "fit":
            self.fingerprint, self.label_fingerprint = sets["train"].digest(), self._clips["train"].mel_digest()
            self.validation_fingerprint = sets["val"].digest() + self._clips["val"].mel_digest()
            sets["train"].describe_training(self.features.sample_rate)

    def _splits(self, wanted: list[str]) -> dict[str, Recordings]:
        """The `wanted` sets. The training recordings are read only if one of them comes from there."""
        places = {split: self._places(split) for split in SPLIT_KINDS}
        given = [split for split in ("val", "test") if places[split] or split in self._rows]
        if all(split in given for split in wanted):
            return {split: self._open(split, places[split]) for split in wanted}
        source = places["train"] or ([self.data_dir] if self.data_dir else [])
        if not (source or "train" in self._rows) or (wanted == ["test"] and not self.test_fraction):
            raise self._missing(wanted[0])
        sets = {split: self._open(split, places[split]) for split in given}
        train = self._open("train", source, *places["val"], *places["test"])
        if "test" not in sets and self.test_fraction and len(train) > 2:
            kept = max(len(train) - math.ceil(round(self.test_fraction * len(train), 6)), 2)
            say(f"The last {len(train) - kept:,} of {len(train):,} recordings are the test set.")
            train, sets["test"] = train[:kept], train[kept:]
        if wanted == ["test"] and "test" not in sets:
            raise self._missing("test")
        if "val" not in sets:
            chosen = held_out((without_suffix(train.name(i)) for i in range(len(train))), self.val_fraction, at_least=1)
            say(f"With no validation set, {chosen.sum():,} of {len(train):,} recordings are held out.")
            train, sets["val"] = train[~chosen], train[chosen]
        for split, other in sets.items():
            if (repeats := train.is_among(other)).any():
                say(f"Leaving out {repeats.sum():,} training recordings that are also in the {SPLIT_KINDS[split]} set.")
                train = train[~repeats]
        if not len(train) and "train" in wanted:
            raise InputError(
                f"There are no training recordings left in {self._name_of('train', source)} beside those to "
                "validate and test on. At least two different ones are needed: add some, or split a long one."
            )
        return sets | {"train": train}

    def _places(self, split: str) -> list[Path]:
        if split in self._paths:
            return [self._paths[split]]
        return (
            layout.find_split(self.data_dir, split, self.table_options)
            if self.data_dir and split not in self._rows
            else []
        )

    def _name_of(self, split: str, places: list[Path]) -> str:
        return f"{split}_rows" if split in self._rows else str(places[0])

    def _open(self, split: str, places: list[Path], *skip: Path) -> Recordings:
        name, rate = self._name_of(split, places), self.features.sample_rate
        if split in self._rows:
            root, names, _ = read_list(RowsInMemory(self._rows[split], name, self.table_options), self.cache_dir, rate)
        else:
            root, names = layout.list_recordings(places, skip, self.table_options, self.cache_dir, rate)
        if not names:
            raise InputError(
                f"There are no {SPLIT_KINDS[split]} recordings in {name}. We read {', '.join(AUDIO_SUFFIXES)}. "
                f"Add some, or give --data.{split}_path."
            )
        return Recordings.checked(root, names, self.cache_dir).sound()

    def _missing(self, split: str) -> InputError:
        if self.data_dir is not None:
            return InputError(
                f"There is no {SPLIT_KINDS[split]} set in {self.data_dir}. Add a folder or list named {split}, or give "
                f"--data.{split}_path, which may be that whole folder."
            )
        fetch = " To fetch LJ Speech, add --data.download true." if self.dataset == "ljspeech" else ""
        return InputError(f"There is no {SPLIT_KINDS[split]} data. Give --data.data_dir or --data.{split}_path.{fetch}")

    def _contents(self, split: str) -> Contents:
        return {"recordings": self._clips[split].recordings.facts["checksum"]}

    def training_contents(self) -> Contents:
        return self._contents("train") if "train" in self._clips else {}

    def scored_contents(self) -> dict[str, Contents]:
        return {split: self._contents(split) for split in self._clips if split != "train"}

    def val_dataloader(self) -> ResumableLoader[Clip]:
        return self.loader(WholeClips(self.clips("val"), self.evaluated_multiple))

    def test_dataloader(self) -> ResumableLoader[Clip]:
        return self.loader(WholeClips(self.clips("test"), self.evaluated_multiple))

    def _prepare_prediction(self) -> None:
        if self.predict_input is None:
            raise InputError("There is nothing to vocode. Set the datamodule's predict_input to a file or a folder.")
        if "-" in (self.predict_input, self.predict_output):
            raise InputError("A vocoder reads and writes files. Give a file or a folder in place of -.")
        output = None if self.predict_output is None else absolute(self.predict_output)
        suffixes = (*AUDIO_SUFFIXES, *MEL_SUFFIXES)
        self._inputs = Inputs(
            absolute(self.predict_input), suffixes, self.mel_input, self.cache_dir, output, self.table_options
        )
        self._targets = [] if output is None else self._inputs.targets(output, ".wav")
        self._files = None if self._targets == [output] else self._targets  # Those of a folder.

    def predict_dataloader(self) -> ResumableLoader[Clip]:
        assert self._inputs is not None
        self._inputs.mel_input = self.mel_input
        return self.prediction_loader(self._inputs, self._inputs.paths, self._files)

    @contextmanager
    def prediction_writer(self, output: AnyPath) -> Iterator[Callable[[Vocoded], object]]:
        assert self._inputs is not None
        journal = self.journal(self._files)

        def write(result: Vocoded) -> None:
            write_wav(self._targets[result.number], result.samples, self.features.sample_rate)
            journal.append(1)

        yield write
        say(f"Wrote {len(self._inputs):,} WAV file{'s' * (len(self._inputs) > 1)} to {output}.")
