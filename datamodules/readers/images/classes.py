"""Each image file's class: its folder, or its number in StyleGAN's `dataset.json`."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lightning_models.errors import InputError
from lightning_models.files.listing import composed
from lightning_models.files.text import read_lines

LABELS_FILE = "dataset.json"
MAX_CLASSES = 100_000
SHEET = "sheet.png"
"""The overview that `predict` writes beside its images, which is not one of them."""
_FLAT_CLASS = "pictures"

Classes = tuple[np.ndarray, list[str], bool]
"""Each file's label, the classes' names, and whether those are more than numbers."""


def one_class(count: int) -> Classes:
    return np.zeros(count, np.int32), [_FLAT_CLASS], True


def classes_of(folder: Path, files: Sequence[str], listing: bytes | None, known: Sequence[str] | None) -> Classes:
    """`listing` is the labels' file, if any. A model that has the folders as its `known` classes keeps them."""
    if known is None:
        return one_class(len(files))
    owners = [composed(name.partition("/")[0]) if "/" in name else "" for name in files]
    names = sorted({owner or _FLAT_CLASS for owner in owners})
    if listing is not None and names != list(known) and (listed := _listed(folder / LABELS_FILE, listing, files)):
        return listed
    if "" in owners and any(owners):
        raise InputError(
            f"{folder / files[owners.index('')]} is in no class's folder, though other images are. "
            "Move it into one, or move all into one folder to have a single class."
        )
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers[owner or _FLAT_CLASS] for owner in owners], np.int32), names, True


def _listed(path: Path, listing: bytes, files: Sequence[str]) -> Classes | None:
    """None if the file is another program's of the same name."""
    try:
        if not isinstance(contents := json.loads(listing), dict) or "labels" not in contents:
            return None
        if contents["labels"] is None:
            return one_class(len(files))
        labels = {composed(name.replace("\\", "/")): label for name, label in dict(contents["labels"]).items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON whose labels are [file, number] pairs ({error}). Correct it.") from None
    found = [labels.get(composed(name)) for name in files]
    for name, label in zip(files, found, strict=True):
        if type(label) is not int or not 0 <= label < MAX_CLASSES:
            given = "no label" if label is None else f"the label {label!r:.40}"
            raise InputError(f"{path} has {given} for {name}. Give each image a whole number below {MAX_CLASSES:,}.")
    numbers = np.array(found, np.int32)
    return numbers, [str(number) for number in range(numbers.max() + 1)], False


def read_class_names(path: Path) -> list[str]:
    return [composed(line.strip()) for line in read_lines(path) if line.strip()]
