"""Where each split of a speaker data set is, and trials for the splits that come without."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_models.errors import InputError
from lightning_models.rawnet2.layout import sample_speakers
from lightning_models.rawnet2.trials import Trials
from lightning_models.storage.listing import find_named

_FOLDERS = {"train": ["train"], "val": ["val", "valid", "validation"], "test": ["test", "eval_wav"]}
_LISTS = {
    "val": ["val_trials", "val_trial", "valid_trials"],
    "test": ["trials", "test_trials", "veri_test", "veri_test2"],
}
_DRAWN_RECORDINGS, _DRAWN_TRIALS = 4000, 50_000


@dataclass(frozen=True)
class Place:
    recordings: Path | None
    trials: Path | None = None


def _first(folder: Path | None, names: list[str], *, is_folder: bool) -> Path | None:
    found = (folder and find_named(folder, [name]) for name in names)
    return next((path for path in found if path is not None and path.is_dir() == is_folder), None)


def find_places(data_dir: Path) -> dict[str, Place]:
    """The splits in a folder of ours, of Kaldi's or VoxCeleb's, or of the original's."""
    one, two = (_first(data_dir, [name], is_folder=True) for name in ("voxceleb1", "voxceleb2"))
    home = one or data_dir
    folders = {split: _first(home, names, is_folder=True) for split, names in _FOLDERS.items()}
    development = _first(home, ["dev", "dev_wav"], is_folder=True)  # VoxCeleb's word for training, and Kaldi's for not.
    train = (two and (_first(two, ["dev"], is_folder=True) or two)) or folders["train"]
    places = {"train": Place(train or development or data_dir)}
    for split, stems in _LISTS.items():
        folder = folders[split] or (development if train and split == "val" else None)
        names = [stem + ending for stem in stems for ending in (".txt", "")]
        inside = _first(folder, ["trials", "trials.txt"], is_folder=False)
        places[split] = Place(folder, _first(home, names, is_folder=False) or inside)
    return places


def draw_trials(names: list[str], labels: np.ndarray, origin: object) -> tuple[np.ndarray, Trials]:
    """Some of the recordings, by number, and trials among them. They are the same in every run."""
    chosen, random = sample_speakers(labels, _DRAWN_RECORDINGS), np.random.default_rng(0)
    labels = labels[chosen]
    groups = (np.flatnonzero(labels == label).tolist() for label in np.unique(labels))
    same = np.array([pair for group in groups for pair in itertools.combinations(group, 2)], np.int32).reshape(-1, 2)
    if len(chosen) ** 2 <= 2 * _DRAWN_TRIALS:
        others = np.stack(np.triu_indices(len(chosen), 1), axis=1)
    else:
        others = np.unique(np.sort(random.integers(len(chosen), size=(_DRAWN_TRIALS, 2))), axis=0)
    others = others[labels[others[:, 0]] != labels[others[:, 1]]]
    if not (len(same) and len(others)):
        raise InputError(
            f"Trials cannot be drawn from {origin}: that takes two speakers, and two recordings of one of them. "
            "Add recordings, split long ones, or give a trial list."
        )
    pairs = np.concatenate([same, others.astype(np.int32)])
    return chosen, Trials([names[number] for number in chosen], pairs, np.arange(len(pairs)) < len(same))
