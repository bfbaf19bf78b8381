"""RawNet2's batches, and what the model asks of a datamodule."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lightning_models.audio.files import read_audio
from lightning_models.core.randomness import derive_seed
from lightning_models.core.settings import local_path
from lightning_models.datamodules.readers.speakers.trials import Trials
from lightning_models.rawnet2.scoring.conditions import Version
from lightning_models.rawnet2.windows import mono


class Crops(NamedTuple):
    """A batch of recordings with their speakers."""

    waveform: Tensor | list[Tensor]
    """[batch, window], or a list of recordings of any length: training crops them at random, and scoring uses all."""
    labels: Tensor
    """Each speaker's row in the classifier. Speakers who have none, as in validation, have numbers below zero."""
    made_for: str | None = None
    """The sample rate and the window, in a datamodule's batch."""

    @property
    def counts(self) -> dict[str, int]:
        return {"items": len(self.labels)}


def collate(items: Sequence[Any], speakers: Mapping[str, int], sample_rate: int) -> Crops:
    """A batch of (audio, speaker) pairs, or for prediction of audio alone. Each is scaled to a peak of one.

    Audio is a path, or a waveform at `sample_rate`. A speaker is a name, or a row's number. `speakers` gives the rows.
    """
    waveforms, labels = [], []
    for audio, speaker in (item if isinstance(item, tuple) and len(item) == 2 else (item, "") for item in items):
        samples = read_audio(local_path(audio), sample_rate) if isinstance(audio, str | os.PathLike) else audio
        waveforms.append(torch.from_numpy(mono(samples)))
        labels.append(
            speakers.get(speaker, -1 - derive_seed(speaker) // 2) if isinstance(speaker, str) else int(speaker)
        )
    return Crops(waveforms, torch.tensor(labels))


@dataclass
class Utterances:
    """What our datamodule gives for evaluation and prediction: whole recordings, cut into windows."""

    numbers: list[int]
    windows: list[np.ndarray | Callable[[], Iterable[np.ndarray]]]
    """Each one's [windows, samples] or, if it is long, a function that reads them in turn."""
    versions: list[list[Version]]
    """Each one under the conditions, if a threshold or a table needs that."""
    speakers: list[int]
    """A number for the training speakers that scoring learns from, and -1 for the recordings of trials."""
    made_for: str | None = None


@runtime_checkable
class SpeakerData(Protocol):
    def class_names(self) -> list[str] | None:
        """What the classifier must tell apart, if there is training data."""

    def trials(self, split: str) -> Trials:
        """Those of `val` or `test`. Their names are in the order of that loader's first utterances."""
