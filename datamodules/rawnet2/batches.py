"""Crops to train on, and whole utterances to embed."""

import itertools
from functools import partial

import numpy as np
import torch

from lightning_models.audio.files import rate_for_speed
from lightning_models.datamodules.rawnet2.augmentation import Augmenter, random_crop
from lightning_models.datamodules.recordings.index import Recordings
from lightning_models.datamodules.shuffled import ShuffledBatches
from lightning_models.rawnet2.batch import Crops, Utterances
from lightning_models.rawnet2.windows import file_windows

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
        self.rate, self.window = rate, window

    def load(self, entry: np.ndarray, random: np.random.Generator) -> Crops:
        speeds, numbers = np.divmod(entry, len(self.recordings))
        crops = []
        for speed, number in zip(speeds.tolist(), numbers.tolist(), strict=True):
            rate = rate_for_speed(self.rate, self.augmenter.settings.speeds[speed])
            crop = random_crop(self.recordings, number, rate, self.window, random)
            crops.append(self.augmenter(crop / (self.recordings.facts["peak"][number] or 1), self.rate, random))
        return Crops(torch.from_numpy(np.stack(crops)), torch.from_numpy(self.classes[speeds, self.speakers[numbers]]))


class UtteranceBatches:
    """`recordings` in order, and then the training speakers' `references`, in batches of about equal work."""

    def __init__(
        self,
        recordings: Recordings,
        windowing: tuple[int, int, int],
        references: tuple[Recordings, np.ndarray] | None = None,
    ) -> None:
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
        batch = Utterances(list(entry), [], [])
        for number in entry:
            source, index, speaker = self.recordings, number, -1
            if self.references is not None and number >= len(source):
                index = number - len(source)
                source, speaker = self.references[0], int(self.references[1][index])
            read = partial(file_windows, source.path(index), float(source.facts["peak"][index]), *self.windowing)
            batch.windows.append(read if self.windows[number] > _WINDOWS_A_BATCH else np.stack(list(read())))
            batch.speakers.append(speaker)
        return batch
