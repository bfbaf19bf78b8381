"""Crops to train on, and whole utterances to embed."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.files import rate_for_speed
from lightning_models.datamodules.rawnet2.acoustics import Pending, PendingBatch
from lightning_models.datamodules.rawnet2.augmentation import Augmenter, random_crop
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.datamodules.shuffled import ShuffledBatches
from lightning_models.kernels import has_fft
from lightning_models.rawnet2.batch import Crops, Utterances
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.scoring.conditions import CONDITIONS, under_conditions
from lightning_models.rawnet2.windows import cut_windows

_WINDOWS_A_BATCH, _MOST_THREADS = 64, 4
_Crop = TypeVar("_Crop")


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
        crops = self._each(lambda *item: self._draw(*item).applied(self.rate), entry, random)
        return Crops(torch.from_numpy(np.stack(crops)), self._labels(entry))

    def load_raw(self, entry: np.ndarray, random: np.random.Generator) -> tuple[PendingBatch, Tensor]:
        return PendingBatch.of(self._each(self._draw, entry, random)), self._labels(entry)

    def can_finish_on(self, device: torch.device) -> bool:
        return has_fft(device)

    def finish(self, raw: tuple[PendingBatch, Tensor]) -> Crops:
        return Crops(raw[0].applied(self.rate), raw[1])

    def _labels(self, entry: np.ndarray) -> Tensor:
        speeds, numbers = np.divmod(entry, len(self.recordings))
        return torch.from_numpy(self.classes[speeds, self.speakers[numbers]])

    def _each(self, make: Callable[..., _Crop], entry: np.ndarray, random: np.random.Generator) -> list[_Crop]:
        if self.augmenter.settings.is_costly:  # Decoders, resamplers and FFTs release Python's lock.
            with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
                return list(pool.map(make, entry.tolist(), random.spawn(len(entry))))
        return [make(item, random) for item in entry.tolist()]

    def _draw(self, item: int, random: np.random.Generator) -> Pending:
        speed, number = divmod(item, len(self.recordings))
        rate = rate_for_speed(self.rate, self.augmenter.settings.speeds[speed])
        crop = random_crop(self.recordings, number, rate, self.window, random)
        return self.augmenter.draw(crop / (self.recordings.facts["peak"][number] or 1), self.rate, random)


class UtteranceBatches:
    """`recordings` in order, and then the training speakers' `references`, in batches of about equal work."""

    def __init__(
        self,
        recordings: Recordings,
        windowing: tuple[int, int, int],
        references: tuple[Recordings, np.ndarray] | None = None,
        *,
        trim: bool = False,
        conditions: bool = False,
    ) -> None:
        self.trim, self.conditions = trim, len(CONDITIONS) if conditions else 1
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
        batch = Utterances(
            list(range(entry.start * self.conditions, entry.stop * self.conditions)), [], [], self.conditions
        )
        for number in entry:
            source, index, speaker = self.recordings, number, -1
            if self.references is not None and number >= len(source):
                index = number - len(source)
                source, speaker = self.references[0], int(self.references[1][index])
            recording = Recording(source.path(index), None, self.windowing[0], float(source.facts["peak"][index]))
            if self.conditions > 1:
                versions = under_conditions(recording, self.trim, is_reference=speaker >= 0)
                batch.windows += [np.stack(list(cut_windows(blocks, *self.windowing[1:]))) for blocks in versions]
            else:
                read = partial(_windows, recording, self.trim, *self.windowing[1:])
                batch.windows.append(read if self.windows[number] > _WINDOWS_A_BATCH else np.stack(list(read())))
            batch.speakers += [speaker] * self.conditions
        return batch


def _windows(recording: Recording, trim: bool, window: int, overlap: int) -> Iterator[np.ndarray]:
    return cut_windows(recording.blocks(trim), window, overlap)
