"""What RawNet2's datamodule hands to the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from lightning_models.rawnet2.trials import Trials


class Crops(NamedTuple):
    waveform: Tensor
    """[batch, window]"""
    labels: Tensor


@dataclass
class Utterances:
    numbers: list[int]
    windows: list[np.ndarray | Callable[[], Iterable[np.ndarray]]]
    """Each one's [windows, samples] or, if it is long, a function that reads them in turn."""
    speakers: list[int]
    """A number for the training speakers that scoring learns from, and -1 for the recordings of trials."""


class Embedded(NamedTuple):
    embedding: np.ndarray
    speaker: int


@runtime_checkable
class SpeakerData(Protocol):
    def class_names(self) -> list[str] | None:
        """What the classifier must tell apart, if there is training data."""

    def trials(self, split: str) -> Trials:
        """Those of `val` or `test`. Their names are in the order of that loader's first utterances."""
