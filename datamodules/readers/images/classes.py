"""Each image file's class: its folder, its number in StyleGAN's `dataset.json`, or WebDataset's `.cls` file."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lightning_models.errors import InputError
from lightning_models.files.listing import composed
from lightning_models.files.text import read_lines

LABELS_FILE, LABEL_SUFFIX = "dataset.json", ".cls"
MAX_CLASSES = 100_000
SHEET = "sheet.png"
"""The overview that `predict` writes beside its images, which is not one of them."""
FLAT_CLASS = "pictures"

Classes = tuple[np.ndarray, list[str], bool]
"""Each file's label, the classes' names, and whether those are more than numbers."""


def one_class(count: int) -> Classes:
    return np.zeros(count, np.int32), [FLAT_CLASS], True


def classes_from(labels: Sequence[str], origin: object, order: Sequence[str] | None = None) -> Classes:
    """The labels that occur: in the data set's own `order`, or sorted. They are names unless they count up from 0."""
    present = set(labels)
    is_numeric = all(label.isdecimal() for label in present)
    names = sorted(present, key=lambda label: (len(label) * is_numeric, label))
    names = names if order is None else [name for name in dict.fromkeys(map(composed, order)) if name in present]
    if len(names) > MAX_CLASSES:
        raise InputError(f"{origin} has over {MAX_CLASSES:,} different labels. Give labels that name classes.")
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers[label] for label in labels], np.int32), names, names != [*map(str, range(len(names)))]


def sample_key(name: str) -> str:
    """In WebDataset, the files of one sample share their name up to its first dot."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def _beside(folder: Path, files: Sequence[str], texts: Mapping[str, bytes]) -> Classes | None:
    found = [texts.get(sample_key(name) + LABEL_SUFFIX, b"").decode("utf-8-sig", "replace").strip() for name in files]
    if any(found) and not all(found):
        raise InputError(
            f"{folder / files[found.index('')]} has no {LABEL_SUFFIX} file, though others do. Add its label."
        )
    return classes_from([*map(composed, found)], folder) if any(found) else None


def classes_of(folder: Path, files: Sequence[str], texts: Mapping[str, bytes], known: Sequence[str] | None) -> Classes:
    """`texts` are the label files, by name. A model that has the folders as its `known` classes keeps them."""
    if known is None:
        return one_class(len(files))
    owners = [composed(name.partition("/")[0]) if "/" in name else "" for name in files]
    names = sorted({owner or FLAT_CLASS for owner in owners})
    if names != list(known):
        listed = _listed(folder / LABELS_FILE, texts[LABELS_FILE], files) if LABELS_FILE in texts else None
        if listed := listed or _beside(folder, files, texts):
            return listed
    if "" in owners and any(owners):
        raise InputError(
            f"{folder / files[owners.index('')]} is in no class's folder, though other images are. "
            "Move it into one, or move all into one folder to have a single class."
        )
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers[owner or FLAT_CLASS] for owner in owners], np.int32), names, True


def _listed(path: Path, listing: bytes, files: Sequence[str]) -> Classes | None:
    """None if the file is another program's of the same name."""
    try:
        contents = json.loads(listing, object_pairs_hook=tuple)  # A dict would hide a name that is there twice.
        if not isinstance(contents, tuple) or "labels" not in dict(contents):
            return None
        if (pairs := dict(contents)["labels"]) is None:
            return one_class(len(files))
        pairs = [(composed(name.replace("\\", "/")), label) for name, label in pairs]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON whose labels are [file, number] pairs ({error}). Correct it.") from None
    labels = dict(pairs)
    if twice := next((pair for pair in pairs if labels[pair[0]] != pair[1]), None):
        raise InputError(
            f"{path} lists {twice[0]} twice, as {twice[1]!r:.40} and as {labels[twice[0]]!r:.40}. Keep one."
        )
    found = [labels.get(composed(name)) for name in files]
    for name, label in zip(files, found, strict=True):
        if type(label) is not int or not 0 <= label < MAX_CLASSES:
            given = "no label" if label is None else f"the label {label!r:.40}"
            raise InputError(f"{path} has {given} for {name}. Give each image a whole number below {MAX_CLASSES:,}.")
    numbers = np.array(found, np.int32)
    return numbers, [str(number) for number in range(numbers.max() + 1)], False


def read_class_names(path: Path) -> list[str]:
    return [composed(line.strip()) for line in read_lines(path) if line.strip()]
