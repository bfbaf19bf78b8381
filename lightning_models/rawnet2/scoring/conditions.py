"""Ordinary kinds of recording, made from clean ones.

A condition is one channel: all recordings get the same room, microphone and colour of noise, as the people in one
meeting do. Strangers are never more alike than there.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lightning_models.audio import degradations as degrade
from lightning_models.audio.quality import Kind
from lightning_models.core.randomness import derive_seed
from lightning_models.rawnet2.recording import Recording
from lightning_models.rawnet2.windows import cut_windows

_TRIAL_SECONDS, _REFERENCE_SECONDS = 30, 3


class _Clip(NamedTuple):
    samples: np.ndarray
    rate: int
    own: np.random.Generator
    """For the samples of noise, and for the echo, which differs from seat to seat."""
    channel: np.random.Generator
    """For the microphone and the colour of noise."""

    def noisy(self, snr_db: float) -> "_Clip":
        pink = degrade.coloured(self.own.standard_normal(len(self.samples)), self.rate, 0.5)
        noise = degrade.equalised(pink, self.rate, 3, self.channel)
        return self._replace(samples=degrade.with_noise(self.samples, noise, snr_db))

    def in_room(self, seconds: float, strength: float) -> "_Clip":
        response = degrade.room_response(degrade.room_tail(seconds, self.rate, self.own), strength)
        return self._replace(samples=degrade.in_room(self.samples, response))

    def by_microphone(self) -> "_Clip":
        return self._replace(samples=degrade.equalised(self.samples, self.rate, 4, self.channel))

    def with_pauses(self) -> np.ndarray:
        places = [len(self.samples) * quarter // 4 for quarter in (1, 2, 3)]
        return degrade.with_pauses(self.samples, places, 2 * self.rate, 0.003, self.own)


CONDITIONS: dict[str, Callable[[_Clip], np.ndarray]] = {
    "clean": lambda clip: clip.samples,
    "noise": lambda clip: clip.noisy(5).samples,
    "telephone": lambda clip: degrade.through_telephone(clip.samples, clip.rate),
    "gsm": lambda clip: degrade.through_gsm(clip.by_microphone().samples, clip.rate),
    "noisy_call": lambda clip: degrade.through_telephone(clip.noisy(10).samples, clip.rate),
    "room": lambda clip: clip.in_room(0.5, 1.0).samples,
    "meeting": lambda clip: clip.in_room(0.3, 0.5).noisy(30).by_microphone().samples,
    "pauses": _Clip.with_pauses,
    "8khz": lambda clip: degrade.through_rate(clip.samples, clip.rate, 8000),
    "48khz": lambda clip: degrade.through_rate(clip.samples, clip.rate, 48_000),
}


class Version(NamedTuple):
    """A recording under one condition, as a decision would see it."""

    windows: np.ndarray
    kind: Kind


def _start(recording: Recording, trim: bool, seconds: int) -> np.ndarray:
    samples = np.zeros(0, np.float32)
    for block in recording.blocks(trim):
        if len(samples := np.concatenate([samples, block])) >= seconds * recording.rate:
            break
    return samples[: seconds * recording.rate]


def versions(
    recording: Recording, count: int, window: int, overlap: int, trim: bool, is_reference: bool = False
) -> Iterator[Version]:
    """Its start under the first `count` conditions. The draws follow from its own sound.

    A reference has channels of its own, so that the trials' are as new to the scoring as a user's will be. It is
    trimmed once, before it is changed, which saves work.
    """
    rate, trims_each = recording.rate, trim and not is_reference
    samples = _start(recording, trim and is_reference, _REFERENCE_SECONDS if is_reference else _TRIAL_SECONDS)
    for name, change in list(CONDITIONS.items())[:count]:
        own = np.random.default_rng(derive_seed(name, zlib.crc32(samples.data)))
        clip = _Clip(samples, rate, own, own if is_reference else np.random.default_rng(derive_seed(name)))
        is_undone = name == "pauses" and trim and is_reference
        changed = Recording(samples if is_undone else change(clip), None, rate)
        yield Version(
            np.stack(list(cut_windows(changed.blocks(trims_each), window, overlap))), changed.kind(trims_each)
        )
