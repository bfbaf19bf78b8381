"""Telling which form a set of images has."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_models.core.reporting import say, warn
from lightning_models.datamodules.readers.images import archives, folders, packed
from lightning_models.datamodules.readers.images.classes import FLAT_CLASS
from lightning_models.datamodules.readers.images.decoding import IMAGE_SUFFIXES, Square, image_size, white_for
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.images.tables import IMAGES, image_table, read_table
from lightning_models.datamodules.readers.listed import find_table
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_NAMES, find_files, find_named, is_visible, subfolders
from lightning_models.files.tables import NO_OPTIONS, TableOptions, find_tables, is_table, open_table

FORMS = f"{', '.join(IMAGE_SUFFIXES)}, zips, tars and tables of those, .npz, CIFAR-10's binary files and HDF5"
_DARK = 16  # An image whose peak is so many times below white looks black.


def find_split(data_dir: Path, split: str, options: TableOptions = NO_OPTIONS) -> list[Path]:
    """The folder, file or shards that are named for `split`. A folder of images beside `car` and `ship` is a class."""
    names, of_splits = SPLIT_NAMES[split], {name for names in SPLIT_NAMES.values() for name in names}
    if (found := find_named(data_dir, names)) is not None and found.is_dir():
        is_among_classes = any(path.name.lower() not in of_splits for path in subfolders(data_dir))
        return [] if is_among_classes and not subfolders(found) else [found]
    # Beside images, a `test.npz` is more likely a prediction.
    suffixes = (*archives.ARCHIVE_SUFFIXES, *[".npz"] * bool(find_named(data_dir, ["train.npz"])))
    if found := find_named(data_dir, [name + suffix for name in names for suffix in suffixes]):
        return [found]
    return find_tables(data_dir, names, [".tar"]) or find_table(data_dir, names, IMAGES, options)


def in_own_depth(
    read: Callable[[Square], ImageSet | None], square: Square, least: Callable[[], int] = int
) -> ImageSet | None:
    """A set's white is the lowest of `WHITES`, from `least()` up, that none of its images passes."""
    images = read(square)
    if images is None or images.facts is None or not (peaks := images.facts["peak"]).any():
        return images
    origin = images.origin
    if (white := white_for(max(peaks.max(), least()))) != square.white:
        say(f"No level in {origin} is above {white:,}, so that is taken as white.")
        images = read(square._replace(white=white))
    if dark := ((peaks > 0) & (peaks * _DARK <= white)).sum():
        warn(f"{dark:,} images in {origin} are nearly black. If they have fewer bits than the rest, convert them.")
    return images and replace(images, white=white)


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


def _labels_of_flat(folder: Path, options: TableOptions) -> list[Path]:
    """A flat folder's labels may be in Hugging Face's `metadata` table, or in a table of its own name beside it."""
    for place, name in () if subfolders(folder) else ((folder, "metadata"), (folder.parent, folder.name)):
        files = find_table(place, [name], IMAGES, options)
        if files and "label" in image_table(open_table(files, options, has_comments=True)).layout.columns:
            return files
    return []


def read_images(
    places: Sequence[Path],
    split: str,
    square: Square,
    cache: Path,
    known: Sequence[str] | None,
    skip: Collection[Path] = (),
    options: TableOptions = NO_OPTIONS,
) -> ImageSet | None:
    """One place, or shards. None if there are no images. `known` are a model's classes; with None, classes and splits
    do not matter.
    """
    if files := _cifar_files(place := places[0], split):
        return packed.read_cifar(files, square.side, cache)
    if archives.is_archive(place):
        shards = [x for path in places if (x := archives.read_archive(path, split, square, cache, known, or_all=True))]
        return ImageSet.joined(shards, place.parent) if shards else None
    if file := _array_file(place):
        return (packed.read_npz if file.suffix.lower() == ".npz" else packed.read_hdf5)(file, square, cache)
    if not place.is_dir():
        is_list = is_table(place) or place.suffix.lower() in (".txt", ".lst")
        return read_table(open_table(places, options, has_comments=True), square, cache) if is_list else None
    if known is not None and list(known) != [FLAT_CLASS] and (files := _labels_of_flat(place, options)):
        return read_images(files, split, square, cache, known, skip, options)
    if images := folders.read_folder(place, square, cache, skip, known):
        return images
    tars = sorted(path for path in place.glob("*.tar*") if is_visible(path.name) and archives.is_archive(path))
    tars = [path for path in tars if path not in skip]
    return read_images(tars, split, square, cache, known) if tars else None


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
