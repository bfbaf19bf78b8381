"""What kind of audio a recording is, from its spectrum."""

from collections.abc import Iterable
from enum import IntFlag

import numpy as np

from lightning_models.audio.speech import in_frames

_FRAME_SECONDS, _JUDGED_SECONDS = 0.032, 60
_LOW, _VOICE, _UPPER_VOICE, _HIGH = (60, 190), (250, 3500), (2250, 3250), (4500, 7000)  # Hertz
_NO_HIGHS, _NO_ENDS, _MUFFLED = -45, -65, -45  # Decibels, over the voice's band. Clean speech has -20, -30 and -17.
_NOISY, _DROWNED = 15, 2  # Decibels over the steady background. Clean speech has 28, and noise as loud as the voice 3.
_FLOOR_QUANTILE = 0.1
_QUIET, _MOST_QUIET = 0.015, 0.45  # A frame's level over the loud ones', and the share of such frames.
_USUAL_PAUSES = 1.8  # Seconds, which a short utterance may well have round it.


class Kind(IntFlag):
    """The flaws that a recording has. Those of two recordings together are their union."""

    CLEAN = 0
    NOISY = 1
    NARROW = 2
    BARELY_AUDIBLE = 4

    def __str__(self) -> str:
        words = {Kind.NOISY: "noisy", Kind.NARROW: "narrow-band", Kind.BARELY_AUDIBLE: "barely audible"}
        return " and ".join(words[flaw] for flaw in self) or "clean wide-band"


KINDS = 8


def kind_of(blocks: Iterable[np.ndarray], rate: int) -> Kind:
    """Of speech without its pauses, by its first minute."""
    size, parts = round(_FRAME_SECONDS * rate), list[np.ndarray]()
    for frames in in_frames(blocks, size):
        parts.append(np.square(np.abs(np.fft.rfft(frames * np.hanning(size)))))
        if sum(map(len, parts)) * _FRAME_SECONDS >= _JUDGED_SECONDS:
            break
    power, hertz = np.concatenate(parts)[: round(_JUDGED_SECONDS / _FRAME_SECONDS)], np.fft.rfftfreq(size, 1 / rate)

    def level(spectrum: np.ndarray, band: tuple[int, int]) -> float:
        return float(10 * np.log10(spectrum[(band[0] <= hertz) & (hertz < band[1])].sum() + 1e-30))

    voice = level(mean := power.mean(0), _VOICE)
    low, upper, high = (level(mean, band) - voice for band in (_LOW, _UPPER_VOICE, _HIGH))
    # The power of steady noise in a bin is exponentially distributed, so a low quantile gives its mean.
    contrast = voice - level(np.quantile(power, _FLOOR_QUANTILE, axis=0) / -np.log1p(-_FLOOR_QUANTILE), _VOICE)
    flaws = Kind.NOISY * (contrast < _NOISY) | Kind.NARROW * (high < _NO_HIGHS or low + high < _NO_ENDS)
    return Kind(flaws | Kind.BARELY_AUDIBLE * (contrast < _DROWNED or upper < _MUFFLED))


def is_mostly_silent(blocks: Iterable[np.ndarray], rate: int) -> bool:
    """This takes no voice detector, and is quick."""
    levels = np.concatenate([frames.std(1) for frames in in_frames(blocks, round(_FRAME_SECONDS * rate))])
    quiet = (levels <= _QUIET * np.quantile(levels, 0.98)).sum()
    return bool(quiet > max(_MOST_QUIET * len(levels), _USUAL_PAUSES / _FRAME_SECONDS))
