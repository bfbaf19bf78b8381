"""Finding speakers' recordings, and the recordings that a trial list names."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.datamodules.readers.speakers import kaldi
from lightning_models.datamodules.readers.speakers.trials import Trials, read_trials
from lightning_models.errors import InputError
from lightning_models.files.listing import FileFinder, composed, find_files, find_named, without_suffix

_WRAPPERS = ("wav", "aac")
_TRIAL_FOLDERS = ("test", "eval_wav", "val", "valid", "dev", "dev_wav")
_COHORT_RECORDINGS = 20_000


def unwrapped(folder: Path) -> Path:
    """VoxCeleb's archives put the speakers into `wav` or `aac`."""
    found = (find_named(folder, [name]) for name in _WRAPPERS)
    return next((path for path in found if path is not None and path.is_dir()), folder)


def _scp_of(place: Path) -> Path | None:
    return place if place.is_file() else find_named(place, ["wav.scp"])


@dataclass(frozen=True)
class SpeakerSet:
    root: Path
    files: list[str]
    speakers: list[str]
    """In sorted order."""
    labels: np.ndarray
    """Each file's speaker."""


def speaker_set(place: Path, depth: int = 1, skip: Collection[Path] = ()) -> SpeakerSet:
    """Kaldi's lists, or a folder in which the folders `depth` levels down are the speakers."""
    if not place.exists():
        raise InputError(f"{place} does not exist. Check the path.")
    if (scp := _scp_of(place)) is not None:
        root, utterances = kaldi.read_scp(scp)
        files, owners = list(utterances.values()), kaldi.read_speakers(scp.with_name("utt2spk"), utterances)
    else:
        root = unwrapped(place)
        files = find_files(root, AUDIO_SUFFIXES, skip=skip)
        if loose := next((name for name in files if name.count("/") < depth), None):
            raise InputError(f"{root / loose} is in no speaker's folder. Make a folder for each speaker in {root}.")
        owners = [name.split("/", depth)[depth - 1] for name in files]
    numbers = {speaker: number for number, speaker in enumerate(sorted(set(owners)))}
    return SpeakerSet(root, files, list(numbers), np.array([numbers[owner] for owner in owners], np.int32))


def sample_speakers(labels: np.ndarray, limit: int = _COHORT_RECORDINGS, each: int = 20) -> np.ndarray:
    """The numbers of up to `each` recordings of every speaker, and fewer if all would pass `limit`. Always the same."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[ranks < np.clip(limit // max(len(np.unique(labels)), 1), 2, each)])


@dataclass(frozen=True)
class TrialFiles:
    trials: Trials
    root: Path
    files: list[str]
    """Each name's file: absolute, or from `root`."""
    speakers: set[str]
    """As far as the folders or Kaldi's lists tell."""

    @classmethod
    def read(cls, path: Path, place: Path | None, *, labelled: bool, depth: int = 1) -> "TrialFiles":
        """Names are paths under `place`, or ids in its `wav.scp`. With no `place`, they are sought beside the list."""
        path = path.absolute()
        if place is not None and not place.exists():
            raise InputError(f"{place} does not exist. Check the path.")
        beside = [path.parent, *filter(None, (find_named(path.parent, [name]) for name in _TRIAL_FOLDERS))]
        places = [folder for folder in beside if folder.is_dir()] if place is None else [place.absolute()]
        ids: dict[str, str] = {}
        owners: dict[str, str] = {}
        for scp in filter(None, map(_scp_of, places)):
            base, utterances = kaldi.read_scp(scp)
            ids = {utterance: str(base / file) for utterance, file in utterances.items()} | ids
            if (listed := scp.with_name("utt2spk")).exists():
                owners |= zip(utterances, kaldi.read_speakers(listed, utterances), strict=True)
        roots = list(dict.fromkeys(str(root) for one in places if one.is_dir() for root in (one, unwrapped(one))))

        find = FileFinder()

        def locate(name: str) -> str | None:
            if known := ids.get(composed(name)):
                return known
            # Lists go on saying .wav when the files are VoxCeleb's .m4a, or have been converted.
            endings = [*AUDIO_SUFFIXES, *map(str.upper, AUDIO_SUFFIXES)]
            for names in ([name], (without_suffix(name) + ending for ending in endings)):
                for file in (os.path.join(root, one) for one in names for root in roots):  # noqa: PTH118
                    if found := find(file):
                        return found
            return None

        trials, files = read_trials(path, locate, f"in {' or '.join(map(str, places))}", labelled=labelled)
        folders = (name.split("/")[depth - 1] for name in trials.names if name.count("/") >= depth)
        speakers = {*folders, *filter(None, (owners.get(composed(name)) for name in trials.names))}
        return cls(trials, path.parent, [file.removeprefix(f"{path.parent}/") for file in files], speakers)
