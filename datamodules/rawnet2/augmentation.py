"""Changes to training crops. Every draw comes from the batch's own generator, so resuming stays exact."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from lightning_models.audio import degradations as degrade
from lightning_models.audio.files import AUDIO_SUFFIXES
from lightning_models.core.settings import local_path
from lightning_models.datamodules.rawnet2.acoustics import Noise, Pending
from lightning_models.datamodules.readers.recordings.index import Recordings
from lightning_models.errors import InputError
from lightning_models.files.listing import find_files
from lightning_models.rawnet2.windows import tiled

_ECHO_SECONDS = (0.1, 0.7)  # The time in which a generated room's echo falls by 60 dB.
_LONGEST_RESPONSE_SECONDS = 2
_RATES = (8000, 8000, 11_025, 12_000, 14_000, 22_050, 44_100, 48_000)
_SHARES = ("noise", "reverb", "pauses", "telephone", "codec", "resample")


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
        pauses: The share of the crops that get a pause, of silence or faint hiss.
        telephone: The share that goes through a telephone's band and its 8 bits.
        codec: The share that goes through GSM, ADPCM, MP3 or Opus.
        resample: The share that goes through another sample rate, from 8 to 48 kHz. These three exclude each other.
    """

    speeds: list[float] = field(default_factory=lambda: [1.0])
    noise: float = 0.0
    snr_db: tuple[float, float] = (5.0, 20.0)
    noise_dir: str | None = None
    reverb: float = 0.0
    reverb_dir: str | None = None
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

    @property
    def is_costly(self) -> bool:
        return bool(self.telephone or self.codec or self.resample)


def _open(folder: str | None, cache_dir: Path) -> Recordings | None:
    if folder is None:
        return None
    if not Path(folder).is_dir() or not (names := find_files(Path(folder), AUDIO_SUFFIXES)):
        raise InputError(f"There are no recordings to augment with in {folder}. Check the path.")
    return Recordings.checked(Path(folder), names, cache_dir).sound()


class Augmenter:
    def __init__(self, settings: AugmentationSettings, cache_dir: Path) -> None:
        self.settings = settings
        self.noises, self.responses = _open(settings.noise_dir, cache_dir), _open(settings.reverb_dir, cache_dir)

    def draw(self, crop: np.ndarray, rate: int, random: np.random.Generator) -> Pending:
        """Make every draw for a crop. A room and noise are left for later, unless a transmission must follow them."""
        settings = self.settings
        # A share of zero draws nothing, so that runs from before it existed go on with the same crops.
        if settings.pauses and random.random() < settings.pauses:
            length, level = int(random.uniform(0.05, 0.25) * len(crop)), 10 ** random.uniform(-5, -1.5)
            crop = degrade.with_pauses(crop, [int(random.integers(len(crop) - length))], length, level, random)[
                : len(crop)
            ]
        response = self._response(rate, random) if random.random() < settings.reverb else None
        pending = Pending(
            crop, response, self._noise(len(crop), rate, random) if random.random() < settings.noise else None
        )
        transmit = self._transmission(rate, random) if settings.is_costly else None
        return pending if transmit is None else Pending(transmit(pending.applied(rate)), None, None)

    def _transmission(self, rate: int, random: np.random.Generator) -> Callable[[np.ndarray], np.ndarray] | None:
        settings, draw = self.settings, random.random()
        if (draw := draw - settings.telephone) < 0:
            low, high, order = random.uniform(150, 400), random.uniform(3200, 3900), int(random.integers(2, 9))
            return partial(degrade.through_telephone, rate=rate, low=low, high=high, order=order)
        if (draw := draw - settings.codec) < 0:
            return partial(degrade.through_codec, rate=rate, codec=str(random.choice([*degrade.CODECS])))
        if draw < settings.resample:
            other, quality = int(random.choice(_RATES)), str(random.choice(["LQ", "HQ"]))
            return partial(degrade.through_rate, rate=rate, other=other, quality=quality)
        return None

    def _noise(self, length: int, rate: int, random: np.random.Generator) -> Noise:
        if self.noises is None:
            samples, slope = random.standard_normal(length, dtype=np.float32), random.uniform(0, 1)
        else:
            samples, slope = random_crop(self.noises, int(random.integers(len(self.noises))), rate, length, random), 0.0
        return Noise(samples, slope, random.uniform(*self.settings.snr_db))

    def _response(self, rate: int, random: np.random.Generator) -> np.ndarray:
        if self.responses is not None:
            index = int(random.integers(len(self.responses)))
            return self.responses.crop(
                index, rate, 0, min(self.responses.length(index, rate), _LONGEST_RESPONSE_SECONDS * rate)
            )
        tail = degrade.room_tail(random.uniform(*_ECHO_SECONDS), rate, random)
        return degrade.room_response(tail, random.uniform(0.3, 1.5))


def random_crop(recordings: Recordings, index: int, rate: int, length: int, random: np.random.Generator) -> np.ndarray:
    """A recording that is too short is repeated end to end."""
    whole = recordings.length(index, rate)
    if whole <= length:
        return tiled(recordings.crop(index, rate, 0, whole), length)
    return recordings.crop(index, rate, int(random.integers(whole - length)), length)
