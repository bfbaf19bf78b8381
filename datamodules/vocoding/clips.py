"""Recordings as a vocoder's items, with mels that are computed or that the user brings."""

import math
import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.audio.arrays import MEL_SUFFIXES
from lightning_models.audio.files import AUDIO_SUFFIXES, check_level
from lightning_models.core.settings import plain
from lightning_models.datamodules.loader import NumberedBatches
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.readers.survey import survey
from lightning_models.errors import InputError
from lightning_models.files.broken import gathering_broken, report_broken
from lightning_models.files.cache import digest, file_digest
from lightning_models.files.characters import encodable
from lightning_models.files.listing import composed, find_files, without_suffix
from lightning_models.vocoding.batch import Clip
from lightning_models.vocoding.inputs import MelInput

MAX_CLIP_SECONDS = 30
"""Longer recordings count as several clips, which bounds a batch and gives each second the same chance."""
_COMPARED_CLIPS = 50


def bare_name(name: str) -> str:
    """`a` for `a.wav` and `a.pt`, and for the originals' `a.wav.pt` and `a.pt.npy`."""
    while name.lower().endswith((*MEL_SUFFIXES, *AUDIO_SUFFIXES)):
        name = without_suffix(name)
    return name


def check_mels(
    root: Path, names: list[str], mel_input: MelInput, cache_dir: Path, any_scale: bool = False
) -> np.ndarray:
    """Report the mel files that are broken or on another scale, and give each one's frames: 0 for those."""

    def count_frames(path: Path) -> int:
        mel = mel_input.read(path)
        if not any_scale:
            mel_input.check_scale(mel, path)
        return mel.shape[1]

    return survey(root, names, count_frames, np.int64, cache_dir / "mels", plain(mel_input), any_scale)


def loud_enough(recordings: Recordings) -> np.ndarray:
    """Report the recordings whose mels would be empty though they are not silent, and give which others are sound."""
    is_sound = recordings.is_sound
    with gathering_broken():
        for number, peak in enumerate(recordings.facts["peak"].tolist()):
            try:
                check_level(peak, "")
            except InputError as error:
                is_sound[number] = False
                report_broken(path := recordings.path(number), f"{path}{error}")
    return is_sound


class MelFolder:
    """Pairs a recording with the mel of the same name; among several, with the one whose folders agree furthest."""

    def __init__(self, folder: Path, is_trained_on: bool) -> None:
        if not folder.is_dir():
            raise InputError(f"The mel folder {folder} does not exist. Check --data.mel_dir.")
        self.folder, self.is_trained_on, self._by_ending = folder, is_trained_on, defaultdict(list)
        for name in find_files(folder, MEL_SUFFIXES):
            parts = tuple(composed(bare_name(name)).split("/"))
            for start in range(len(parts)):
                self._by_ending[parts[start:]].append(name)

    def partner(self, recording: Path) -> str | None:
        """None if there is none, which is reported."""
        parts = Path(own := composed(bare_name(str(recording)))).parts
        found = next(filter(None, (self._by_ending.get(parts[start:]) for start in range(len(parts)))), [])
        whole = [name for name in found if f"/{own}".endswith(f"/{composed(bare_name(name))}")]
        if not found:
            cure = f"Add {parts[-1]}.pt or {parts[-1]}.npy there."
            report_broken(recording, f"{recording} has no mel in {self.folder}. {cure}")
            return None
        if len(found := whole or found) > 1:
            raise InputError(f"{recording} has several mels in {self.folder}: {found[0]} and {found[1]}. Keep one.")
        return found[0]


class Clips:
    """Each starts on a frame of its recording."""

    def __init__(self, recordings: Recordings, mel_input: MelInput, mels: MelFolder | None, cache_dir: Path) -> None:
        self.recordings, self.mel_input = recordings[loud_enough(recordings)].sound(), mel_input
        self.features = features = mel_input.features
        self._mel_folder, self._mel_names = None if mels is None else mels.folder, np.array([])
        if mels is not None:
            self._pair(mels, cache_dir)
        hop, whole = features.hop_length, self.recordings.lengths(features.sample_rate)
        counts = -(-whole // (MAX_CLIP_SECONDS * features.sample_rate))
        self.sources = np.repeat(np.arange(len(whole), dtype=np.int32), counts)
        ranks = np.arange(len(self.sources)) - np.repeat(counts.cumsum() - counts, counts)
        spans = (-(-whole // (counts * hop)) * hop)[self.sources]
        self.starts = ranks * spans
        self.lengths = np.minimum(spans, whole[self.sources] - self.starts).clip(1).astype(np.int32)

    def _pair(self, mels: MelFolder, cache_dir: Path) -> None:
        """Keeps the recordings that have a sound mel of their length."""
        paths, rate, hop = (
            map(self.recordings.path, range(len(self.recordings))),
            self.features.sample_rate,
            self.features.hop_length,
        )
        with gathering_broken():
            partners = {number: name for number, path in enumerate(paths) if (name := mels.partner(path))}
            if shared := [name for name, count in Counter(partners.values()).most_common(1) if count > 1]:
                raise InputError(
                    f"{mels.folder / shared[0]} is the mel of several recordings. Give it the same subfolders."
                )
            names, paired = list(partners.values()), self.recordings[np.array(list(partners), int)]
            is_learnt = mels.is_trained_on and self.mel_input.convention is None
            frames = check_mels(mels.folder, names, self.mel_input, cache_dir, any_scale=is_learnt)
            wanted = 1 + paired.lengths(rate) // hop
            fits = (frames > 0) & (np.abs(frames - wanted) <= 1)  # Programs differ in the last frame.
            for index in np.flatnonzero(~fits).tolist():
                report_broken(
                    mels.folder / names[index],
                    f"{mels.folder / names[index]} has {frames[index]:,} frames, but {paired.path(index)} needs "
                    f"{wanted[index]:,} at {rate:,} Hz with a hop of {hop}. Make the mel with those settings, or name "
                    "its own with --model.mel_format.preset. It must be aligned with the recording (teacher-forced).",
                )
            if not fits.any():
                raise InputError(f"No recording in {self.recordings.root} has its mel in {mels.folder}. Add them.")
        self.recordings, self._mel_names = paired[fits], np.array([*map(os.fsencode, names)], dtype=bytes)[fits]

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def has_own_mels(self) -> bool:
        return self._mel_folder is not None

    def audio(self, index: int, start: int, length: int, rate: int | None = None) -> Tensor:
        """Samples from `start` in the clip, with the rest of the recording on either side of it, and then zeros.

        At another `rate` than the features', they play at another speed. `start` is then at that rate too.
        """
        rate = rate or self.features.sample_rate
        place = int(self.starts[index]) * rate // self.features.sample_rate + start
        place += self.mel_input.lead if self.has_own_mels else 0
        samples = self.recordings.crop(self.sources[index], rate, max(place, 0), length + min(place, 0))
        return torch.from_numpy(samples if place >= 0 else np.pad(samples, (-place, 0)))

    def _given_mel(self, index: int, first: int, frames: int) -> Tensor:
        assert self._mel_folder is not None
        mel = self.mel_input.read(self._mel_folder / os.fsdecode(self._mel_names[self.sources[index]]))
        first += int(self.starts[index]) // self.features.hop_length
        return torch.cat([mel, mel[:, -1:]], dim=1)[:, first : first + frames]  # Its last frame may be missing.

    def own_mel(self, index: int, first: int, frames: int) -> Tensor:
        """[bands, frames] of the user's mel from the clip's frame `first`, and silence past the recording's end."""
        mel = self.mel_input.converted(self._given_mel(index, first, frames))
        return F.pad(mel, (0, frames - mel.shape[1]), value=self.features.silence)

    def mel_digest(self) -> str:
        """Of some of the user's mels, which is enough to tell another folder of them."""
        names = self._mel_names[:: len(self._mel_names) // _COMPARED_CLIPS + 1]
        return digest([file_digest(Path(self._mel_folder or "", os.fsdecode(name))) for name in names])

    def mel_pairs(self) -> tuple[Tensor, Tensor]:
        """The same [bands, frames] of some clips as the user has them, and as we compute them."""
        chosen = range(0, len(self), math.ceil(len(self) / _COMPARED_CLIPS))
        computed = [self.features.mel(self.audio(index, 0, int(self.lengths[index]))) for index in chosen]
        given = [self._given_mel(index, 0, mel.shape[1]) for index, mel in zip(chosen, computed, strict=True)]
        return torch.cat(given, dim=1), torch.cat(computed, dim=1)


class WholeClips(NumberedBatches):
    """Clips to score, one to a batch. Each is cut to a multiple of `multiple` samples."""

    def __init__(self, clips: Clips, multiple: int) -> None:
        self.clips, self.multiple = clips, multiple

    def __len__(self) -> int:
        return len(self.clips)

    def load(self, entry: int, random: np.random.Generator) -> Clip:
        clips, features = self.clips, self.clips.features
        length = max(math.floor(clips.lengths[entry] / self.multiple), 1) * self.multiple
        audio, name = clips.audio(entry, 0, length), without_suffix(clips.recordings.name(clips.sources[entry]))
        mel = clips.own_mel(entry, 0, features.count_frames(length)) if clips.has_own_mels else features.mel(audio)
        place = f" from {clips.starts[entry] / features.sample_rate:.0f} s" if clips.starts[entry] else ""
        return Clip(entry, encodable(name + place), mel, audio.numpy())
