"""Speed, noise and reverberation. Every draw comes from the batch's own generator, so resuming stays exact."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.datamodules.recordings.index import Recordings
from lightning_models.errors import InputError
from lightning_models.rawnet2.windows import tiled
from lightning_models.storage.listing import find_files

_ECHO_SECONDS = (0.1, 0.7)  # The time in which a generated room's echo falls by 60 dB.
_LONGEST_RESPONSE_SECONDS = 2


@dataclass(frozen=True)
class AugmentationSettings:
    """Changes to training crops. The defaults change nothing, as in the original.

    Args:
        speeds: Each crop is played at one of these speeds, such as [0.9, 1, 1.1]. Each makes speakers of its own.
        noise: The share of the crops that get noise.
        snr_db: The lowest and the highest ratio of speech to noise.
        noise_dir: A folder of noise recordings, such as MUSAN. Null generates coloured noise.
        reverb: The share of the crops that get a room's echo.
        reverb_dir: A folder of impulse responses. Null generates them.
    """

    speeds: list[float] = field(default_factory=lambda: [1.0])
    noise: float = 0.0
    snr_db: tuple[float, float] = (5.0, 20.0)
    noise_dir: str | None = None
    reverb: float = 0.0
    reverb_dir: str | None = None

    def __post_init__(self) -> None:
        if not self.speeds or len(set(self.speeds)) < len(self.speeds) or not all(0.5 <= x <= 2 for x in self.speeds):
            raise InputError(f"augment.speeds must be different numbers from 0.5 to 2, not {self.speeds}.")
        if self.snr_db[0] > self.snr_db[1]:
            raise InputError(f"augment.snr_db must be the lowest ratio and then the highest, not {list(self.snr_db)}.")
        for kind in ("noise", "reverb"):
            share, folder = getattr(self, kind), getattr(self, f"{kind}_dir")
            if not 0 <= share <= 1:
                raise InputError(f"augment.{kind} is a share of the crops, from 0 to 1, but it is {share}.")
            if folder is not None and not share:
                raise InputError(f"augment.{kind}_dir is of no use while augment.{kind} is 0. Set that share too.")
            object.__setattr__(self, f"{kind}_dir", folder and str(Path(folder).expanduser().absolute()))


def _open(folder: str | None, cache_dir: Path) -> Recordings | None:
    if folder is None:
        return None
    if not Path(folder).is_dir() or not (names := find_files(Path(folder), AUDIO_SUFFIXES)):
        raise InputError(f"There are no recordings to augment with in {folder}. Check the path.")
    return Recordings.checked(Path(folder), names, cache_dir)


def _rms(samples: np.ndarray) -> float:
    return max(float(np.sqrt(np.mean(np.square(samples)))), 1e-9)


class Augmenter:
    def __init__(self, settings: AugmentationSettings, cache_dir: Path) -> None:
        self.settings = settings
        self.noises, self.responses = _open(settings.noise_dir, cache_dir), _open(settings.reverb_dir, cache_dir)

    def __call__(self, crop: np.ndarray, rate: int, random: np.random.Generator) -> np.ndarray:
        if random.random() < self.settings.reverb:
            response = self._response(rate, random)
            size, direct = 1 << (len(crop) + len(response)).bit_length(), int(np.abs(response).argmax())
            echoed = np.fft.irfft(np.fft.rfft(crop, size) * np.fft.rfft(response, size))[direct : direct + len(crop)]
            crop = echoed * (_rms(crop) / _rms(echoed))
        if random.random() < self.settings.noise:
            noise = self._noise(len(crop), rate, random)
            crop = crop + noise * (_rms(crop) / _rms(noise) * 10 ** (-random.uniform(*self.settings.snr_db) / 20))
        return crop.astype(np.float32, copy=False)

    def _noise(self, length: int, rate: int, random: np.random.Generator) -> np.ndarray:
        if self.noises is not None:
            return random_crop(self.noises, int(random.integers(len(self.noises))), rate, length, random)
        spectrum = np.fft.rfft(random.standard_normal(length, dtype=np.float32))
        hertz = np.fft.rfftfreq(length, 1 / rate).clip(50)
        return np.fft.irfft(spectrum * hertz ** -random.uniform(0, 1), length)  # From white to brown.

    def _response(self, rate: int, random: np.random.Generator) -> np.ndarray:
        if self.responses is not None:
            index = int(random.integers(len(self.responses)))
            return self.responses.crop(
                index, rate, 0, min(self.responses.length(index, rate), _LONGEST_RESPONSE_SECONDS * rate)
            )
        length = int(random.uniform(*_ECHO_SECONDS) * rate)
        tail = random.standard_normal(length) * np.logspace(0, -3, length)
        return np.concatenate([[1.0], tail * (random.uniform(0.3, 1.5) / np.linalg.norm(tail))])


def random_crop(recordings: Recordings, index: int, rate: int, length: int, random: np.random.Generator) -> np.ndarray:
    """A recording that is too short is repeated end to end."""
    whole = recordings.length(index, rate)
    if whole <= length:
        return tiled(recordings.crop(index, rate, 0, whole), length)
    return recordings.crop(index, rate, int(random.integers(whole - length)), length)
