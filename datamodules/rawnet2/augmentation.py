"""Changes to training crops. Every draw comes from the batch's own generator, so resuming stays exact."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lightning_models.audio import degradations as degrade
from lightning_models.audio.files import AUDIO_SUFFIXES, read_audio, read_crop
from lightning_models.core.settings import local_path
from lightning_models.datamodules.rawnet2 import noises
from lightning_models.datamodules.rawnet2.acoustics import Line, Pending
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.errors import InputError
from lightning_models.files.listing import find_files
from lightning_models.rawnet2.windows import tiled

_ECHO_SECONDS = (0.1, 0.7)  # The time in which a generated room's echo falls by 60 dB.
_LONGEST_RESPONSE_SECONDS = 2
_MICROPHONE_TAPS, _MICROPHONE_DB = 512, 3
_RATES = (8000, 8000, 8000, 11_025, 12_000, 14_000, 48_000)
_COARSENESS = (0.35, 1.1)
_MOST_HELD = 1 << 26  # Samples: 70 minutes at 16 kHz, in 270 MB.
_SILENT = 1e-4  # Of a noise's peak.
_SHARES = ("noise", "reverb", "microphone", "pauses", "telephone", "codec", "resample")


@dataclass(frozen=True)
class AugmentationSettings:
    """Changes to training crops. The defaults change nothing, as in the original.

    Args:
        speeds: Each crop is played at one of these speeds, such as [0.9, 1, 1.1]. Each makes speakers of its own.
        noise: The share of the crops that get noise.
        snr_db: The lowest and the highest ratio of speech to noise.
        noise_dir: A folder of noise recordings, such as MUSAN. They give half of the noises; the rest are synthetic.
        reverb: The share of the crops that get a room's echo.
        reverb_dir: A folder of impulse responses. Null generates them.
        microphone: The share of the crops that get a random, uneven frequency response.
        pauses: The share of the crops that get a pause, of silence or faint hiss.
        telephone: The share that goes through a telephone's band and its coding's error.
        codec: The share that is rounded as by MP3 or Opus, with an error 10 to 20 dB below the speech.
        resample: The share that is cut off as by another sample rate, from 8 kHz up. These three exclude each other.
    """

    speeds: list[float] = field(default_factory=lambda: [1.0])
    noise: float = 0.0
    snr_db: tuple[float, float] = (5.0, 20.0)
    noise_dir: str | None = None
    reverb: float = 0.0
    reverb_dir: str | None = None
    microphone: float = 0.0
    pauses: float = 0.0
    telephone: float = 0.0
    codec: float = 0.0
    resample: float = 0.0

    def __post_init__(self) -> None:
        if not self.speeds or len(set(self.speeds)) < len(self.speeds) or not all(0.5 <= x <= 2 for x in self.speeds):
            raise InputError(f"augment.speeds must be different numbers from 0.5 to 2, not {self.speeds}.")
        if self.snr_db[0] > self.snr_db[1]:
            raise InputError(f"augment.snr_db must be the lowest ratio and then the highest, not {list(self.snr_db)}.")
        for kind in _SHARES:
            if not 0 <= (share := getattr(self, kind)) <= 1:
                raise InputError(f"augment.{kind} is a share of the crops, from 0 to 1, but it is {share}.")
        if self.telephone + self.codec + self.resample > 1 + 1e-9:
            raise InputError(
                "augment.telephone, codec and resample exclude each other, so they may add up to 1 at most."
            )
        for kind in ("noise", "reverb"):
            share, folder = getattr(self, kind), getattr(self, f"{kind}_dir")
            if folder is not None and not share:
                raise InputError(f"augment.{kind}_dir is of no use while augment.{kind} is 0. Set that share too.")
            object.__setattr__(self, f"{kind}_dir", folder and str(local_path(folder).absolute()))


class Cropper:
    """Random crops of recordings. A small set stays in memory, since decoding would take as long as a training step."""

    def __init__(self, recordings: Recordings) -> None:
        self.recordings, self._decoded = recordings, dict[int, np.ndarray]()
        self._is_small = recordings.facts["frames"].sum() <= _MOST_HELD

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": {}}

    def crop(self, index: int, rate: int, length: int, random: np.random.Generator) -> np.ndarray:
        """At the level at which its recording has a peak of one. A short one is repeated end to end."""
        path, facts, whole = (
            self.recordings.path(index),
            self.recordings.facts[index],
            self.recordings.length(index, rate),
        )
        if self._is_small and index not in self._decoded:
            self._decoded[index] = read_audio(path, int(facts["rate"]))
        start = int(random.integers(whole - length)) if whole > length else 0
        crop = read_crop(path, int(facts["rate"]), rate, start, min(whole, length), self._decoded.get(index))
        return tiled(crop / float(facts["peak"] or 1), length)


def _open(folder: str | None, cache_dir: Path) -> Recordings | None:
    if folder is None:
        return None
    if not Path(folder).is_dir() or not (names := find_files(Path(folder), AUDIO_SUFFIXES)):
        raise InputError(f"There are no recordings to augment with in {folder}. Check the path.")
    return Recordings.checked(Path(folder), names, cache_dir).sound()


class Augmenter:
    def __init__(self, settings: AugmentationSettings, cache_dir: Path) -> None:
        self.settings, self.responses = settings, _open(settings.reverb_dir, cache_dir)
        self.noises = None if (found := _open(settings.noise_dir, cache_dir)) is None else Cropper(found)

    def draw(self, crop: np.ndarray, rate: int, random: np.random.Generator) -> Pending:
        """Make every draw for a crop. The arithmetic is left for the whole batch."""
        settings, window = self.settings, len(crop)
        if random.random() < settings.pauses:
            length, level = int(random.uniform(0.05, 0.25) * window), 10 ** random.uniform(-5, -1.5)
            crop = degrade.with_pauses(crop, [int(random.integers(window - length))], length, level, random)[:window]
        response = self._response(rate, random) if random.random() < settings.reverb else None
        if random.random() < settings.microphone:
            padded = np.pad(np.ones(1) if response is None else response, _MICROPHONE_TAPS // 2)
            response = degrade.equalised(padded, rate, _MICROPHONE_DB, random)
        pending = Pending(
            crop, response, self._noise(window, rate, random) if random.random() < settings.noise else None
        )
        if (draw := random.random() - settings.telephone) < 0:
            low, high, order = random.uniform(150, 400), random.uniform(3200, 3900), int(random.integers(2, 9))
            return pending._replace(line=Line(3850, low, high, order, 10 ** random.uniform(-3, -0.6)))
        if (draw := draw - settings.resample) < 0:
            return pending._replace(line=Line(min(random.choice(_RATES), rate) / 2 * random.uniform(0.92, 0.98)))
        return pending._replace(coarseness=random.uniform(*_COARSENESS)) if draw < settings.codec else pending

    def _noise(self, length: int, rate: int, random: np.random.Generator) -> np.ndarray:
        """Its level is that of what sounds, since clips are often filled up with silence."""
        samples = sounding = np.zeros(0, np.float32)
        if self.noises is not None and random.random() < 0.5:
            samples = self.noises.crop(int(random.integers(len(self.noises.recordings))), rate, length, random)
            sounding = samples[np.abs(samples) > _SILENT]
        if not len(sounding):
            whole = noises.synthetic_noise(int(random.integers(noises.COUNT)), rate)
            samples = sounding = tiled(whole[random.integers(max(len(whole) - length, 1)) :], length)
        return samples * (10 ** (-random.uniform(*self.settings.snr_db) / 20) / degrade.rms(sounding))

    def _response(self, rate: int, random: np.random.Generator) -> np.ndarray:
        if self.responses is not None:
            index = int(random.integers(len(self.responses)))
            return self.responses.crop(
                index, rate, 0, min(self.responses.length(index, rate), _LONGEST_RESPONSE_SECONDS * rate)
            )
        tail = degrade.room_tail(random.uniform(*_ECHO_SECONDS), rate, random)
        return degrade.room_response(tail, random.uniform(0.3, 1.5))
