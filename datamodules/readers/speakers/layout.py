"""Finding speakers' recordings, and the recordings that a trial list names."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.datamodules.readers.listed import find_table
from lightning_models.datamodules.readers.recordings.lists import AUDIO, read_list
from lightning_models.datamodules.readers.speakers import kaldi
from lightning_models.datamodules.readers.speakers.trials import Trials, read_trials
from lightning_models.errors import InputError
from lightning_models.files.listing import FileFinder, composed, find_files, find_named, subfolders, without_suffix
from lightning_models.files.tables import NO_OPTIONS, Table, TableOptions, is_table, open_table

_WRAPPERS = ("wav", "aac")
_TRIAL_FOLDERS = ("test", "eval_wav", "val", "valid", "dev", "dev_wav")
_COHORT_RECORDINGS = 20_000


def unwrapped(folder: Path) -> Path:
    """VoxCeleb's archives put the speakers into `wav` or `aac`."""
    found = (find_named(folder, [name]) for name in _WRAPPERS)
    return next((path for path in found if path is not None and path.is_dir()), folder)


def _scp_of(place: Path) -> Path | None:
    return place if place.is_file() else find_named(place, ["wav.scp"])


def speaker_table(places: Sequence[Path], options: TableOptions = NO_OPTIONS) -> Table | None:
    """The table that a place is, or that tells the speakers of a flat folder from inside it or from beside it."""
    if (place := places[0]).is_dir():
        is_flat = _scp_of(place) is None and not subfolders(unwrapped(place))
        around = ((place, "metadata"), (place.parent, place.name)) if is_flat else ()
        places = next(filter(None, (find_table(folder, [name], AUDIO, options) for folder, name in around)), [])
    elif not is_table(place) and (place.suffix.lower() == ".scp" or place.with_name("utt2spk").exists()):
        places = []
    return open_table(places, options, has_comments=True) if places else None


@dataclass(frozen=True)
class SpeakerSet:
    root: Path
    files: list[str]
    speakers: list[str]
    """In sorted order."""
    labels: np.ndarray
    """Each file's speaker."""

    @classmethod
    def of(cls, root: Path, files: list[str], owners: Sequence[str]) -> "SpeakerSet":
        numbers = {speaker: number for number, speaker in enumerate(sorted(set(owners)))}
        return cls(root, files, list(numbers), np.array([numbers[owner] for owner in owners], np.int32))

    @classmethod
    def listed(cls, table: Table, cache_dir: Path, rate: int) -> "SpeakerSet":
        return cls.of(*read_list(table, cache_dir, rate, has_speakers=True))


def speaker_set(place: Path, depth: int = 1, skip: Collection[Path] = (), encoding: str | None = None) -> SpeakerSet:
    """Kaldi's lists, or a folder in which the folders `depth` levels down are the speakers."""
    if not place.exists():
        raise InputError(f"{place} does not exist. Check the path.")
    if (scp := _scp_of(place)) is not None:
        root, utterances = kaldi.read_scp(scp, encoding)
        files, owners = list(utterances.values()), kaldi.read_speakers(scp.with_name("utt2spk"), utterances, encoding)
    else:
        root = unwrapped(place)
        files = find_files(root, AUDIO_SUFFIXES, skip=skip)
        if loose := next((name for name in files if name.count("/") < depth), None):
            raise InputError(
                f"{root / loose} is in no speaker's folder. Make a folder for each speaker in {root}, "
                f"or give a table of paths and speakers."
            )
        owners = [name.split("/", depth)[depth - 1] for name in files]
    return SpeakerSet.of(root, files, owners)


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
    def read(
        cls,
        path: Path,
        place: Path | SpeakerSet | None,
        *,
        labelled: bool,
        depth: int = 1,
        options: TableOptions = NO_OPTIONS,
    ) -> "TrialFiles":
        """Names are paths under `place`, or ids in its `wav.scp`. With no `place`, they are sought beside the list."""
        path, ids, owners, people = path.absolute(), dict[str, str](), dict[str, str](), dict[str, str]()
        if isinstance(place, SpeakerSet):
            ids = {composed(name): str(place.root / name) for name in place.files}
            people = {
                str(place.root / name): place.speakers[x] for name, x in zip(place.files, place.labels, strict=True)
            }
            place = None
        if place is not None and not place.exists():
            raise InputError(f"{place} does not exist. Check the path.")
        beside = [path.parent, *filter(None, (find_named(path.parent, [name]) for name in _TRIAL_FOLDERS))]
        places = [folder for folder in beside if folder.is_dir()] if place is None else [place.absolute()]
        for scp in filter(None, map(_scp_of, places)):
            base, utterances = kaldi.read_scp(scp, options.encoding)
            ids = {utterance: str(base / file) for utterance, file in utterances.items()} | ids
            if (listed := scp.with_name("utt2spk")).exists():
                owners |= zip(utterances, kaldi.read_speakers(listed, utterances, options.encoding), strict=True)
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

        table = open_table(path, options, has_comments=True)
        trials, files = read_trials(table, locate, f"in {' or '.join(map(str, places))}", labelled=labelled)
        folders = (name.split("/")[depth - 1] for name in trials.names if name.count("/") >= depth)
        speakers = {*folders, *filter(None, (owners.get(composed(name)) for name in trials.names))}
        speakers = {*filter(None, map(people.get, map(os.path.normpath, files)))} or speakers
        return cls(trials, path.parent, [file.removeprefix(f"{path.parent}/") for file in files], speakers)
