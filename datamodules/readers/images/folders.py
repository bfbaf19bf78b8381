"""Images in a folder for each class, or in one flat folder."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from lightning_models.datamodules.readers.images.classes import LABEL_SUFFIX, LABELS_FILE, SHEET, Classes, classes_of
from lightning_models.datamodules.readers.images.decoding import FACTS, IMAGE_SUFFIXES, Square, examine, read_image
from lightning_models.datamodules.readers.images.sets import ImageSet
from lightning_models.datamodules.readers.survey import survey, survey_to_cache
from lightning_models.errors import InputError
from lightning_models.files.listing import find_files, subfolders


def read_folder(
    folder: Path, square: Square, cache: Path, skip: Collection[Path], known: Sequence[str] | None
) -> ImageSet | None:
    """None if there are no images."""
    found = find_files(folder, (*IMAGE_SUFFIXES, LABEL_SUFFIX), skip=skip)
    texts = {name: (folder / name).read_bytes() for name in found if name.lower().endswith(LABEL_SUFFIX)}
    if not (files := [name for name in found if name not in texts and (known is not None or name != SHEET)]):
        return None
    texts |= {LABELS_FILE: (folder / LABELS_FILE).read_bytes()} if (folder / LABELS_FILE).is_file() else {}
    classes = classes_of(folder, files, texts, known)
    used = {name.partition("/")[0] for name in files if "/" in name}
    spared = {above for path in skip for above in (path.resolve(), *path.resolve().parents)}
    for path in subfolders(folder) if used and not texts and known is not None else ():
        if path.name not in used and path.resolve() not in spared:
            raise InputError(f"The class {path} has no images ({', '.join(IMAGE_SUFFIXES)}). Add some, or remove it.")
    return read_files(folder, files, classes, square, cache, folder)


def read_files(
    root: Path, files: Sequence[str], classes: Classes, square: Square, cache: Path, origin: Path | str
) -> ImageSet | None:
    entries, is_sound = survey_to_cache(root, files, lambda path: read_image(path, *square), np.uint8, cache, *square)
    if not entries:
        return None
    facts = survey(root, list(itertools.compress(files, is_sound)), examine, FACTS, cache, "facts")
    return ImageSet(origin, square.side, entries, classes[0][is_sound], *classes[1:], facts=facts)
