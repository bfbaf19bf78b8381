"""BigGAN's LightningDataModule."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_models.biggan import BigGAN
from lightning_models.biggan.batch import Draws
from lightning_models.checkpoints.seen import Contents, is_among
from lightning_models.core.reporting import say, warn
from lightning_models.core.settings import check_range, suggest
from lightning_models.datamodules.base import BaseDataModule, Rows, absolute, given_rows
from lightning_models.datamodules.biggan import digits, prediction
from lightning_models.datamodules.biggan.batches import DrawBatches, TrainingBatches, labels_like
from lightning_models.datamodules.biggan.targets import TargetBatches
from lightning_models.datamodules.holdout import held_out
from lightning_models.datamodules.loader import ResumableLoader
from lightning_models.datamodules.readers.images import archives, packed
from lightning_models.datamodules.readers.images.decoding import Resize, Square
from lightning_models.datamodules.readers.images.reading import FORMS, find_split, in_own_depth, read_images
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.images.tables import read_table
from lightning_models.errors import InputError
from lightning_models.files.cache import digest
from lightning_models.files.download import download_and_unpack
from lightning_models.files.listing import SPLIT_KINDS
from lightning_models.files.remote import AnyPath
from lightning_models.files.tables import RowsInMemory

_SIDE_WITHOUT_MODEL = 32
_NOTABLE_LOSS = 0.02
_ENOUGH_TO_SCORE, _HELD_OUT = 200, "held-out"


class BigGANDataModule(BaseDataModule):
    """Images, made square and resized once into a cache, and the lists of images to generate.

    Args:
        data_dir: A folder for each class, one flat folder, a zip or tar of either, WebDataset shards, a table, an
            .npz, CIFAR-10's binary files, or the original's HDF5 file. `train`, `val` and `test` in it are the splits.
        train_path: The training set, in any of those forms.
        val_path: The images that validation compares with. With none here or in `data_dir`, some are held out.
        test_path: The images that `test` compares with. With none, the validation images.
        train_rows: The training set from Python: a DataFrame, a `Dataset`, or rows such as (image, label).
        val_rows: The validation set, likewise.
        test_rows: The test set, likewise.
        columns: A table's `image` and `label` columns, by header or by number from 1.
        encoding: That of tables and lists without a byte-order mark.
        dataset: What to use when no data is given: `digits` is shipped, and `cifar10` needs `download`.
        download: Download CIFAR-10 (170 MB) into `data_dir`, or else into the cache.
        download_url: Where that archive is.
        resolution: The side of an image, for use without a BigGAN. Null means the model's, or else 32.
        resize: How an image becomes square: `crop` keeps its centre, `pad` adds white, and `stretch` distorts it.
        flips: Mirror half of the training images.
        crop_padding: Crop each training image at random, after mirroring this many pixels out on every side.
        balance: Repeat the images of small classes: those of a class with a ninth of the largest one's, three times.
        val_fraction: With no validation set, about this share of the images is held out, or up to a tenth of a small
            set. With 0, samples are compared with the training set, as the original's are.
        val_samples: How many images a validation generates. Scores compare only at equal numbers.
        test_samples: How many `test` generates.
        task: What `predict` does: `sample` draws images, and `project` finds the latents of those under `--input`.
        samples_per_class: How many `predict` draws of each class, when no `--input` lists the classes.
        batch_size: The real images in one of the discriminator's batches, on one device.
        skip_broken: Leave out images that cannot be read, and list them.
        cache_dir: Where prepared data is kept. Null means `LIGHTNING_MODELS_CACHE` or the user's cache.
        num_workers: Loader processes for each device.
    """

    model_class = BigGAN
    _model: BigGAN | None
    column_roles = ("image", "label")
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
        dataset: Literal["digits", "cifar10"] | None = None,
        download: bool = False,
        download_url: str = packed.CIFAR_URL,
        resolution: int | None = None,
        resize: Resize = "crop",
        flips: bool = False,
        crop_padding: int = 0,
        balance: bool = False,
        val_fraction: float = 0.05,
        val_samples: int = 2000,
        test_samples: int = 50_000,
        task: Literal["sample", "project"] = "sample",
        samples_per_class: int = 10,
        batch_size: int = 64,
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
        self.dataset, self.download, self.download_url = dataset, download, download_url
        self.resolution, self.flips, self.crop_padding = resolution, flips, crop_padding
        self.val_samples, self.test_samples, self.samples_per_class = val_samples, test_samples, samples_per_class
        check_range(self, "val_samples", "test_samples", low=2, below=prediction.MAX_IMAGES)
        self.balance, self.val_fraction = balance, val_fraction
        check_range(self, "val_fraction", low=0, below=1)
        check_range(self, "samples_per_class", "resolution", low=1)
        check_range(self, "crop_padding", low=0, below=512)
        self.resize, self.task = Square.checked(0, resize).resize, task
        if task not in ("sample", "project"):
            raise InputError(f"task must be sample or project, not {task!r}.")
        if dataset not in (None, "digits", "cifar10"):
            raise InputError(f"dataset cannot be {dataset!r}. {suggest(str(dataset), ['digits', 'cifar10'])}")
        if download and dataset != "cifar10":
            raise InputError("download needs a public data set to fetch. Set --data.dataset cifar10.")
        self._sets: dict[str, ImageSet] = {}
        self._requested: np.ndarray | None = None
        self._targets: TargetBatches | None = None

    @property
    def _side(self) -> int:
        side = self._model.architecture.resolution if self._model else self.resolution or _SIDE_WITHOUT_MODEL
        if self.resolution not in (None, side):
            raise InputError(f"data.resolution is {self.resolution}, but the model's is {side}. Set only the model's.")
        return side

    @property
    def _square(self) -> Square:
        return Square(self._side, self.resize)

    @property
    def _known_classes(self) -> list[str]:
        return self._model.class_names if self._model and self._model.assets else []

    @property
    def batch_budget(self) -> tuple[int, str]:
        return self.batch_size * (self._model.iteration_settings.d_accumulation if self._model else 1), "images"

    @property
    def _images_per_iteration(self) -> int:
        return self.batch_size * (self._model.iteration_settings.real_batches if self._model else 1)

    def prepare(self, stage: str) -> None:
        self._sets, self._requested = {}, None
        if stage == "predict":
            return
        if self.download and not packed.cifar_files(parent := self.data_dir or self.cache_dir, "train"):
            download_and_unpack(self.download_url, packed.CIFAR_MD5, parent / packed.CIFAR_FOLDER, "md5")
        if self.download and self.data_dir is None:
            self.data_dir = self.cache_dir / packed.CIFAR_FOLDER
        self._check_data_dir()
        if stage == "fit":
            self._sets["train"] = self._open_training("training")
        split = "test" if stage == "test" else "val"
        if (reference := self._open(split)) is None and split == "test":
            say("With no test set, the validation images stand in for it.")
            reference = self._open("val")
        if reference is None:
            reference = self._hold_out(
                self._sets.get("train") or self._open_training(f"{SPLIT_KINDS[split]} or training")
            )
        if stage == "fit":
            self._prepare_training(reference if reference is not self._sets["train"] else None, self._open("test"))
            reference = self._sets["train"] if reference.kind == SPLIT_KINDS["train"] else reference
        if len(reference) < 2:
            raise InputError(f"{reference.origin} has one image, and a score needs two or more. Add some.")
        self._sets[split] = reference
        self.validation_fingerprint = digest(reference.digest(), self.val_samples)

    def _hold_out(self, images: ImageSet) -> ImageSet:
        """By content, so that copies stay together. Every class keeps an image, and training keeps a batch."""
        keys = images.keys()
        is_held = held_out(map(str, keys.tolist()), self.val_fraction, min(len(images) // 10, _ENOUGH_TO_SCORE))
        is_held = is_among(keys, keys[is_held])
        is_held &= ~is_among(keys, keys[~np.isin(images.labels, images.labels[~is_held])])
        if not self.val_fraction or not 2 <= is_held.sum() <= len(images) - self._images_per_iteration:
            say("Nothing is held out, so samples are compared with the training set, which rewards copying it.")
            return images
        say(f"With no validation set, {is_held.sum():,} of {len(images):,} images are held out.")
        return replace(images.among(is_held), kind=_HELD_OUT)

    def _without(self, images: ImageSet, scored: ImageSet) -> ImageSet:
        """Comparing samples with the whole training set is the field's custom, and the scores then say so."""
        repeats = is_among(images.keys(), scored.keys())
        if repeats.all():
            warn(f"The {scored.kind} set has all training images, so its scores reward copying them.")
        elif repeats.any():
            if scored.kind != _HELD_OUT:
                say(f"Leaving out {repeats.sum():,} training images that are also in the {scored.kind} set.")
            return images.among(~repeats)
        return images

    def _prepare_training(self, *scored: ImageSet | None) -> None:
        self.fingerprint = self._sets["train"].digest()
        images = self._sets["train"] = reduce(self._without, filter(None, scored), self._sets["train"])
        if len(images) < self._images_per_iteration:
            raise InputError(
                f"{images.origin} has {len(images):,} images, and one iteration takes "
                f"{self._images_per_iteration:,}: batch_size times d_steps times d_accumulation. "
                "Add images, or lower --data.batch_size, --model.d_steps or --model.d_accumulation."
            )
        classes = "1 class" if len(images.names) == 1 else f"{len(images.names):,} classes"
        say(f"Training on {len(images):,} images of {classes}, at {images.side} px.")
        if self.resize == "crop" and images.facts is not None and (lost := images.facts["lost"]).max() > _NOTABLE_LOSS:
            cut = lost[lost > 0]
            say(
                f"{len(cut):,} images are cut to their central squares, and lose {cut.mean():.0%} of their area on "
                f"average, {cut.max():.0%} at most. To keep them whole, set --data.resize to pad or stretch."
            )

    def _open_training(self, wanted: str) -> ImageSet:
        if (images := self._open("train")) is not None:
            return images
        if self.data_dir is not None:
            raise InputError(
                f"There are no {wanted} images in {self.data_dir}. We read {FORMS}. Or give --data.train_path."
            )
        fetch = " To fetch CIFAR-10, add --data.download true." if self.dataset == "cifar10" else ""
        raise InputError(f"There is no {wanted} data. Give --data.data_dir.{fetch}")

    def _places(self, split: str) -> list[Path]:
        if split in self._paths:
            return [self._paths[split]]
        return find_split(self.data_dir, split, self.table_options) if self.data_dir and split not in self._rows else []

    def _open(self, split: str) -> ImageSet | None:
        def least_white() -> int:
            training = None if split == "train" else self._sets.get("train")
            if training is None and split != "train":
                with suppress(InputError):  # Scoring does not need the training set to be there.
                    training = self._open("train")
            return training.white if training else 0

        images = in_own_depth(partial(self._read, split), self._square, least_white)
        if images is None and (
            named := f"{split}_rows" if split in self._rows else next(iter(self._places(split)), None)
        ):
            raise InputError(f"There are no {SPLIT_KINDS[split]} images in {named}. We read {FORMS}.")
        return images and replace(images, kind=SPLIT_KINDS[split])

    def _read(self, split: str, square: Square) -> ImageSet | None:
        cache, known, places = self.cache_dir / "pictures", self._known_classes, self._places(split)
        if split in self._rows:
            return read_table(RowsInMemory(self._rows[split], f"{split}_rows", self.table_options), square, cache)
        if not places and self.data_dir is None:
            return digits.read_digits(square.side, cache) if (split, self.dataset) == ("train", "digits") else None
        if not places and self.data_dir is not None:
            if archives.is_archive(self.data_dir):
                return archives.read_archive(self.data_dir, split, square, cache, known)
            if split != "train":
                files = packed.cifar_files(self.data_dir, split)
                return packed.read_cifar(files, square.side, cache) if files else None
            places = [self.data_dir]
        others = [path for name in SPLIT_KINDS if name != split for path in self._places(name)]
        run = [Path(self.trainer.default_root_dir)] if self.trainer else []
        return read_images(places, split, square, cache, known, [*others, *run, self.cache_dir], self.table_options)

    def training_contents(self) -> Contents:
        return {"images": self._sets["train"].keys()} if "train" in self._sets else {}

    def scored_contents(self) -> dict[str, Contents]:
        return {split: {"images": images.keys()} for split, images in self._sets.items() if split != "train"}

    def class_names(self) -> tuple[list[str], bool] | None:
        images = self._sets.get("train")
        return None if images is None else (list(images.names), images.named)

    def reference(self, split: str) -> ImageSet:
        return self._sets[split]

    def training_images(self) -> tuple[ImageSet, np.ndarray] | None:
        split = next((name for name, images in self._sets.items() if images.kind == SPLIT_KINDS["train"]), None)
        return None if split is None else (self._sets[split], self._labels(split))

    def _labels(self, split: str) -> np.ndarray:
        """The split's labels, as the model numbers its classes."""
        if (model := self._model) is None:
            return self._sets[split].labels
        model.require_network()
        assert model.assets is not None
        return self._sets[split].labels_for(model.assets["classes"], model.assets["named"])

    def training_batches(self) -> TrainingBatches:
        self._labels("val")  # An unknown class there is refused before training starts.
        count = self._images_per_iteration
        batches = TrainingBatches(
            self._sets["train"], self._labels("train"), count, self.flips, self.crop_padding, self.balance
        )
        batches.doubling_limit = batches.items // (2 * count // self.batch_size) + 1  # An iteration takes several.
        return batches

    def _draws(self, split: str, count: int) -> ResumableLoader[Draws]:
        in_proportion = self._model is not None and self._model.iteration_settings.label_prior == "data"
        return self.loader(DrawBatches(labels_like(self._labels(split), count, in_proportion)))

    def val_dataloader(self) -> ResumableLoader[Draws]:
        return self._draws("val", self.val_samples)

    def test_dataloader(self) -> ResumableLoader[Draws]:
        return self._draws("test", self.test_samples)

    def predict_dataloader(self) -> ResumableLoader[Any]:
        if self._model is None or self.predict_output == "-":
            raise InputError("Images need a BigGAN, and go to files. Give --output a folder or an .npz file.")
        names = self._model.class_names
        output = None if self.predict_output is None else absolute(self.predict_output)
        if self.task == "project":
            if self.predict_input in (None, "-"):
                raise InputError("There is nothing to project. Give --input an image or a folder of them.")
            with self._broken.gathering():
                self._targets = TargetBatches(absolute(str(self.predict_input)), self._square, names, output)
            files = prediction.files_in(output, len(self._targets.files))
            return self.prediction_loader(self._targets, self._targets.paths, files)
        if self.predict_input is not None:
            source = self.predict_input
            self._requested = prediction.read_labels(
                "-" if source == "-" else absolute(source), names, self.table_options.encoding
            )
        elif len(names) * self.samples_per_class > prediction.MAX_IMAGES:
            raise InputError(f"That is over {prediction.MAX_IMAGES:,} images. Lower --data.samples_per_class.")
        else:  # The classes take turns, since outside tools score consecutive tenths.
            self._requested = np.tile(np.arange(len(names)), self.samples_per_class)
        files = prediction.files_in(output, len(self._requested))
        return self.prediction_loader(DrawBatches(self._requested), (), files)

    @contextmanager
    def prediction_writer(self, output: AnyPath) -> Iterator[Callable[[Any], object]]:
        if self.task == "project" and self._targets is not None:
            with self._targets.writer(absolute(output), self.journal()) as write_latents:
                yield write_latents
            count = len(self._targets.files)
            say(f"Wrote the latents and reconstructions of {count:,} image{'s' * (count > 1)} to {output}.")
            return
        assert self._model is not None and self._requested is not None
        path, labels, names, journal = absolute(output), self._requested, self._model.class_names, self.journal()
        if prediction.is_npz(path):
            yield journal.append_arrays
            prediction.write_archive(path, journal.arrays(), labels, names, self._side)
        else:

            def write(images: np.ndarray) -> None:
                prediction.write_images(path, images, journal.items, labels, names)
                journal.append(len(images))

            yield write
            prediction.write_sheet(path, labels, names)
        say(f"Wrote {len(self._requested):,} image{'s' * (len(self._requested) > 1)} to {output}.")
