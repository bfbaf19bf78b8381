"""Telling which form a set of images has."""

from collections.abc import Collection, Sequence
from pathlib import Path

from lightning_models.datamodules.readers.images import archives, folders, packed
from lightning_models.datamodules.readers.images.decoding import IMAGE_SUFFIXES, Square, image_size
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.errors import InputError
from lightning_models.files.listing import find_files

FORMS = f"{', '.join(IMAGE_SUFFIXES)}, zips and tars of those, .npz, CIFAR-10's binary files and HDF5"


def _cifar_files(place: Path, split: str) -> list[Path]:
    if not place.exists():
        raise InputError(f"{place} does not exist. Check the path.")
    return [place] if place.suffix.lower() == ".bin" and place.is_file() else packed.cifar_files(place, split)


def _array_file(place: Path) -> Path | None:
    if place.is_file():
        return place if place.suffix.lower() in (*packed.HDF5_SUFFIXES, ".npz") else None
    files = sorted(
        path for path in place.glob("[!.]*") if path.suffix.lower() in packed.HDF5_SUFFIXES and path.is_file()
    )
    if len(files) > 1:
        raise InputError(f"{place} has both {files[0].name} and {files[1].name}. Give the path of one.")
    return files[0] if files else None


def read_images(
    place: Path, split: str, square: Square, cache: Path, known: Sequence[str] | None, skip: Collection[Path] = ()
) -> ImageSet | None:
    """None if there are none. `known` are a model's classes; with None, classes and splits do not matter."""
    if files := _cifar_files(place, split):
        return packed.read_cifar(files, square.side, cache)
    if archives.is_archive(place):
        return archives.read_archive(place, split, square, cache, known, or_all=True)
    if file := _array_file(place):
        return (packed.read_npz if file.suffix.lower() == ".npz" else packed.read_hdf5)(file, square, cache)
    return folders.read_folder(place, square, cache, skip, known) if place.is_dir() else None


def own_side(place: Path) -> int | None:
    """The shorter side of the first image."""
    if _cifar_files(place, "train"):
        return packed.CIFAR_SIDE
    if archives.is_archive(place):
        return archives.first_side(place)
    if file := _array_file(place):
        return packed.side_in(file)
    names = find_files(place, IMAGE_SUFFIXES, is_quiet=True) if place.is_dir() else []
    return min(image_size(place / names[0])) if names else None
