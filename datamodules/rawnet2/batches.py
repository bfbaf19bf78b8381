"""Crops to train on, and whole utterances to embed."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.files import rate_for_speed
from lightning_models.datamodules.rawnet2.acoustics import Pending, PendingBatch
from lightning_models.datamodules.rawnet2.augmentation import Augmenter, Cropper
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.shuffled import ShuffledBatches
from lightning_models.kernels import has_fft
from lightning_models.rawnet2.batch import Crops, Utterances
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring.conditions import versions
from lightning_models.rawnet2.windows import cut_windows

_WINDOWS_A_BATCH = 64


class CropBatches(ShuffledBatches):
    """An epoch has each recording once at each speed. `classes` is [speeds, speakers]."""

    def __init__(
        self,
        recordings: Recordings,
        speakers: np.ndarray,
        classes: np.ndarray,
        augmenter: Augmenter,
        *,
        rate: int,
        window: int,
        batch_size: int,
    ) -> None:
        super().__init__(len(recordings) * len(classes), batch_size)
        self.recordings, self.speakers, self.classes, self.augmenter = recordings, speakers, classes, augmenter
        self.rate, self.window, self._cropper = rate, window, Cropper(recordings)

    def load(self, entry: np.ndarray, random: np.random.Generator) -> Crops:
        return self.finish(self.load_raw(entry, random))

    def load_raw(self, entry: np.ndarray, random: np.random.Generator) -> tuple[PendingBatch, Tensor]:
        return PendingBatch.of([self._draw(item, random) for item in entry.tolist()], random), self._labels(entry)

    def can_finish_on(self, device: torch.device) -> bool:
        return has_fft(device)

    def finish(self, raw: tuple[PendingBatch, Tensor]) -> Crops:
        return Crops(raw[0].applied(self.rate), raw[1])

    def _labels(self, entry: np.ndarray) -> Tensor:
        speeds, numbers = np.divmod(entry, len(self.recordings))
        return torch.from_numpy(self.classes[speeds, self.speakers[numbers]])

    def _draw(self, item: int, random: np.random.Generator) -> Pending:
        speed, number = divmod(item, len(self.recordings))
        rate = rate_for_speed(self.rate, self.augmenter.settings.speeds[speed])
        return self.augmenter.draw(self._cropper.crop(number, rate, self.window, random), self.rate, random)


class Conditions(NamedTuple):
    number: int
    is_chosen: np.ndarray
    """For each recording of the trials, whether it is put under them. The references all are."""
    trim: bool


class UtteranceBatches:
    """`recordings` in order, and then the training speakers' `references`, in batches of about equal work."""

    def __init__(
        self,
        recordings: Recordings,
        windowing: tuple[int, int, int],
        references: tuple[Recordings, np.ndarray] | None = None,
        *,
        trim: bool = False,
        conditions: Conditions | None = None,
    ) -> None:
        self.trim, self.conditions = trim, conditions
        self.recordings, self.windowing, self.references = recordings, windowing, references
        rate, window, overlap = windowing
        lengths = np.concatenate([part.lengths(rate) for part in (recordings, *(references or ())[:1])])
        self.windows = np.maximum((lengths - overlap) // (window - overlap) + 1, 1)
        rounds = (self.windows.cumsum() - 1) // _WINDOWS_A_BATCH
        self.starts = [*np.flatnonzero(np.diff(rounds, prepend=-1)).tolist(), len(lengths)]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def plan(self, random: np.random.Generator) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise(self.starts)]

    def load(self, entry: range, random: np.random.Generator) -> Utterances:
        batch = Utterances(list(entry), [], [], [])
        for number in entry:
            source, index, speaker = self.recordings, number, -1
            if self.references is not None and number >= len(source):
                index = number - len(source)
                source, speaker = self.references[0], int(self.references[1][index])
            recording = Recording(source.path(index), None, self.windowing[0], float(source.facts["peak"][index]))
            read = partial(_windows, recording, self.trim, *self.windowing[1:])
            batch.windows.append(read if self.windows[number] > _WINDOWS_A_BATCH else np.stack(list(read())))
            batch.speakers.append(speaker)
            batch.versions.append([])
            if (under := self.conditions) and (speaker >= 0 or under.is_chosen[number]):
                batch.versions[-1] += versions(recording, under.number, *self.windowing[1:], under.trim, speaker >= 0)
        return batch


def _windows(recording: Recording, trim: bool, window: int, overlap: int) -> Iterator[np.ndarray]:
    return cut_windows(recording.blocks(trim), window, overlap)
