"""Images that come as arrays: CIFAR-10's binary files, the original's HDF5, `.npz` files, and arrays in memory."""

import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_models.core.extras import require
from lightning_models.core.reporting import progress_bar
from lightning_models.datamodules.readers.images.classes import MAX_CLASSES, one_class, read_class_names
from lightning_models.datamodules.readers.images.decoding import FACTS, Square, squared
from lightning_models.datamodules.readers.images.levels import as_bytes, check_levels
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.survey import cached_rows, stamp
from lightning_models.errors import InputError
from lightning_models.files.listing import find_named

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
CIFAR_FOLDER = "cifar-10-batches-bin"
CIFAR_SIDE = 32
HDF5_SUFFIXES = (".hdf5", ".h5")
_CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_CIFAR_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])
_BLOCK = 500


def _cached(path: Path, planes: Any, square: Square, cache: Path, key: str | None = None) -> Path:
    """`planes` is like an array of [count, 3, height, width] bytes, and is read in blocks."""
    side = square.side

    def rows() -> Iterator[np.ndarray]:
        with progress_bar(f"Reading {path.name}", len(planes), "images") as bar:
            for start in range(0, len(planes), _BLOCK):
                for image in planes[start : start + _BLOCK].transpose(0, 2, 3, 1):
                    yield (
                        image
                        if image.shape[:2] == (side, side)
                        else squared(Image.fromarray(image), side, square.resize)
                    )
                    bar.update()

    return cached_rows(cache, [key or stamp(path.parent, [path.name]), *square], rows)


def _facts(count: int, sides: tuple[int, ...]) -> np.ndarray:
    return np.repeat(np.array([(1 - min(sides) / max(sides), 0)], FACTS), count)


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
    return ImageSet(
        path, square.side, [entry], labels.astype(np.int32), names, named=False, facts=_facts(len(labels), sides)
    )


def as_planes(images: Any, origin: object) -> np.ndarray:
    """[count, 3, height, width] bytes, of bytes or of floats in [-1, 1] whose channels come second or last."""
    values = images.detach().cpu() if isinstance(images, Tensor) else np.asarray(images)
    if values.ndim != 4 or 3 not in (values.shape[1], values.shape[3]) or 0 in values.shape:
        raise InputError(f"{origin}: the shape is {list(values.shape)}. Give [count, 3, height, width], or the 3 last.")
    if (pixels := torch.as_tensor(values)).dtype != torch.uint8:
        if not pixels.is_floating_point():
            raise InputError(f"{origin}: these are neither bytes nor floats in [-1, 1]. Convert them to bytes.")
        check_levels(pixels, origin)
        pixels = as_bytes(pixels)
    return (pixels if pixels.shape[1] == 3 else pixels.permute(0, 3, 1, 2)).numpy()


def read_array(planes: np.ndarray, square: Square, cache: Path) -> ImageSet:
    key = f"{planes.shape} {hashlib.sha256(np.ascontiguousarray(planes).data).hexdigest()}"
    return ImageSet(
        "The array", square.side, [_cached(Path("images"), planes, square, cache, key)], *one_class(len(planes))
    )


def _npz_arrays(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The images, which are its one array of four axes, and the others."""
    try:
        with path.open("rb") as stream:
            arrays = dict(np.load(stream).items())
    except (ValueError, EOFError, AttributeError, BadZipFile, zlib.error):
        raise InputError(f"{path} is damaged, cut short or holds no plain arrays. Write it again.") from None
    images = [arrays.pop(name) for name in list(arrays) if np.ndim(arrays[name]) == 4]
    if len(images) != 1 or images[0].dtype != np.uint8:  # Floats may start at 0 or at -1.
        raise InputError(f"{path} must hold one array of images, as bytes along four axes. Write it again.")
    return as_planes(images[0], path), arrays


def read_npz(path: Path, square: Square, cache: Path) -> ImageSet:
    """Its labels, if any, are `y`, `labels` or `arr_1`, and their names `classes`."""
    planes, others = _npz_arrays(path)
    entries, facts = [_cached(path, planes, square, cache)], _facts(len(planes), planes.shape[2:])
    if (labels := next((others[name].flatten() for name in ("y", "labels", "arr_1") if name in others), None)) is None:
        return ImageSet(path, square.side, entries, *one_class(len(planes)), facts=facts)
    names = [str(name) for name in np.ravel(others.get("classes", []))]
    limit = len(names) or MAX_CLASSES
    if len(labels) != len(planes) or labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() < limit:
        raise InputError(f"{path} must have a whole number from 0 to {limit - 1:,} as each image's label.")
    numbers = [str(number) for number in range(int(labels.max()) + 1)]
    return ImageSet(path, square.side, entries, labels.astype(np.int32), names or numbers, bool(names), facts=facts)


def side_in(path: Path) -> int | None:
    """The shorter side of the images in an `.npz` or HDF5 file. None leaves it to the reader to name a fault."""
    if path.suffix.lower() == ".npz":
        return int(min(_npz_arrays(path)[0].shape[2:]))
    try:
        with require("h5py", "hdf5", path).File(path, "r") as file:
            return int(min(file["imgs"].shape[2:] or [0]))
    except (OSError, KeyError, AttributeError):
        return None
