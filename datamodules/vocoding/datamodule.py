"""The base of both vocoders' LightningDataModules."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor

from lightning_models.audio.arrays import MEL_SUFFIXES
from lightning_models.audio.files import AUDIO_SUFFIXES, write_wav
from lightning_models.audio.spectra import Features
from lightning_models.core.reporting import say
from lightning_models.core.settings import check_range
from lightning_models.datamodules.base import BaseDataModule, absolute
from lightning_models.datamodules.holdout import held_out
from lightning_models.datamodules.loader import ResumableLoader
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.vocoding import builtin, layout
from lightning_models.datamodules.vocoding.clips import Clips, MelFolder, WholeClips
from lightning_models.datamodules.vocoding.prediction import Inputs
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_KINDS, without_suffix
from lightning_models.files.remote import AnyPath
from lightning_models.vocoding.batch import Clip, Vocoded
from lightning_models.vocoding.inputs import MelInput
from lightning_models.vocoding.module import Vocoder


class VocoderDataModule(BaseDataModule):
    """Recordings, read with the feature settings of the model that is being trained.

    Args:
        data_dir: A folder of audio at any depth, an LJ Speech folder, or a list of files. In a folder, `train`, `val`
            and `test` (folders or `.txt` lists) are the splits.
        train_path: The training set: a folder or a list.
        val_path: The validation set, likewise. With none here or in `data_dir`, part of the training set is held out.
        test_path: The test set, likewise.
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
        )
        paths = {"train": train_path, "val": val_path, "test": test_path}
        self._paths = {split: absolute(path) for split, path in paths.items() if path is not None}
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
        elif self.data_dir is None and self.dataset == "librivox" and "train" not in self._paths:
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
        places = {split: self._place(split) for split in SPLIT_KINDS}
        given = {split: place for split, place in places.items() if place is not None and split != "train"}
        if all(split in given for split in wanted):
            return {split: self._open(split, given[split]) for split in wanted}
        if (source := places["train"] or self.data_dir) is None or (wanted == ["test"] and not self.test_fraction):
            raise self._missing(wanted[0])
        sets = {split: self._open(split, place) for split, place in given.items()}
        train = self._open("train", source, *given.values())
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
                f"There are no training recordings left in {source} beside those to validate and test on. "
                "At least two different ones are needed: add some, or split a long one."
            )
        return sets | {"train": train}

    def _place(self, split: str) -> Path | None:
        return self._paths.get(split) or (self.data_dir and layout.find_split(self.data_dir, split))

    def _open(self, split: str, place: Path, *skip: Path) -> Recordings:
        root, names = layout.list_recordings(place, skip)
        if not names:
            raise InputError(
                f"There are no {SPLIT_KINDS[split]} recordings in {place}. We read {', '.join(AUDIO_SUFFIXES)}. "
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
        self._inputs = Inputs(absolute(self.predict_input), suffixes, self.mel_input, self.cache_dir, output)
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
