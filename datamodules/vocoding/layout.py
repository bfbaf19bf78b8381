"""Where the recordings of a split are: in a folder, an LJ Speech folder, or a table."""

from collections.abc import Collection, Sequence
from pathlib import Path

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.datamodules.readers.listed import find_table
from lightning_models.datamodules.readers.recordings.lists import AUDIO, read_list
from lightning_models.errors import InputError
from lightning_models.files.listing import SPLIT_NAMES, find_files, find_named
from lightning_models.files.tables import NO_OPTIONS, TableOptions, open_table


def find_split(data_dir: Path, split: str, options: TableOptions = NO_OPTIONS) -> list[Path]:
    """The folder, table or shards in `data_dir` that are named for `split`."""
    names = SPLIT_NAMES[split]
    usual = find_named(data_dir, [name + ending for name in names for ending in ("", ".txt", "_files.txt")])
    return [usual] if usual else find_table(data_dir, names, AUDIO, options)


def list_recordings(
    places: Sequence[Path], skip: Collection[Path], options: TableOptions, cache_dir: Path, rate: int
) -> tuple[Path, list[str]]:
    """A root, and the names of the recordings from it."""
    if not (path := places[0]).exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        metadata = find_named(path, ["metadata.csv"]) or find_named(path, ["metadata.tsv"])
        if metadata is None or find_named(path, ["wavs"]) is None:
            return path, find_files(path, AUDIO_SUFFIXES, skip=skip)
        places = [metadata]
    if path.suffix.lower() in AUDIO_SUFFIXES and not path.is_dir():
        return path.parent, [path.name]
    return read_list(open_table(places, options, has_comments=True), cache_dir, rate)[:2]
