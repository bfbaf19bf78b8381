"""Where the recordings of a split are: in a folder, an LJ Speech folder, or a list."""

from collections.abc import Collection
from pathlib import Path

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.datamodules.readers.recordings.lists import names_recordings, read_list
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_NAMES, find_files, find_named


def find_split(data_dir: Path, split: str) -> Path | None:
    """The folder or list in `data_dir` that is named for `split`."""
    names = SPLIT_NAMES[split]
    if usual := find_named(data_dir, [name + ending for name in names for ending in ("", ".txt", "_files.txt")]):
        return usual
    tables = (find_named(data_dir, [name + ending]) for name in names for ending in (".csv", ".tsv"))
    return next((path for path in tables if path and names_recordings(path, AUDIO_SUFFIXES)), None)


def list_recordings(path: Path, skip: Collection[Path] = ()) -> tuple[Path, list[str]]:
    """A root, and the names of the recordings from it."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        metadata = find_named(path, ["metadata.csv"]) or find_named(path, ["metadata.tsv"])
        wavs = find_named(path, ["wavs"])
        if metadata is None or wavs is None:
            return path, find_files(path, AUDIO_SUFFIXES, skip=skip)
        path = metadata
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return path.parent, [path.name]
    return read_list(path, AUDIO_SUFFIXES)
