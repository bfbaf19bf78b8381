"""The conventions in which other programs write mels."""

import math
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self
from zipfile import BadZipFile

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_models.audio.spectra import Features, mirrored
from lightning_models.core.settings import check_choices, fields_among, local_path
from lightning_models.errors import InputError

Preset = Literal["tacotron2", "hifigan", "librosa", "torchaudio", "espnet", "raw"]
Encoding = Literal["log", "log10", "db", "linear"]
_QUIETEST = 1e-12


@dataclass(frozen=True, kw_only=True)
class Convention(Features):
    """Another program's mels. `scale` and `unscale` go between its values and the amplitudes of our filters."""

    encoding: Encoding = "log"
    floor: float = 1e-5
    bin_floor: float = 0.0
    """An energy that is added to each bin."""
    top_db: float | None = None
    """How far below a clip's peak its values may lie."""
    has_equal_areas: bool = True
    """Otherwise each triangle has a height of 1."""
    padding: Literal["mirror", "zeros", "mirror_less_a_hop"] = "mirror"
    mean: list[float] | None = None
    std: list[float] | None = None

    @property
    def lead(self) -> int:
        """The sample that the first frame is centred on."""
        return self.hop_length // 2 if self.padding == "mirror_less_a_hop" else 0

    @property
    def _per_log(self) -> float:
        """What a natural logarithm is multiplied by."""
        return {"log": 1.0, "log10": 1 / math.log(10), "db": 20 / self.power / math.log(10)}[self.encoding]

    def _band_terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """[bands or 1, 1] each: the filters' gain over ours, the mean and the deviation."""
        gain = torch.ones(1) if self.has_equal_areas else self.band_widths() / 2
        return gain[:, None], torch.tensor(self.mean or [0.0])[:, None], torch.tensor(self.std or [1.0])[:, None]

    def scale(self, amplitudes: Tensor) -> Tensor:
        gain, mean, std = self._band_terms()
        bands = amplitudes**self.power * gain
        values = bands if self.encoding == "linear" else bands.clamp_min(self.floor).log() * self._per_log
        return (values - mean) / std

    def unscale(self, values: Tensor) -> Tensor:
        gain, mean, std = self._band_terms()
        values = values * std + mean
        bands = values.clamp_min(0) if self.encoding == "linear" else (values / self._per_log).exp()
        return (bands / gain) ** (1 / self.power)

    def _padded(self, audio: Tensor) -> Tensor:
        if self.padding == "zeros":
            return F.pad(audio, (self.n_fft // 2, self.n_fft // 2))
        padded = mirrored(audio, self.n_fft // 2 - (self.hop_length - self.lead if self.lead else 0))
        return F.pad(padded, (0, max(self.n_fft - padded.shape[-1], 0)))

    def _mel_of(self, amplitudes: Tensor) -> Tensor:
        return super()._mel_of((amplitudes.square() + self.bin_floor).sqrt())

    def mel(self, audio: Tensor) -> Tensor:
        mel = super().mel(audio)
        if self.top_db is None or self.encoding != "db" or self.mean is not None:
            return mel
        return mel.maximum(mel.amax((-2, -1), keepdim=True) - self.top_db)

    def range_problem(self, mel: Tensor) -> str | None:
        low, high = map(float, mel.aminmax())
        quietest, loudest = map(float, self.unscale(torch.stack(mel.aminmax(dim=1), dim=1)).aminmax())
        is_too_low = low < -abs(high) / 4 if self.encoding == "linear" and not self.mean else 0 < quietest < _QUIETEST
        if is_too_low or not loudest < self.loudest:
            return f"its values run from {low:.3g} to {high:.3g}, which no recording gives in this mel_format"
        return None


_SIZES: dict[str, Any] = {"sample_rate": 22_050, "n_fft": 1024, "hop_length": 256, "n_mels": 80}
_SIZES |= {"fmin": 0.0, "fmax": 8000.0}
_WHOLE_BAND = _SIZES | {"n_mels": 128, "fmax": None, "power": 2, "floor": 1e-10}
_PRESETS: dict[str | None, dict[str, Any]] = {
    "tacotron2": _SIZES,
    "hifigan": _SIZES | {"bin_floor": 1e-9, "padding": "mirror_less_a_hop"},
    "espnet": _SIZES | {"fmin": 80.0, "fmax": 7600.0, "encoding": "log10", "floor": 1e-10, "bin_floor": 1e-10},
    "librosa": _WHOLE_BAND | {"n_fft": 2048, "hop_length": 512, "encoding": "db", "top_db": 80.0, "padding": "zeros"},
    "torchaudio": _WHOLE_BAND
    | {"sample_rate": 16_000, "n_fft": 400, "encoding": "linear", "mel_scale": "htk", "has_equal_areas": False},
}


@dataclass(frozen=True)
class MelFormat:
    """How your text-to-speech model's mels are made. A setting that is null is the preset's.

    Args:
        preset: The program whose convention they follow. Null means the vocoder's own `features`, and so does
            `raw`, which takes values of any range.
        sample_rate: The rate of the audio that they describe.
        n_fft: The length of the Fourier transform.
        hop_length: The samples from one frame to the next.
        win_length: The length of the Hann window. The presets' is `n_fft`.
        n_mels: The number of mel bands.
        fmin: The lowest band's lower edge, in hertz.
        fmax: The highest band's upper edge.
        power: Whether a band sums amplitudes (1) or energies (2).
        encoding: Natural or base-10 logarithms, decibels, or the bands as they are.
        stats: The file of the mean and variance that they are normalised by: ESPnet's `feats_stats.npz`.
            It is read into `mean` and `std`, which travel in the checkpoint.
        mean: What was subtracted from each band, or one number for all.
        std: What each band was then divided by.
    """

    preset: Preset | None = None
    _: KW_ONLY
    sample_rate: int | None = None
    n_fft: int | None = None
    hop_length: int | None = None
    win_length: int | None = None
    n_mels: int | None = None
    fmin: float | None = None
    fmax: float | None = None
    power: Literal[1, 2] | None = None
    encoding: Encoding | None = None
    stats: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None

    def __post_init__(self) -> None:
        check_choices(self)
        if self.preset not in _PRESETS and (changes := self.given.keys() - {"preset"}):
            raise InputError(f"mel_format.{min(changes)} changes a program's preset. Name one in mel_format.preset.")

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_stats_read(self) -> Self:
        if self.stats is None:
            return self
        mean, std = _read_stats(local_path(self.stats))
        return replace(self, stats=None, mean=mean.tolist(), std=std.tolist())

    def convention(self) -> Convention | None:
        if self.preset not in _PRESETS:
            return None
        settings = _PRESETS[self.preset] | fields_among(Convention, self.given)
        settings.setdefault("win_length", settings["n_fft"])
        if self.preset == "torchaudio" and self.hop_length is None:
            settings["hop_length"] = settings["win_length"] // 2
        for name in ("mean", "std"):
            if (values := np.array(settings.get(name, 1.0), dtype=float, ndmin=1)).shape not in (
                (1,),
                (settings["n_mels"],),
            ):
                raise InputError(f"mel_format.{name} has {values.size} values, for {settings['n_mels']} bands.")
            if not np.isfinite(values).all() or (name == "std" and values.min() <= 0):
                raise InputError(f"mel_format.{name} must be finite, and a deviation above 0. Check the statistics.")
            settings[name] = values.tolist() if name in settings else None
        return Convention(**settings)


OWN_FORMAT = MelFormat()


def _read_stats(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with path.open("rb") as stream:
            stats = np.load(stream)
            count, sums, squares = (stats[name].astype(float) for name in ("count", "sum", "sum_square"))
    except OSError:
        raise InputError(f"There is no file at {path}. Check mel_format.stats.") from None
    except (LookupError, ValueError, EOFError, BadZipFile):
        raise InputError(f"{path} holds no count, sum and sum_square, as ESPnet's feats_stats.npz does.") from None
    return sums / count, np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 1e-20))


def differences(theirs: Features, ours: Features) -> dict[str, tuple[Any, Any]]:
    """The settings in which two analyses differ, which no change of the values can make up for."""
    pairs = {field.name: (getattr(theirs, field.name), getattr(ours, field.name)) for field in fields(Features)}
    pairs |= {"fmax": (theirs.top, ours.top), "preemphasis": (0, getattr(ours, "preemphasis", 0))}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
