"""Where each split of a speaker data set is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_models.datamodules.readers.listed import find_table
from lightning_models.datamodules.readers.recordings.lists import AUDIO
from lightning_models.files.listing import SPLIT_NAMES, find_named
from lightning_models.files.tables import NO_OPTIONS, TableOptions

_FOLDERS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test", "eval_wav"]}
_LISTS = {
    "val": ["val_trials", "val_trial", "valid_trials"],
    "test": ["trials", "test_trials", "veri_test", "veri_test2"],
}
_TABLES = (".tsv", ".csv", ".jsonl", ".parquet")


@dataclass(frozen=True)
class Place:
    recordings: Sequence[Path] = ()
    """A folder, a table, or its shards."""
    trials: Path | None = None


def _first(folder: Path | None, names: list[str], *, is_folder: bool) -> Path | None:
    found = (folder and find_named(folder, [name]) for name in names)
    return next((path for path in found if path is not None and path.is_dir() == is_folder), None)


def find_places(data_dir: Path, options: TableOptions = NO_OPTIONS) -> dict[str, Place]:
    """The splits in a folder of ours or of tables, of Kaldi's or VoxCeleb's, or of the original's."""
    one, two = (_first(data_dir, [name], is_folder=True) for name in ("voxceleb1", "voxceleb2"))
    home = one or data_dir
    folders = {split: _first(home, names, is_folder=True) for split, names in _FOLDERS.items()}
    development = _first(home, ["dev", "dev_wav"], is_folder=True)  # VoxCeleb's word for training, and Kaldi's for not.
    train = (two and (_first(two, ["dev"], is_folder=True) or two)) or folders["train"]

    def tables(split: str) -> list[Path]:
        return find_table(home, SPLIT_NAMES[split], AUDIO, options)

    places = {"train": Place([found] if (found := train or development) else tables("train") or [data_dir])}
    for split, stems in _LISTS.items():
        folder = folders[split] or (development if train and split == "val" else None)
        names = [stem + ending for endings in ((".txt", ""), _TABLES) for stem in stems for ending in endings]
        inside = _first(folder, ["trials" + ending for ending in ("", ".txt", *_TABLES)], is_folder=False)
        places[split] = Place([folder] if folder else tables(split), _first(home, names, is_folder=False) or inside)
    return places
