"""Images that come as arrays: CIFAR-10's binary files, the original's HDF5, and the shipped digits."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lightning_models.biggan.sampling import read_class_names
from lightning_models.datamodules.biggan.classes import MAX_CLASSES
from lightning_models.datamodules.biggan.decoding import Square, squared
from lightning_models.datamodules.biggan.sets import ImageSet
from lightning_models.datamodules.survey import cached_rows, stamp
from lightning_models.errors import InputError
from lightning_models.extras import require
from lightning_models.reporting import progress_bar
from lightning_models.storage.listing import find_named

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
CIFAR_FOLDER = "cifar-10-batches-bin"
HDF5_SUFFIXES = (".hdf5", ".h5")
_CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_CIFAR_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])
_DIGITS = Path(__file__).with_name("digits.npz")
_BLOCK = 500


def _cached(path: Path, planes: Any, square: Square, cache: Path) -> Path:
    """`planes` is like an array of [count, 3, height, width] bytes, and is read in blocks."""
    side = square.side

    def rows() -> Iterator[np.ndarray]:
        with progress_bar(f"Reading {path.name}", len(planes), "images") as bar:
            for start in range(0, len(planes), _BLOCK):
                for image in planes[start : start + _BLOCK].transpose(0, 2, 3, 1):
                    yield image if image.shape[:2] == (side, side) else squared(Image.fromarray(image), *square)
                    bar.update()

    return cached_rows(cache, [stamp(path.parent, [path.name]), *square], rows)


def cifar_files(folder: Path, split: str) -> list[Path]:
    folder = folder / CIFAR_FOLDER if (folder / CIFAR_FOLDER).is_dir() else folder
    start = {"train": "data_batch", "test": "test_batch"}.get(split)
    files = sorted(folder.iterdir()) if start and folder.is_dir() else []
    return [path for path in files if path.suffix.lower() == ".bin" and path.name.lower().startswith(start or "")]


def read_cifar(files: list[Path], side: int, cache: Path) -> ImageSet:
    listed = find_named(files[0].parent, ["batches.meta.txt"])
    names = _CIFAR_CLASSES if listed is None else read_class_names(listed)
    if len(set(names)) < len(names):
        raise InputError(f"{listed} names a class twice. Give each class one line.")
    entries, labels = [], []
    for path in files:
        if (size := path.stat().st_size) % _CIFAR_RECORD.itemsize or not size:
            raise InputError(f"{path} is cut short, or is not CIFAR-10's records of 3,073 bytes. Download it again.")
        records = np.memmap(path, _CIFAR_RECORD, "r")
        labels.append(np.array(records["label"], np.int32))
        if len(strays := np.flatnonzero(labels[-1] >= len(names))):
            raise InputError(
                f"{path}, record {strays[0] + 1:,}: the label is {labels[-1][strays[0]]}, but there are {len(names)} "
                "classes. Download it again, or name all classes in batches.meta.txt."
            )
        entries.append(_cached(path, records["planes"], Square(side), cache))
    return ImageSet(files[0].parent, side, entries, np.concatenate(labels), names)


def read_hdf5(path: Path, square: Square, cache: Path) -> ImageSet:
    h5py = require("h5py", "hdf5", path)
    try:
        with h5py.File(path, "r") as file:
            planes, labels = file["imgs"], file["labels"]
            is_sound = planes.dtype == np.uint8 and planes.ndim == 4 and planes.shape[1] == 3 and planes.size
            if not is_sound or labels.shape != planes.shape[:1] or labels.dtype.kind not in "iu":
                raise KeyError
            labels = labels[:]
            if not 0 <= labels.min() <= labels.max() < MAX_CLASSES:
                raise InputError(f"{path} has labels outside 0 to {MAX_CLASSES - 1:,}. Number the classes from 0.")
            entry, sides = _cached(path, planes, square, cache), planes.shape[2:]
    except (OSError, KeyError, AttributeError) as error:
        if getattr(error, "errno", None):  # The disk's trouble, and not the file's.
            raise
        raise InputError(
            f"{path} is damaged, or lacks `imgs` as [count, 3, side, side] bytes with whole numbers in `labels`. "
            "Write it again, or give the folder of images."
        ) from None
    names = [str(number) for number in range(labels.max() + 1)]
    lost = partial(np.full, len(labels), 1 - min(sides) / max(sides))
    return ImageSet(path, square.side, [entry], labels.astype(np.int32), names, named=False, lost=lost)


def _enlarged(digits: Iterable[np.ndarray], side: int) -> Iterator[np.ndarray]:
    for levels in digits:
        grey = Image.fromarray(np.rint(levels * (255 / 16)).astype(np.uint8))
        yield np.asarray(grey.resize((side, side), Image.Resampling.BICUBIC).convert("RGB"))


def read_digits(side: int, cache: Path) -> ImageSet:
    with np.load(_DIGITS) as digits:
        entry = cached_rows(cache, ["digits", side], partial(_enlarged, digits["levels"], side))
        return ImageSet("The digits", side, [entry], digits["labels"].astype(np.int32), list("0123456789"))
