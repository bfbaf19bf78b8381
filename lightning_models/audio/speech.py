"""Finding the speech in a recording, with Silero's voice detector."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np
import torch

from lightning_models.audio.files import fitted

RATE, _FRAME = 16_000, 512
_SURE, _LIKELY = 0.5, 0.3
_MARGIN = 2  # Frames kept on either side of speech.
_SILENT = 3e-4  # Of the peak. No margin is kept of such frames, which no microphone gives.
_CONTEXT, _FRAMES_AT_ONCE = 64, 256  # The detector sees each frame after so many samples of the one before.


def detector_file() -> str:
    """Importing its package would set torch to one thread."""
    return str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))


@cache
def _detector() -> tuple[Any, torch.nn.LSTM]:
    """Its network for 16 kHz, and that one's recurrent cell as a layer which takes whole sequences."""
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
        network = torch.jit.load(detector_file(), "cpu")._model
        cell = {f"{name}_l0": weight for name, weight in network.decoder.rnn.state_dict().items()}
        (recurrence := torch.nn.LSTM(128, 128, device="meta")).load_state_dict(cell, assign=True)
    return network, recurrence


def chances(blocks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some frames at a time, with the chance that each is speech. Frame by frame, this would take ten times as long."""
    (network, recurrence), state, before = _detector(), None, np.zeros((1, _CONTEXT), np.float32)
    for block in in_frames(blocks, _FRAME):
        for frames in (block[start : start + _FRAMES_AT_ONCE] for start in range(0, len(block), _FRAMES_AT_ONCE)):
            heard = torch.from_numpy(np.hstack([np.vstack([before, frames[:-1, -_CONTEXT:]]), frames]))
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                hidden, state = recurrence(network.encoder(network.run_extractors(heard))[..., 0], state)
                found = network.decoder.decoder(hidden[..., None]).flatten().numpy()
            before = frames[-1:, -_CONTEXT:]
            yield frames, found


def in_frames(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """[frames, samples] at a time, the last filled up with zeros."""
    held = np.zeros(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block], dtype=np.float32)
        whole = len(held) - len(held) % size
        yield held[:whole].reshape(-1, size)
        held = held[whole:]
    if len(held):
        yield fitted(held, size)[None]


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
        is_likely, is_sound, sure = list[bool](), list[bool](), 0
        for frames, found in chances(blocks):
            sounds = frames.std(1) > _SILENT
            is_likely += (found > _LIKELY).tolist()
            is_sound += sounds.tolist()
            if (sure := sure + int((sounds & (found > _SURE)).sum())) * _FRAME >= enough * RATE:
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
