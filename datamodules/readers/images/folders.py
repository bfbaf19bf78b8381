"""Images in a folder for each class, or in one flat folder."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from lightning_models.datamodules.readers.images.archives import ARCHIVE_SUFFIXES
from lightning_models.datamodules.readers.images.classes import LABELS_FILE, SHEET, classes_of
from lightning_models.datamodules.readers.images.decoding import IMAGE_SUFFIXES, Square, lost_share, read_image
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.survey import survey, survey_to_cache
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_NAMES, find_files, find_named, subfolders


def find_split(data_dir: Path, split: str) -> Path | None:
    """The folder or archive that is named for `split`. A folder of images beside `car` and `ship` is a class."""
    found, of_splits = find_named(data_dir, SPLIT_NAMES[split]), {x for names in SPLIT_NAMES.values() for x in names}
    if found is None or not found.is_dir():
        # Beside images, a `test.npz` is more likely a prediction.
        suffixes = (*ARCHIVE_SUFFIXES, ".npz") if find_named(data_dir, ["train.npz"]) else ARCHIVE_SUFFIXES
        return find_named(data_dir, [name + suffix for name in SPLIT_NAMES[split] for suffix in suffixes])
    is_among_classes = any(path.name.lower() not in of_splits for path in subfolders(data_dir))
    return None if is_among_classes and not subfolders(found) else found


def read_folder(
    folder: Path, square: Square, cache: Path, skip: Collection[Path], known: Sequence[str] | None
) -> ImageSet | None:
    """None if there are no images."""
    files = [name for name in find_files(folder, IMAGE_SUFFIXES, skip=skip) if known is not None or name != SHEET]
    if not files:
        return None
    listing = (folder / LABELS_FILE).read_bytes() if (folder / LABELS_FILE).is_file() else None
    labels, names, named = classes_of(folder, files, listing, known)
    used = {name.partition("/")[0] for name in files if "/" in name}
    spared = {above for path in skip for above in (path.resolve(), *path.resolve().parents)}
    for path in subfolders(folder) if used and listing is None and known is not None else ():
        if path.name not in used and path.resolve() not in spared:
            raise InputError(f"The class {path} has no images ({', '.join(IMAGE_SUFFIXES)}). Add some, or remove it.")
    entries, is_sound = survey_to_cache(folder, files, lambda path: read_image(path, *square), np.uint8, cache, *square)
    if not entries:
        return None
    lost = survey(folder, list(itertools.compress(files, is_sound)), lost_share, np.float32, cache, "lost")
    return ImageSet(folder, square.side, entries, labels[is_sound], names, named, lost=lost)
