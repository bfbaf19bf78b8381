"""Images in a folder for each class, or in one flat folder."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from lightning_models.biggan.sampling import clean_name
from lightning_models.datamodules.biggan.decoding import IMAGE_SUFFIXES, read_image
from lightning_models.datamodules.biggan.sets import ImageSet
from lightning_models.datamodules.survey import survey_to_cache
from lightning_models.errors import InputError
from lightning_models.storage.listing import SPLIT_NAMES, find_files, find_named, subfolders

_FLAT_CLASS = "pictures"


def find_split(data_dir: Path, split: str) -> Path | None:
    """The folder that is named for `split`. One that holds images itself, beside `car` and `ship`, is a class."""
    found, of_splits = find_named(data_dir, SPLIT_NAMES[split]), {x for names in SPLIT_NAMES.values() for x in names}
    if found is None or not found.is_dir():
        return None
    is_among_classes = any(path.name.lower() not in of_splits for path in subfolders(data_dir))
    return None if is_among_classes and not subfolders(found) else found


def read_folder(folder: Path, side: int, cache: Path, skip: Collection[Path]) -> ImageSet | None:
    """None if there are no images."""
    files = find_files(folder, IMAGE_SUFFIXES, skip=skip)
    if not files:
        return None
    owners = [name.partition("/")[0] if "/" in name else "" for name in files]
    if "" in owners and any(owners):
        raise InputError(
            f"{folder / files[owners.index('')]} is in no class's folder, though other images are. "
            "Move it into one, or move all into one folder to have a single class."
        )
    used, spared = set(owners), {above for path in skip for above in (path.resolve(), *path.resolve().parents)}
    for path in subfolders(folder) if any(owners) else ():
        if path.name not in used and path.resolve() not in spared:
            raise InputError(f"The class {path} has no images ({', '.join(IMAGE_SUFFIXES)}). Add some, or remove it.")
    names = sorted({clean_name(owner) or _FLAT_CLASS for owner in used})
    numbers = {name: number for number, name in enumerate(names)}
    labels = np.array([numbers[clean_name(owner) or _FLAT_CLASS] for owner in owners], np.int32)
    entries = survey_to_cache(folder, files, partial(read_image, side=side), np.uint8, cache, side)
    return ImageSet(folder, side, entries, labels, names)
