"""A set of recordings that have been checked, in a few dozen bytes each."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lightning_models.audio.excerpts import split_excerpt
from lightning_models.audio.files import SEEKABLE_SUFFIXES, examine, read_crop
from lightning_models.core.reporting import say, warn
from lightning_models.datamodules.readers.survey import survey
from lightning_models.errors import InputError

_FACTS = np.dtype([("frames", "i8"), ("rate", "i4"), ("peak", "f4"), ("checksum", "u8")])
_SLOW_SECONDS, _CACHE_VERSION = 180, 3


@dataclass(frozen=True)
class Recordings:
    root: Path
    names: np.ndarray
    """Paths from `root`, as bytes."""
    facts: np.ndarray

    @classmethod
    def checked(cls, root: Path, names: Sequence[str], cache_dir: Path) -> "Recordings":
        """Each file is decoded once, so that a broken one is reported now. It stays here, and is not `is_sound`."""
        facts = survey(root, names, examine, _FACTS, cache_dir / "recordings", _CACHE_VERSION)
        return cls(root, np.array([os.fsencode(name) for name in names], dtype=bytes), facts)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Recordings":
        return Recordings(self.root, self.names[chosen], self.facts[chosen])

    @property
    def is_sound(self) -> np.ndarray:
        return self.facts["frames"] > 0

    def sound(self) -> "Recordings":
        if not self.is_sound.any():
            raise InputError(f"No recording in {self.root} can be read. Replace them.")
        return self[self.is_sound]

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def lengths(self, rate: int) -> np.ndarray:
        """In samples at `rate`."""
        own = self.facts["rate"].astype(np.int64)
        lengths: np.ndarray = (self.facts["frames"] * rate + own // 2) // own
        return lengths.clip(1)

    def length(self, index: int, rate: int) -> int:
        return int(self[index : index + 1].lengths(rate)[0])

    def crop(self, index: int, rate: int, start: int, length: int) -> np.ndarray:
        return read_crop(self.path(index), int(self.facts["rate"][index]), rate, start, length)

    def digest(self) -> str:
        """The same for copies of the same sounds, wherever they lie."""
        return hashlib.sha256(self.facts["checksum"].tobytes()).hexdigest()[:24]

    def is_among(self, other: "Recordings") -> np.ndarray:
        """For each recording, whether `other` has the same sound under any name."""
        return np.isin(self.facts["checksum"], other.facts["checksum"])

    def describe_training(self, rate: int) -> None:
        seconds = self.facts["frames"] / self.facts["rate"]
        say(f"Training on {len(self):,} recordings, {seconds.sum() / 60:,.1f} minutes in all, from {self.root}.")
        if others := int((self.facts["rate"] != rate).sum()):
            say(f"{others:,} of them are resampled to {rate:,} Hz as they are read.")
        names = map(self.name, np.flatnonzero(seconds > _SLOW_SECONDS).tolist())
        if slow := [name for name in names if not split_excerpt(name)[0].lower().endswith(SEEKABLE_SUFFIXES)]:
            warn(
                f"{len(slow):,} long recordings, such as {slow[0]}, must be decoded from their start for every crop. "
                "As FLAC or WAV they would be read much faster."
            )
