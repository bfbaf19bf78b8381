"""Finding files under a folder."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from lightning_models.errors import InputError
from lightning_models.reporting import first_few, say

SPLIT_NAMES = {"train": ["train"], "val": ["val", "valid", "validation", "dev"], "test": ["test"]}
SPLIT_KINDS = {"train": "training", "val": "validation", "test": "test"}
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


def without_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as scan:
        return sorted(Path(entry.path) for entry in scan if is_visible(entry.name) and entry.is_dir())


def _walk(folder: str, prefix: str, above: tuple[str, ...], skipped: Collection[str]) -> Iterator[str]:
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if is_visible(entry.name)]
    for entry in entries:
        if not entry.is_dir():
            yield prefix + entry.name
            continue
        real = os.path.realpath(entry.path) if entry.is_symlink() else f"{above[-1]}/{entry.name}"
        if real not in above and real not in skipped:  # A link may lead back up.
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real), skipped)


def find_files(
    folder: Path, suffixes: tuple[str, ...], *, skip: Collection[Path] = (), is_quiet: bool = False
) -> list[str]:
    """The relative names of the files at any depth that end in `suffixes`, in an order that their endings do not sway.

    Hidden files and the folders `skip` are passed over. Other files are counted and reported.
    """
    names, others = [], Counter[str]()
    for name in _walk(str(folder), "", (os.path.realpath(folder),), {os.path.realpath(path) for path in skip}):
        if name.lower().endswith(suffixes):
            names.append(name)
        else:
            others[name[len(without_suffix(name)) :] or "no ending"] += 1
    if others and not is_quiet:
        say(f"Passing over {others.total():,} files of other kinds in {folder} ({first_few(sorted(others), 5)}).")
    return sorted(names, key=lambda name: (without_suffix(name), name))


def find_named(folder: Path, names: Collection[str]) -> Path | None:
    """The entry of `folder` that has one of the lower-case `names`, in any case."""
    found = sorted(path for path in folder.iterdir() if path.name.lower() in names) if folder.is_dir() else []
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}. Remove one, or give its path.")
    return found[0] if found else None
