"""Finding the speech in a recording, with Silero's voice detector."""

import math
import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Any

import numpy as np
import torch

from lightning_models.audio.files import fitted

RATE, _FRAME = 16_000, 512
_SURE, _LIKELY = 0.5, 0.3
_MARGIN = 2  # Frames kept on either side of speech.
_SILENT = 3e-4  # Of the peak. No margin is kept of such frames, which no microphone gives.
_WIDE_BINS, _SPEECH_BINS = slice(144, 224), slice(8, 112)  # 4.5 to 7 kHz, and 0.25 to 3.5.
_NARROW_BELOW = 1e-5  # The first's energy over the second's.
_QUIET, _MOST_QUIET = 0.015, 0.45  # A frame's level over the loud ones', and the share of such frames.
_USUAL_PAUSES = 1.8  # Seconds, which a short utterance may well have round it.
_OF_THREAD = threading.local()  # The detector has a state.


def _detector() -> Any:
    """From its file, since importing its package sets torch to one thread."""
    if not hasattr(_OF_THREAD, "detector"):
        path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
        with warnings.catch_warnings(action="ignore"):
            _OF_THREAD.detector = torch.jit.load(str(path), "cpu")
    return _OF_THREAD.detector


def _frames(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """[frames, samples] at a time, the last filled up with zeros."""
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block], dtype=np.float32)
        whole = len(held) - len(held) % _FRAME
        yield held[:whole].reshape(-1, _FRAME)
        held = held[whole:]
    if len(held):
        yield fitted(held, _FRAME)[None]


@dataclass(frozen=True)
class Speech:
    """What a recording holds."""

    is_kept: np.ndarray
    """For each frame, whether it is speech or next to it."""
    seconds: float
    duration: float
    is_silent: bool

    @classmethod
    def find(cls, blocks: Iterable[np.ndarray], enough: float = math.inf) -> "Speech":
        """In a recording at 16 kHz whose peak is one. The search ends with `enough` seconds of speech."""
        detector, is_likely, is_sound, sure = _detector(), list[bool](), list[bool](), 0
        detector.reset_states()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for frame in (frame for frames in _frames(blocks) for frame in frames):
                chance = detector(torch.from_numpy(frame)[None], RATE).item()
                is_likely.append(chance > _LIKELY)
                is_sound.append(frame.std() > _SILENT)
                if (sure := sure + (chance > _SURE and is_sound[-1])) * _FRAME >= enough * RATE:
                    break
        is_near = np.convolve(is_likely or [False], np.ones(2 * _MARGIN + 1))[_MARGIN:-_MARGIN] > 0
        return cls(
            is_near & np.array(is_sound or [False]),
            seconds=float(sure * _FRAME / RATE),
            duration=len(is_sound) * _FRAME / RATE,
            is_silent=not any(is_sound[:-1] or is_sound),  # The last frame's filling makes a step of an offset.
        )

    def mask(self, start: int, length: int, rate: int) -> np.ndarray:
        """Which of these samples are kept."""
        frames = np.arange(start, start + length) * RATE // (rate * _FRAME)
        kept: np.ndarray = self.is_kept[frames.clip(max=len(self.is_kept) - 1)]
        return kept

    def trimmed(self, blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
        start = 0
        for block in blocks:
            yield block[self.mask(start, len(block), rate)]
            start += len(block)


def oddities(blocks: Iterable[np.ndarray], is_band_wanted: bool) -> list[str]:
    """Whether a recording at 16 kHz is mostly silent, or narrow-band. This takes no detector, and is quick."""
    levels, spectrum = [np.zeros(0)], np.zeros(_FRAME // 2 + 1)
    for frames in _frames(blocks):
        levels.append(frames.std(1))
        spectrum += np.square(np.abs(np.fft.rfft(frames * np.hanning(_FRAME)))).sum(0)
    level = np.concatenate(levels)
    quiet = (level <= _QUIET * np.quantile(level, 0.98)).sum() if len(level) else 0
    is_silent = quiet > max(_MOST_QUIET * len(level), _USUAL_PAUSES * RATE / _FRAME)
    is_narrow = is_band_wanted and spectrum[_WIDE_BINS].sum() < _NARROW_BELOW * spectrum[_SPEECH_BINS].sum()
    return ["mostly silent"] * bool(is_silent) + ["narrow-band"] * bool(is_narrow)
