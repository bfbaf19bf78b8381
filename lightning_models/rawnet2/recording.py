"""One recording on its way to the network: a file or a waveform, its speech, and its kind of audio."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from lightning_models.audio import speech
from lightning_models.audio.files import examine, read_blocks, resample
from lightning_models.audio.quality import Kind, is_mostly_silent, kind_of
from lightning_models.core.settings import local_path
from lightning_models.errors import InputError
from lightning_models.rawnet2.windows import mono

_LEAST_TO_TRIM = 0.25  # Seconds. What has less speech is embedded whole.
_LEAST_TO_JUDGE = 1.0


class Recording:
    """It is scaled to a peak of one. A file is read anew, a block at a time, for each question."""

    def __init__(self, audio: Any, own_rate: int | None, rate: int, peak: float | None = None) -> None:
        """`own_rate` is a waveform's, if it is not the model's `rate`. A file's `peak` may be known."""
        self.rate, self._own_rate = rate, own_rate or rate
        if own_rate is not None and own_rate < 1:
            raise InputError(f"sample_rate must be positive, but it is {own_rate}.")
        self._path = local_path(audio) if isinstance(audio, str | os.PathLike) else None
        self._samples = mono(audio) if self._path is None else np.zeros(0, np.float32)
        self._peak = (examine(self._path).peak if self._path is not None and peak is None else peak) or 1

    def __str__(self) -> str:
        return str(self._path or f"A waveform of {len(self._samples) / self._own_rate:.1f} s")

    def _blocks(self, rate: int) -> Iterator[np.ndarray]:
        if self._path is None:
            return iter([resample(self._samples, self._own_rate, rate)])
        return (block / self._peak for block in read_blocks(self._path, rate))

    @cached_property
    def _detected(self) -> speech.Speech:
        return speech.Speech.find(self._blocks(speech.RATE))

    def find_speech(self) -> speech.Speech | None:
        """None if there is too little to keep it alone."""
        return self._detected if self._detected.seconds >= _LEAST_TO_TRIM else None

    def blocks(self, trim: bool) -> Iterable[np.ndarray]:
        found = self.find_speech() if trim else None
        return self._blocks(self.rate) if found is None else found.trimmed(self._blocks(self.rate), self.rate)

    def kind(self, trim: bool) -> Kind:
        """That of the speech, as the model hears it. Other sounds have no flaws."""
        return kind_of(self.blocks(trim), self.rate) if trim and self.find_speech() else Kind.CLEAN

    def has_speech(self, seconds: float, trim: bool) -> bool:
        """A model that does not trim may be meant for very short sounds, of which only silent ones are refused."""
        if not seconds:
            return True
        found = vars(self).get("_detected") or speech.Speech.find(self._blocks(speech.RATE), enough=seconds)
        return found.seconds >= seconds or not (trim or found.is_silent or found.duration >= _LEAST_TO_JUDGE)

    def oddities(self) -> list[str]:
        """What misleads a network that is given the whole recording."""
        if not any(map(len, self._blocks(self.rate))):  # Resampling may leave nothing of a sample or two.
            return []
        is_narrow = self.rate >= speech.RATE and Kind.NARROW in kind_of(self._blocks(self.rate), self.rate)
        return ["mostly silent"] * is_mostly_silent(self._blocks(self.rate), self.rate) + ["narrow-band"] * is_narrow
